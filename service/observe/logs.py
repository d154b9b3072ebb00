"""Logging, as text or as JSON lines. Each line carries the id of the request that caused it, even on a worker node."""

import logging
from contextvars import ContextVar

REQUEST_ID = ContextVar("request_id", default="-")
FORMATS = ("text", "json")

_FIELDS = "%(asctime)s %(levelname)s %(request_id)s %(message)s"


def configure(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(_add_request_id)
    if log_format == "json":
        from pythonjsonlogger.orjson import OrjsonFormatter

        names = {"asctime": "time", "levelname": "level"}
        handler.setFormatter(OrjsonFormatter(_FIELDS, "%Y-%m-%dT%H:%M:%S%z", rename_fields=names))
    logging.basicConfig(level=logging.INFO, format=_FIELDS, handlers=[handler])


def _add_request_id(record: logging.LogRecord) -> bool:
    record.request_id = REQUEST_ID.get()
    return True
