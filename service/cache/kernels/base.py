"""The interface of the kernel cache's stores. It blocks, because worker processes have no event loop."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol


class KernelStore(Protocol):
    """Bytes by key, which the compiler checks. A method that fails raises ServiceUnavailable."""

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        """Return the bytes of each of the keys that is stored."""

    def all_keys(self) -> list[str]:
        """Return every key, least recently used first."""

    def put(self, units: Mapping[str, bytes], used: Collection[str], max_bytes: int) -> None:
        """Store the `units`, record a use of the keys in `used`, and evict the least recently used past `max_bytes`."""

    def close(self) -> None: ...
