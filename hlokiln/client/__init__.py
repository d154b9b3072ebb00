"""The HTTP client of the service, in a blocking and an asyncio form."""

from hlokiln.client.asynchronous import AsyncClient
from hlokiln.client.blocking import CACHE_HEADER, WHY_HEADER, Client, ServedArtifact, Source

__all__ = ["CACHE_HEADER", "WHY_HEADER", "AsyncClient", "Client", "ServedArtifact", "Source"]
