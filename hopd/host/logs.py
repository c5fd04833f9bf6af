"""The daemon's log, on stderr."""

import logging
import os
import sys
from contextlib import suppress

import structlog


def configure_log(log_format: str) -> None:
    # Tracebacks are formatted plainly, because structlog's richer formatters print local variables, and so secrets.
    processors: list[structlog.typing.Processor]
    if log_format == "json":
        processors = [
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(sort_keys=True),
        ]
    else:
        processors = [
            structlog.processors.TimeStamper("%Y-%m-%d %H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback, repr_native_str=False
            ),
        ]
    structlog.configure(
        processors=[structlog.processors.add_log_level, *processors],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.WriteLoggerFactory(_Stderr()),  # type: ignore[arg-type]
        cache_logger_on_first_use=True,
    )


class _Stderr:
    """Writes to stderr and ignores errors, so that a closed terminal or a full disk cannot fail the logged work."""

    def write(self, text: str) -> None:
        with suppress(OSError):
            os.write(2, text.encode(errors="backslashreplace"))

    def flush(self) -> None:
        pass
