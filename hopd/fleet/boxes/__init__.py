"""Boxes as users see them: making, copying, suspending and removing them, and their network."""
