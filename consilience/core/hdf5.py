"""A file for HDF5 to write to, whose methods never raise.

h5py calls a file object's methods from C. An exception there, from a full disk or from a signal handler, either is
swallowed along with the data that was being written, or crashes the process.
"""

import io
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any


def write_shielded(path: Path, write: Callable[..., None], *arguments: Any) -> None:
    """Call `write(file, *arguments)` on an existing file. Signals are handled, and I/O errors raised, only afterwards.

    `write` must close whatever it opens on the file. It should do no other long work, since Ctrl-C waits for it.
    """
    with _deferring_signals(), _DeferringFile(path, "r+") as file:
        write(file, *arguments)


@contextmanager
def _deferring_signals() -> Iterator[None]:
    """Run Python's signal handlers when the block has ended. Handlers never interrupt a thread but the main one."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: handler for number in signal.valid_signals() if callable(handler := signal.getsignal(number))}
    received: dict[Any, FrameType | None] = {}
    try:
        with ExitStack() as restoring:
            for number, handler in handlers.items():
                restoring.callback(signal.signal, number, handler)
                signal.signal(number, received.__setitem__)
            yield
    finally:
        # Each handler runs, even if an earlier one raises.
        with ExitStack() as handling:
            for number, frame in reversed(received.items()):
                handling.callback(handlers[number], number, frame)


class _DeferringFile(io.FileIO):
    """A file that raises its first failure to write when it is closed."""

    _failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        with self._noting_failure():
            while rest:
                rest = rest[super().write(rest) :]
        return memoryview(data).nbytes

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            super().truncate(size)
        return size or 0

    def __exit__(self, *error: Any) -> None:
        self.close()
        if self._failure:
            raise self._failure

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._failure = self._failure or error
