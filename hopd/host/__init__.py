"""The operator's `hopd` command, which wires all the other packages together."""

import warnings

# Importing asyncssh prints a page of deprecation warnings, which an operator can do nothing about.
warnings.filterwarnings("ignore", message=".* deprecated", module=r"asyncssh\.")
