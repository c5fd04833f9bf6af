"""Turns the recipes in images/ into root disks, and finds the ones that are built."""
