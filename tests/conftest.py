import os
from pathlib import Path

import pytest

from consilience.core import chunks, compiling

# The tests run in several processes, in each of which more threads would only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(params=["numpy", "numba"])
def both_paths(request, monkeypatch):
    """Run a test once with every kernel, and once with every kernel's twin in NumPy."""
    monkeypatch.setattr(compiling, "WORTH_COMPILING", 0 if request.param == "numba" else float("inf"))
    return request.param


@pytest.fixture
def small_chunks(monkeypatch):
    """Make a modest batch span many chunks, and so several threads."""
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 2**13)


@pytest.fixture
def shared_data():
    """Find a data set in the folder beside the checkout, or skip the test."""

    def find(name):
        folder = Path(__file__).parents[2] / "shared" / "data" / name
        if not folder.is_dir():
            pytest.skip(f"the {name} data is not in ../shared/data")
        return folder

    return find
