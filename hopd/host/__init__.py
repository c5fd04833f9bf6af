"""The operator's `hopd` command. It wires everything together."""

import warnings

# Importing asyncssh sets off a page of these, which an operator can do nothing about.
warnings.filterwarnings("ignore", message=".* deprecated", module=r"asyncssh\.")
