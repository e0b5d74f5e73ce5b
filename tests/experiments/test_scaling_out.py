import os
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose
from samples import forest, independent
from sklearn.dummy import DummyClassifier

import consilience as cs
from consilience import experiments

DATASETS = {"small": independent(60), "other": independent(80, sources=2, seed=1)}
MODELS = {"naive": cs.BayesFusion.naive(), "learned": cs.BayesFusion()}
QUIET = {"folds": 2, "progress": False}


def test_a_run_resumes_and_never_serves_a_stale_cell(tmp_path):
    def run(datasets=DATASETS, models=MODELS):
        before = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
        result = experiments.run_grid(datasets, models, tmp_path, n_jobs=1, **QUIET)
        return result, sum(before.get(path) != path.stat().st_mtime_ns for path in tmp_path.iterdir())

    first, written = run()
    assert written == 4
    lost, damaged = sorted(tmp_path.iterdir())[:2]
    lost.unlink()
    damaged.write_bytes(b"cut short")
    resumed, written = run()
    xr.testing.assert_allclose(resumed, first)
    assert written == 2
    assert run(models=MODELS | {"learned": cs.BayesFusion(robustness=0.1)})[1] == 2
    assert run(DATASETS | {"small": (DATASETS["small"][0], np.roll(DATASETS["small"][1], 1))})[1] == 2


def vote(masses):
    return masses[CHOSEN[0]]


CHOSEN = [0]


@pytest.mark.parametrize("rule", [vote, lambda masses: vote(masses)])
def test_a_model_with_the_users_own_code_is_run_afresh(rule, tmp_path, monkeypatch):
    def run():
        models = {"mine": cs.BeliefFusion(rule=rule, correction=None)}
        result = experiments.run_grid({"small": DATASETS["small"]}, models, tmp_path, n_jobs=1, **QUIET)
        return result["score"].sel(model="mine", metric="log_loss", condition="sound").mean()

    first = run()
    monkeypatch.setitem(globals(), "CHOSEN", [-1])
    assert run() != first


def test_a_model_made_of_installed_libraries_is_kept(tmp_path):
    experiments.run_grid(DATASETS, {"dummy": DummyClassifier()}, tmp_path, n_jobs=1, **QUIET)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_failed_cell_is_reported_and_loses_no_other(tmp_path):
    models = {"broken": cs.BayesFusion(nu={"s2": 1}), "naive": MODELS["naive"]}
    with pytest.warns(UserWarning, match="'other', 'broken', seed 0 failed with ValueError: nu names 's2'"):
        result = experiments.run_grid(DATASETS, models, tmp_path, n_jobs=2, **QUIET)
    finished = result["score"].sel(metric="accuracy", model=list(models)).notnull().all(["seed", "fold", "condition"])
    assert finished.values.tolist() == [[True, True], [False, True]]
    assert (result["error"] != "").sum() == 1


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_cluster_gives_the_numbers_of_a_serial_run_though_a_worker_dies(tmp_path):
    class Fatal(DummyClassifier):
        """Kills the first worker that fits it."""

        def fit(self, X, y):
            if os.getpid() != parent and not Path(marker).exists():
                Path(marker).touch()
                os._exit(1)
            return super().fit(X, y)

    parent, marker, models = os.getpid(), str(tmp_path / "killed"), MODELS | {"fatal": Fatal()}
    serial = experiments.run_grid(DATASETS, models, tmp_path / "serial", seeds=[0, 1], n_jobs=1, **QUIET)
    options = {
        "threads_per_worker": 1,
        "dashboard_address": None,
        "host": "127.0.0.1",
        "local_directory": str(tmp_path),
    }
    with LocalCluster(2, **options) as cluster, Client(cluster) as client:
        spread = experiments.run_grid(DATASETS, models, tmp_path / "dask", seeds=[0, 1], client=client, **QUIET)
    assert Path(marker).exists()
    xr.testing.assert_allclose(spread, serial)


@pytest.mark.parametrize("engine", [cs.BayesFusion, cs.BeliefFusion])
def test_a_fusion_maps_lazily(engine):
    X, y = forest(missing=0.1)
    fusion = engine().fit(X, y)
    frame = experiments.infer_lazily(fusion, dd.from_pandas(cs.table(X), npartitions=3))
    assert frame.npartitions == 3
    assert_allclose(frame.compute().filter(like="probability."), fusion.predict_proba(X))
    dataset = xr.Dataset({name: (("sample", f"{name}_field")[: own.ndim], own.to_numpy()) for name, own in X.items()})
    lazy = experiments.infer_lazily(fusion, dataset.chunk(sample=128))
    assert lazy["probability"].chunks[0] == (128, 128, 44)
    xr.testing.assert_allclose(lazy.compute(), fusion.infer(dataset))


@pytest.mark.parametrize("classes", [["oak", "elm", "ash"], [10, 20, 30]])
def test_lazy_answers_are_written_to_parquet(classes, tmp_path):
    X, y = independent(90, classes=3)
    fusion = cs.BayesFusion.naive().fit(X, np.array(classes)[y])
    experiments.infer_lazily(fusion, dd.from_pandas(cs.table(X), npartitions=3)).to_parquet(tmp_path)
    assert dd.read_parquet(tmp_path)["decision"].compute().tolist() == fusion.predict(X).tolist()
