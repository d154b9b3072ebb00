"""A kernel cache whose units are signed. A worker signs the artifact that it links them into, so it must trust them."""

from collections.abc import Collection, Mapping, Sequence

from service.cache.kernels.base import KernelStore
from service.common.keys import Keys


class SignedKernelStore:
    """Wraps a `KernelStore`. A unit that no trusted key has signed for its key counts as absent."""

    def __init__(self, raw: KernelStore, keys: Keys) -> None:
        self._raw = raw
        self._keys = keys

    def get(self, keys: Sequence[str]) -> dict[str, bytes]:
        found = {key: self._keys.verified(f"unit {key}", signed) for key, signed in self._raw.get(keys).items()}
        return {key: data for key, data in found.items() if data is not None}

    def all_keys(self) -> list[str]:
        return self._raw.all_keys()

    def put(self, units: Mapping[str, bytes], used: Collection[str], max_bytes: int) -> None:
        self._raw.put({key: self._keys.signed(f"unit {key}", data) for key, data in units.items()}, used, max_bytes)

    def close(self) -> None:
        self._raw.close()
