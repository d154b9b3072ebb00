"""What a node can be told. The command line holds the defaults and says what each setting means."""

import ipaddress
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class WorkerSettings:
    redis_url: str | None = field(repr=False)  # It may hold a password.
    workers: int
    job_seconds: float
    job_memory_bytes: int
    drain_seconds: int
    log_format: str


@dataclass(frozen=True)
class Settings(WorkerSettings):
    host: str
    port: int
    allow_unauthenticated: bool
    data_dir: Path
    tokens_file: Path
    parsers: int
    max_queue: int
    max_body_bytes: int
    upload_seconds: float
    worker_wait_seconds: float
    cache_bytes: int
    cache_ttl_seconds: float | None
    memory_cache_bytes: int

    @property
    def is_loopback(self) -> bool:
        address = ip_address(self.host)
        return address is not None and address.is_loopback


def ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """The address that `host` stands for without asking DNS, whose answers can change."""
    try:
        return ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    except ValueError:
        return None
