"""The daemon's end of the link. Whatever is at the other end is presumed hostile."""
