"""Knows for certain whether a weight has changed, without reading it.

A tensor's version counter will not do, because it misses writes through `.data` and through NumPy. There are two kinds
of memory in which every write leaves a trace, and a weight in any other kind has no watch:

- Memory from PyTorch's allocator can be marked copy-on-write. Whatever asks for a pointer that it may write through
  clears the mark, and since no copy exists, nothing is copied. A pointer that was taken earlier would go unseen, so a
  storage is marked only while the weight is the one tensor that uses it.
- Transformers and safetensors leave weights in a private mapping of their file. The kernel replaces a page of it at
  the first write, and says in /proc/self/pagemap which pages are still the file's.
"""

import bisect
import contextlib
import functools
import mmap
import os
import resource
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from hlokiln.adapters.torch.tensors import holders
from hlokiln.forks import PerProcess

_ENTRY_BYTES = 8
_UNWRITTEN = bytes(top for top in range(256) if top & 0x20 or not top & 0xC0)
"""The top byte of the page map's entry for a page that is the file's own, or is neither present nor swapped out."""


class Moment(NamedTuple):
    """What must change before a mapped weight can. The first write to a page is a page fault."""

    process: int
    page_faults: int
    file_versions: dict[str, Hashable]


class Watch(ABC):
    """Stands for the contents that one storage had when the watch began."""

    def __init__(self, storage: Any, address: int) -> None:
        self.address = address
        self.dependants: weakref.WeakSet[Any] = weakref.WeakSet()
        """Objects whose `release` method is called when the watch ends."""
        self._finalizer = weakref.finalize(storage, self.end)
        self._finalizer.atexit = False

    @abstractmethod
    def is_intact(self, tensor: Any, now: Moment) -> bool:
        """Return whether the storage, which `tensor` uses, is as it was. `now` is a fresh result of `observe`."""

    def end(self) -> None:
        self._finalizer.detach()
        for dependant in list(self.dependants):
            dependant.release()


class _CopyOnWrite(Watch):
    def is_intact(self, tensor: Any, now: Moment) -> bool:
        return torch._C._is_cow_tensor(tensor)  # type: ignore[no-any-return]


class _MappedFile(Watch):
    def __init__(self, storage: Any, address: int, path: str) -> None:
        super().__init__(storage, address)
        self._path, self._version = path, _version_of(path)
        self._pages = range(address // mmap.PAGESIZE, (address + storage.nbytes() - 1) // mmap.PAGESIZE + 1)
        self._intact_at: Moment | None = None

    def is_intact(self, tensor: Any, now: Moment) -> bool:
        if now != self._intact_at:
            if now.file_versions.get(self._path, self._version) != self._version or not _are_unwritten(self._pages):
                return False
            self._intact_at = now
        return True


class _Mapping(NamedTuple):
    start: int
    end: int
    path: str


_watches: weakref.WeakKeyDictionary[Any, Watch] = weakref.WeakKeyDictionary()
_mapped_files: set[str] = set()
_page_map = PerProcess(lambda: os.open("/proc/self/pagemap", os.O_RDONLY))


def observe() -> Moment:
    usage = resource.getrusage(resource.RUSAGE_SELF)
    versions = {path: _version_of(path) for path in list(_mapped_files)}
    return Moment(os.getpid(), usage.ru_minflt + usage.ru_majflt, versions)


def watch_all(tensors: Iterable[Any]) -> list[Watch | None]:
    """Return an intact watch for each tensor that can have one. It is the same object until the contents change."""
    mappings, now = functools.cache(_private_mappings), observe()
    return [_watch(tensor, mappings, now) for tensor in tensors]


def _watch(tensor: Any, mappings: Callable[[], list[_Mapping]], now: Moment) -> Watch | None:
    storage = tensor.untyped_storage()
    address = tensor.const_data_ptr() - tensor.storage_offset() * tensor.element_size()
    if old := _watches.get(storage):
        if old.address == address and old.is_intact(tensor, now):
            return old
        _watches.pop(storage).end()
    watch: Watch | None = None
    if _mark_copy_on_write(tensor):
        watch = _CopyOnWrite(storage, address)
    elif path := _file_behind(address, storage.nbytes(), mappings()):
        watch = _MappedFile(storage, address, path)
        _mapped_files.add(path)
    if watch and not watch.is_intact(tensor, now):
        watch.end()
        return None
    return watch and _watches.setdefault(storage, watch)


def _mark_copy_on_write(tensor: Any) -> bool:
    # DLPack holds the tensor itself, and not a new view of it. It refuses a tensor that requires a gradient.
    if holders(tensor.untyped_storage()) > 1 or (tensor._use_count() > 1 and not tensor.requires_grad):
        return False
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:  # The memory is not from PyTorch's allocator.
        return False
    return True


def _file_behind(address: int, size: int, mappings: list[_Mapping]) -> str | None:
    position = bisect.bisect_right(mappings, address, key=lambda mapping: mapping.start)
    return mappings[position - 1].path if position and address + size <= mappings[position - 1].end else None


def _private_mappings() -> list[_Mapping]:
    """Return this process's private mappings of files, by address."""
    mappings = []
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, permissions, _, _, inode, *path = line.split(maxsplit=5)
        if permissions.endswith("p") and inode != "0":
            start, end = (int(address, 16) for address in addresses.split("-"))
            mappings.append(_Mapping(start, end, path[0]))
    return mappings


def _version_of(path: str) -> Hashable:
    """Return a value that changes when a file is written, which a private mapping would show."""
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def _are_unwritten(pages: range) -> bool:
    try:
        entries = os.pread(_page_map.get(), _ENTRY_BYTES * len(pages), _ENTRY_BYTES * pages.start)
    except OSError:  # Some sandboxes have no page map.
        return False
    tops = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]
    return len(tops) == len(pages) and not tops.translate(None, _UNWRITTEN)
