"""The images that users pull, build and save."""
