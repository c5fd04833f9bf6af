"""Pulls, builds and exports users' images. It runs in a box, since an image is hostile input."""
