"""The client's default settings. They are apart from `transport.py`, because that takes long to import."""

DEFAULT_TIMEOUT = 600.0
DEFAULT_RETRIES = 3
KEPT_CONNECTIONS = 64
