"""A signal during a save leaves the old file or the new one, and still has its effect."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import numpy as np
import pytest
import xarray as xr

import consilience as cs
from consilience.core import hdf5
from consilience.models.storage.file import save_rows

OLD = xr.Dataset({"entropy": ("sample", [0.5])})
NEW = xr.Dataset({"entropy": ("sample", np.arange(6.0))})


def save_in_parts(result, path):
    save_rows([result.isel(sample=slice(3)), result.isel(sample=slice(3, None))], path)


@pytest.fixture
def handle():
    """Install signal handlers for one test."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


def signal_at_write(patch, position, *numbers):
    """Send signals from within HDF5's write at this position. Return the counter of writes."""
    write, writes = hdf5._DeferringFile.write, count()

    def signalling(file, data):
        for number in numbers if next(writes) == position else ():
            signal.raise_signal(number)
        return write(file, data)

    patch.setattr(hdf5._DeferringFile, "write", signalling)
    return writes


@pytest.mark.parametrize("save", [cs.save, save_in_parts])
@pytest.mark.parametrize(
    ("number", "handler", "raised"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGTERM, lambda *_: sys.exit(), SystemExit),
    ],
)
def test_a_signal_inside_hdf5_reaches_the_caller_and_keeps_the_old_file(
    save, number, handler, raised, handle, tmp_path, monkeypatch
):
    path = tmp_path / "result.nc"
    handle(number, handler)
    with monkeypatch.context() as patch:
        writes = signal_at_write(patch, None)
        save(NEW, path)
    cs.save(OLD, path)
    for position in np.linspace(0, next(writes) - 1, 8, dtype=int):
        with monkeypatch.context() as patch:
            signal_at_write(patch, position, number)
            with pytest.raises(raised):
                save(NEW, path)
        assert cs.load(path).identical(OLD)
        assert list(tmp_path.iterdir()) == [path]
        assert signal.getsignal(number) is handler


def test_a_streamed_save_stops_before_it_asks_for_another_part(handle, tmp_path, monkeypatch):
    def parts():
        yield NEW
        signal_at_write(monkeypatch, 0, signal.SIGINT)
        yield NEW
        pytest.fail("The save went on.")

    handle(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        save_rows(parts(), tmp_path / "result.nc")


def test_the_work_between_parts_is_interrupted_at_once(handle, tmp_path):
    def parts():
        yield NEW
        signal.raise_signal(signal.SIGINT)
        pytest.fail("The signal was deferred.")

    handle(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        save_rows(parts(), tmp_path / "result.nc")


def test_a_handler_that_returns_lets_the_save_finish_and_may_itself_save(handle, tmp_path, monkeypatch):
    handle(signal.SIGTERM, lambda *_: cs.save(OLD, tmp_path / "checkpoint.nc"))
    signal_at_write(monkeypatch, 1, signal.SIGTERM)
    cs.save(NEW, tmp_path / "result.nc")
    assert cs.load(tmp_path / "result.nc").identical(NEW)
    assert cs.load(tmp_path / "checkpoint.nc").identical(OLD)


def test_a_handler_runs_though_an_earlier_one_raises(handle, tmp_path, monkeypatch):
    handled = []
    handle(signal.SIGINT, signal.default_int_handler)
    handle(signal.SIGTERM, lambda number, _: handled.append(number))
    signal_at_write(monkeypatch, 1, signal.SIGINT, signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt):
        cs.save(NEW, tmp_path / "result.nc")
    assert handled == [signal.SIGTERM]


@pytest.mark.parametrize("save", [cs.save, save_in_parts])
def test_another_thread_can_save(save, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(save, NEW, tmp_path / "result.nc").result()
    assert cs.load(tmp_path / "result.nc").identical(NEW)
