"""Saves what a run did in its folder, and says what of it could not be saved.

The folder is noted before the run. Afterwards every difference must be in the patch or a branch, or be known to be
disposable. Anything else is a leftover, for which the daemon keeps the box.
"""
