"""The HTTP API: its routes, the application that joins them to the dashboard, and the server that runs it."""

from service.api.app import create_app

__all__ = ["create_app"]
