"""The errors that the simulator raises."""

from hlokiln.errors import Error


class SimulationError(Error):
    """A simulated kernel did something that on a GPU would fault or be undefined, or that the simulator lacks."""


class Fault(Exception):
    """One thread's mistake, on its way up to the interpreter, which turns it into a `SimulationError`."""

    def __init__(self, thread: int, action: str, line: int | None = None) -> None:
        """`action` completes a sentence about the thread. With no `line`, the running instruction is to blame."""
        self.thread, self.action, self.line = int(thread), action, line
