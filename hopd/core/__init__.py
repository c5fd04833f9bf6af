"""What every part of the daemon uses: errors, concurrency, sizes and limits."""
