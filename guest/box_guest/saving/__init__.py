"""Saves what a run did in its working folder and its home, and reports any work that could not be saved.

The state of both is noted before the run, as the baseline. Afterwards every difference must be in the patch, a branch
or the outputs, or be known to be disposable. Anything else is a leftover, for which the daemon keeps the box.

In this package, "the store" is a git repository of hopd's own, outside the working folder. See `files.py`.
"""

import os

STORE = os.environ.get("HOPBOX_CHANGES", "/var/tmp/hopd-changes")
