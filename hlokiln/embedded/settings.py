"""The environment variables that steer hlokiln inside a user's process. Importing this module costs nothing."""

import os

from hlokiln.errors import InvalidRequest

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_DEFAULT_DISK_CACHE_BYTES = 2 << 30


def is_on(variable: str, default: bool = False) -> bool:
    """Return whether a switch such as `HLOKILN_REPORT` is on."""
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in (*_ON, *_OFF):
        raise InvalidRequest(f"{variable} must be 1 or 0, not {value!r}")
    return value in _ON if value else default


def disk_cache_bytes() -> int:
    value = os.environ.get("HLOKILN_DISK_CACHE_BYTES", "").strip() or str(_DEFAULT_DISK_CACHE_BYTES)
    if not value.isdecimal() or not int(value):
        raise InvalidRequest(f"HLOKILN_DISK_CACHE_BYTES must be a positive number of bytes, not {value!r}")
    return int(value)
