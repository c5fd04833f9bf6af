"""What the daemon keeps: the database, sealed secrets and transcript files."""
