"""Saves what a run did in its folder and its home, and says what of it could not be saved.

Both are noted before the run. Afterwards every difference must be in the patch, a branch or the outputs, or be known
to be disposable. Anything else is a leftover, for which the daemon keeps the box.
"""
