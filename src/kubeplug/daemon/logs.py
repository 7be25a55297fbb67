"""Log lines for people or for machines, on stderr. One record is always one line."""

import json
import logging
import sys
from datetime import UTC, datetime

from kubeplug.model.text import printable

# `all`, `warn` and `none` are generic-device-plugin's spellings.
LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warning": logging.WARNING,
    "error": logging.ERROR,
    "all": logging.DEBUG,
    "warn": logging.WARNING,
    "none": logging.CRITICAL + 1,
}

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_CHATTY_LIBRARIES = ("asyncio", "grpclib", "h2", "hpack")


def _timestamp(record: logging.LogRecord) -> str:
    return datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class _Text(logging.Formatter):
    def __init__(self, *, timestamps: bool) -> None:
        super().__init__()
        self._timestamps = timestamps

    def format(self, record: logging.LogRecord) -> str:
        start = f"{_timestamp(record)} {record.levelname:<7}" if self._timestamps else f"{record.levelname.lower()}:"
        trace = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        return "\n    ".join(map(printable, [f"{start} {record.getMessage()}", *trace]))


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": _timestamp(record),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        extra = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS | fields.keys()}
        if record.exc_info:
            extra["traceback"] = self.formatException(record.exc_info)
        return json.dumps(fields | {"logger": record.name} | extra, default=str)


class _Stderr(logging.StreamHandler):  # type: ignore[type-arg]
    """Marks our own handler, so that setting up again replaces it."""


def set_up_logging(level: str = "warning", style: str = "text", *, timestamps: bool = True) -> None:
    handler = _Stderr(sys.stderr)
    handler.setFormatter(_Json() if style == "json" else _Text(timestamps=timestamps))
    root = logging.getLogger()
    root.handlers = [other for other in root.handlers if not isinstance(other, _Stderr)] + [handler]
    root.setLevel(LEVELS[level])
    for name in _CHATTY_LIBRARIES:
        logging.getLogger(name).setLevel(max(LEVELS[level], logging.WARNING))


def report_fatal(message: str) -> None:
    """Shown at every log level, and as JSON if the log is."""
    for handler in logging.getLogger().handlers:
        if isinstance(handler.formatter, _Json):
            handler.emit(logging.LogRecord("kubeplug", logging.ERROR, "", 0, message, None, None))
            return
    print(f"error: {message}", file=sys.stderr)
