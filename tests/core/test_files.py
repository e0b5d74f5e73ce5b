"""Partial files of killed writers are removed, and those of running writers are not."""

import errno
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from consilience.core.files import replacing

WRITER = """
import sys
from consilience.core.files import replacing
with replacing(sys.argv[1]) as partial:
    partial.write_text("theirs")
    print(flush=True)
    sys.stdin.readline()
"""


def write(path):
    with replacing(path) as partial:
        partial.write_text(path.name)


def paused_writer(path):
    writer = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_the_next_write_removes_a_killed_writers_file_and_no_other(stop, tmp_path):
    (tmp_path / ".download.partial").write_text("foreign")
    with paused_writer(tmp_path / "running") as running:
        with paused_writer(tmp_path / "killed") as killed:
            getattr(killed, stop)()
            killed.wait()
        assert len(list(tmp_path.glob(".*.partial"))) == 3
        write(tmp_path / "next")
        assert len(list(tmp_path.glob(".*.partial"))) == 2
    assert running.returncode == 0
    assert contents(tmp_path) == {".download.partial": "foreign", "next": "next", "running": "theirs"}


def test_threads_that_write_to_one_folder_leave_each_other_alone(tmp_path):
    names = list(map(str, range(200)))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, [tmp_path / name for name in names]))
    assert contents(tmp_path) == {name: name for name in names}


def test_a_file_system_without_locks_is_written_to_and_never_cleaned(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", unsupported)
    with replacing(tmp_path / "outer") as partial:
        partial.write_text("outer")
        write(tmp_path / "inner")
    assert contents(tmp_path) == {"outer": "outer", "inner": "inner"}
