"""Logging: one line per event, on stderr."""

import logging
import logging.config
import time
from typing import Any

from gapless.text import printable


class OneLine(logging.Formatter):
    converter = time.gmtime  # type: ignore[assignment]

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


ACCESS = "gapless.access"  # At DEBUG, this logger gets a line for every request.


def logging_settings(*, access_log: bool = False) -> dict[str, Any]:
    return {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"line": {"()": OneLine, "fmt": "%(asctime)s %(levelname)s %(message)s", "datefmt": "%FT%TZ"}},
        "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line", "level": "INFO"}},
        "loggers": {
            "gapless": {"handlers": ["stderr"], "level": "INFO", "propagate": False},
            ACCESS: {"level": "DEBUG" if access_log else "INFO"},
            "psycopg": {"handlers": ["stderr"], "level": "ERROR", "propagate": False},
            "_granian": {"handlers": ["stderr"], "level": "ERROR", "propagate": False},
        },
    }


def log_to_stderr() -> None:
    logging.config.dictConfig(logging_settings())
