"""Write a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

# A partial file has a lock file of the same stem, which its writer holds. The system releases it if the writer dies.
# The partial file itself cannot be the lock: SMB refuses other handles on a locked file, and Windows its renaming.
_PARTIAL, _LOCK = ".partial", ".partial-lock"


def protect(inputs: Iterable[Path], output: Path) -> None:
    """Refuse, before any long work, an output that cannot be written or that is one of the inputs."""
    if output.exists() and any(os.path.exists(path) and output.samefile(path) for path in inputs):
        raise ValueError(f"The output {output} is also an input, and would be overwritten. Give it another name.")
    if not output.resolve().parent.is_dir():
        raise ValueError(f"Cannot write {output}: its folder does not exist.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if the block succeeds.

    Partial files that killed processes have left in the same folder are removed first.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {path}: it is not a regular file.")
    _remove_abandoned(target.parent)
    with _partial_file(target.parent) as partial:
        if target.exists():
            shutil.copymode(target, partial)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)


@contextmanager
def _partial_file(folder: Path) -> Iterator[Path]:
    """Yield a new, empty file, and hold its lock until the block ends."""
    while True:
        lock = folder / f".{secrets.token_hex(6)}{_LOCK}"
        partial = lock.with_suffix(_PARTIAL)
        try:
            with lock.open("wb") as held:
                if sys.platform != "win32":
                    # On a file system without locks, `_remove_abandoned` gets none either, and removes nothing.
                    with suppress(OSError):
                        fcntl.flock(held, fcntl.LOCK_EX)
                # Before it was locked, another writer may have removed it as abandoned.
                if lock.exists():
                    partial.touch()
                    yield partial
                    return
        finally:
            partial.unlink(missing_ok=True)
            with suppress(OSError):
                lock.unlink()


def _remove_abandoned(folder: Path) -> None:
    """Remove each partial file whose lock nobody holds. Errors are ignored, so they cannot fail a write."""
    for lock in folder.glob(f".*{_LOCK}"):
        with suppress(OSError):
            if sys.platform == "win32":
                # Windows refuses to remove a file that is open.
                lock.unlink()
            else:
                with lock.open("rb") as probe:
                    fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    lock.unlink()
            lock.with_suffix(_PARTIAL).unlink()
