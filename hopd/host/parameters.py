"""Parameters that the operator's commands share."""

from typing import Annotated

from cyclopts import Parameter

from hopd.settings import Settings

Configured = Annotated[Settings, Parameter(parse=False)]
"""Marks the parameter that `main.run` fills with the loaded settings. cyclopts does not parse it."""
Json = Annotated[bool, Parameter(help="Print JSON.", show_default=False)]
