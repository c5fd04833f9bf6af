"""Pulls, builds and exports users' images. This code runs in a box, since an image is hostile input."""
