"""A loaded CPU artifact for a framework that owns both the arrays and the threads. A call checks nothing."""

import ctypes
import threading
from array import array
from typing import NamedTuple

from hlokiln.format import abi
from hlokiln.format.abi import Frame, PoolWord
from hlokiln.runtime.artifact import Artifact, contents_of
from hlokiln.runtime.memory import AlignedBuffer
from hlokiln.runtime.program import LoadedProgram


class Team(NamedTuple):
    """The functions of the OpenMP runtime whose threads run the parallel kernels, by address."""

    parallel: int
    thread_number: int


class _Workspace(threading.local):
    """A thread's working memory. All executables share it, so a thousand shapes cost only the memory of the largest."""

    def __init__(self) -> None:
        self.buffers = {word: AlignedBuffer(0) for word in (Frame.ARENA, Frame.SCRATCH, Frame.POOL)}
        self.pool_settings: tuple[Team, int] | None = None

    def at_least(self, word: Frame, size: int) -> int:
        """Return the address of the memory for a word of the frame."""
        if len(self.buffers[word].bytes) < size:
            self.buffers[word] = AlignedBuffer(size)
        return self.buffers[word].address

    def pool(self, team: Team, threads: int) -> int:
        """Return the address of the state of a pool that borrows its threads."""
        if self.pool_settings != (team, threads):
            self.pool_settings = team, threads
            self.buffers[Frame.POOL] = AlignedBuffer(abi.pool_size(threads))
            words = self.buffers[Frame.POOL].bytes.view("u8")
            words[:] = 0
            words[[PoolWord.THREADS, PoolWord.PARALLEL, PoolWord.THREAD_NUMBER]] = threads, *team
        return self.buffers[Frame.POOL].address


_workspace = _Workspace()


class BareExecutable:
    """Runs an artifact on the addresses of its arrays. With no `team`, it uses hlokiln's own threads."""

    def __init__(self, artifact: Artifact, team: Team | None) -> None:
        self.manifest = artifact.manifest
        self._program = LoadedProgram(*contents_of(artifact), bind=None)
        self._team = team if artifact.manifest.get("borrows_threads") else None
        self._header = array("Q", [self._program.frame.get(word, 0) for word in Frame])

    def __call__(self, addresses: list[int], threads: int) -> None:
        """Run on that many of the team's `threads`. `addresses` has the parameters', and then the results'."""
        program, frame, scratch_bytes = self._program, self._header[:], self._program.scratch_bytes
        if self._team:
            frame[Frame.POOL] = _workspace.pool(self._team, threads)
            scratch_bytes = frame[Frame.SCRATCH_STRIDE] * threads
        frame[Frame.ARENA] = _workspace.at_least(Frame.ARENA, program.arena_bytes)
        frame[Frame.SCRATCH] = _workspace.at_least(Frame.SCRATCH, scratch_bytes)
        frame.fromlist(addresses)
        program.run(frame.buffer_info()[0])


def team_in(library: str) -> Team:
    """Return the OpenMP runtime that a shared library is linked to. LLVM's and Intel's offer libgomp's names too."""
    symbols = ctypes.CDLL(library)
    functions = symbols.GOMP_parallel, symbols.omp_get_thread_num
    return Team(*(ctypes.c_void_p.from_buffer(function).value or 0 for function in functions))
