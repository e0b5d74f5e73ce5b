"""When Numba is imported, and what its cache may and may not serve."""

import os
import subprocess
import sys

import pytest

from consilience.core import chunks, compiling


def run(script, folder, **environment):
    paths = os.pathsep.join([str(folder), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "NUMBA_CACHE_DIR": str(folder / "cache")} | environment
    done = subprocess.run([sys.executable, "-B", "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


def test_small_jobs_do_not_import_numba(tmp_path):
    script = """
import sys, numpy as np
from consilience import evidence
from consilience.evidence.options import RULES
from consilience.inference.graph import Graph
from consilience.inference.network import Network
rng = np.random.default_rng(0)
for rule in RULES:
    evidence.combine_scores(rng.dirichlet(np.ones(4), (300, 3)), rule=rule)
graph = Graph(Network(("a", "b"), ((0, 1), (0, 1)), ((), (0,)), (np.full(2, 0.5), np.full((2, 2), 0.5))), None)
graph.fit({"b": rng.integers(2, size=300)}).infer({"b": rng.integers(2, size=300)})
print("numba" in sys.modules)
"""
    assert run(script, tmp_path) == ("False", "")


def test_kernels_are_taken_after_many_calls_or_from_the_start_of_one_long_batch(monkeypatch):
    monkeypatch.setattr(compiling.Kernels, "_is_cached", False)
    kernels, tenth = compiling.Kernels("os"), compiling.WORTH_COMPILING // 10
    assert [kernels.for_work(tenth) for _ in range(12)] == [None] * 10 + [os] * 2
    for count, expected in [(9, None), (11, os)]:
        kernels, taken = compiling.Kernels("os"), set()
        work = lambda rows: taken.add(kernels.for_work(tenth))  # noqa: B023, E731
        chunks.for_chunks(work, count, chunks.CHUNK_VALUES, threaded=False)
        assert taken == {expected}


@pytest.fixture
def package(tmp_path):
    """A package with a kernel that inlines a function from another file."""
    folder = tmp_path / "toy"
    folder.mkdir()
    (folder / "__init__.py").touch()
    header = "from consilience.core.kernels import inline, kernel\n"
    (folder / "inner.py").write_text(header + "@inline\ndef formula(x):\n    return x + 1\n")
    (folder / "outer.py").write_text(
        header + "from toy.inner import formula\n@kernel\ndef f(x):\n    return formula(x)\n"
    )
    return folder


CALL = "from toy.outer import f; print(f(1))"


def test_a_cached_kernel_is_reused_until_a_function_that_it_inlines_changes(package):
    answer, notice = run(CALL, package.parent)
    assert (answer, notice.count("Compiling")) == ("2", 1)
    modest = (
        f"import toy; from consilience.core.compiling import *; assert Kernels('toy.outer').for_work(2**23); {CALL}"
    )
    assert run(modest, package.parent) == ("2", "")
    (package / "inner.py").write_text((package / "inner.py").read_text().replace("x + 1", "x + 2"))
    assert run(CALL, package.parent) == ("3", notice)


def test_kernels_run_where_nothing_is_writable(package):
    # A file in the place of a folder stops even the superuser.
    blocked = package / "__pycache__"
    blocked.touch()
    answer, notice = run(CALL, package.parent, HOME=str(blocked), XDG_CACHE_HOME="", NUMBA_CACHE_DIR="")
    assert answer == "2"
    assert "NUMBA_CACHE_DIR" in notice


def test_a_deeply_installed_package_keeps_its_kernels_at_short_paths(package, tmp_path_factory):
    site, user_cache = package.parent / ("site-packages" * 5), tmp_path_factory.mktemp("c")
    site.mkdir()
    package.rename(site / "toy")
    assert run(CALL, site, XDG_CACHE_HOME=str(user_cache), NUMBA_CACHE_DIR="")[0] == "2"
    assert not list(site.rglob("*.nbc"))
    assert 0 < max(len(str(path.relative_to(user_cache))) for path in user_cache.rglob("*.nbc")) < 100


@pytest.mark.parametrize("ending", [".nbi", ".nbc"])
def test_kernels_run_though_their_files_can_be_neither_read_nor_written(package, ending):
    run(CALL, package.parent)
    for path in list(package.parent.rglob(f"*{ending}")):
        path.unlink()
        path.mkdir()
    answer, notice = run(CALL, package.parent)
    assert (answer, notice.count("Compiling")) == ("2", 1)
