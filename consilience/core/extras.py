"""Name the optional extra to install when a feature's dependency is absent."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing(extra: str) -> Iterator[None]:
    """Wrap the imports of a feature whose libraries a plain install lacks."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which comes with the extra {extra!r}. In the checkout of consilience, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error
