"""What leaves a box."""
