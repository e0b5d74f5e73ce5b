"""Write a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


def protect(inputs: Iterable[Path], output: Path) -> None:
    """Refuse, before any long work, an output that cannot be written or that is one of the inputs."""
    if output.exists() and any(os.path.exists(path) and output.samefile(path) for path in inputs):
        raise ValueError(f"The output {output} is also an input, and would be overwritten. Give it another name.")
    if not output.resolve().parent.is_dir():
        raise ValueError(f"Cannot write {output}: its folder does not exist.")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, which takes the place of `path` only if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    if target.exists() and not target.is_file():
        raise IsADirectoryError(f"Cannot write {path}: it is not a regular file.")
    partial = target.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        partial.touch()
        if target.exists():
            shutil.copymode(target, partial)
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
