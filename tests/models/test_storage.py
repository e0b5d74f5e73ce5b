import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import sklearn
import xarray as xr
from networks import declare
from numpy.testing import assert_allclose, assert_array_equal
from packaging.version import Version
from pgmpy.base import DAG
from samples import forest, four_kinds
from sklearn.ensemble import RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression

import consilience as cs
from consilience import evidence as ev
from consilience.models.storage.file import save_rows

STORED = Path(__file__).parents[1] / "stored"
ANSWERS = json.loads((STORED / "answers-1.json").read_text())
(X, y), (X_new, y_new) = forest(120, missing=0.1), forest(30, seed=1, missing=0.3)


def again(obj, folder, **options):
    cs.save(obj, folder / "saved.nc")
    return cs.load(folder / "saved.nc", **options)


@pytest.mark.parametrize(
    "model",
    [
        cs.BayesFusion(),
        cs.BayesFusion.naive(four_kinds(), prior=pd.Series({"ash": 1, "elm": 2, "oak": 3}), nu={"height": 0.5}),
        cs.BayesFusion(four_kinds(), structure=DAG([("soil", "ranger"), ("soil", "height")], latents={"soil"})),
        cs.BayesFusion(
            four_kinds() | {"margin": cs.Features(LogisticRegression())}, random_state=np.random.RandomState(1)
        ),
        cs.BeliefFusion(),
        cs.BeliefFusion.published(four_kinds()),
        cs.BeliefFusion(correction="contextual", rule="florea", lam=0.5),
    ],
)
def test_a_fusion_comes_back_exactly_and_can_go_on_learning(model, tmp_path):
    loaded = again(model.fit(cs.table(X), y), tmp_path)
    xr.testing.assert_identical(loaded.infer(X_new), model.infer(X_new))
    xr.testing.assert_identical(loaded.summary(), model.summary())
    assert_allclose(loaded.partial_fit(X_new, y_new).predict_proba(X), model.partial_fit(X_new, y_new).predict_proba(X))
    assert loaded.fit(X, y).score(X, y) > 0.7
    assert xr.load_dataset(tmp_path / "saved.nc")["source"].values.tolist() == list(X)


@pytest.mark.parametrize(
    "labels",
    [[0, 1], np.array([7, 3], np.uint8), [True, False], [2.0, 1.0], ["NA", "007"], np.array(["é", ""], object)],
)
def test_labels_keep_their_type_and_order(labels, tmp_path):
    truth = np.tile(labels, 10)
    fusion = cs.BayesFusion().fit({"a/b": truth}, truth)
    assert_array_equal(again(fusion, tmp_path).classes_, fusion.classes_, strict=True)
    for result in (fusion.infer({"a/b": truth}), fusion.impute({"a/b": truth})):
        loaded = again(result, tmp_path)
        xr.testing.assert_identical(loaded, result)
        assert {name: loaded[name].dtype for name in loaded.variables} == {n: result[n].dtype for n in result.variables}


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2026-01-01", periods=30),
        pd.date_range("2026-03-20", periods=30, tz="Europe/Paris"),
        pd.MultiIndex.from_product([["a", "b"], range(15)]),
        pd.Index([f"{row:03}" for row in range(30)]),
    ],
)
def test_every_kind_of_result_comes_back(index, tmp_path):
    fusion, table = cs.BeliefFusion().fit(X, y), cs.table(X_new).set_axis(index)
    result = fusion.infer(table)
    for answer in (
        result,
        cs.decide(result, abstain=0.3),
        fusion.predict_set(table),
        fusion.summary(),
        result.isel(sample=0),
    ):
        xr.testing.assert_identical(again(answer, tmp_path), answer)


def test_a_graph_comes_back_with_its_history(tmp_path):
    tables = {1: ([], [0.3, 0.7]), "road": ([1], [[0.9, 0.1], [0.2, 0.8]])}
    graph = cs.compile(declare(tables, {"road": ["wet", "dry"]})).fit({"road": ["wet", "wet", "dry"]}, max_epochs=2)
    loaded = again(graph, tmp_path)
    xr.testing.assert_identical(again(loaded.infer({"road": ["dry"]}), tmp_path), graph.infer({"road": ["dry"]}))
    assert_array_equal(loaded.log_likelihoods_, graph.log_likelihoods_)
    assert cs.cross_check(loaded, {"road": ["dry"]})["max_error"] < 1e-12


def test_files_of_format_1_still_give_their_answers():
    expected = json.loads((STORED / "expected.json").read_text())
    for name in ("bayes", "belief"):
        assert_allclose(cs.load(STORED / f"{name}-1.nc").predict_proba(expected["X"]), expected[name], atol=1e-9)
    assert cs.load(STORED / "graph-1.nc").infer({"road": "wet"})["rain"][0, 0] == pytest.approx(0.18 / 0.42)
    assert_allclose(cs.load(STORED / "result-1.nc")["probability"], expected["bayes"])


def stored_models(names, *more):
    older = Version(sklearn.__version__) < Version("1.9")
    skip = pytest.mark.skipif(older, reason="scikit-learn 1.9 saved this estimator, and an older one need not run it")
    return [pytest.param(name, *more, marks=[skip] if name == "estimator" else []) for name in names]


@pytest.mark.parametrize("name", stored_models(ANSWERS))
def test_every_model_of_format_1_gives_its_answers_and_goes_on_learning(name, both_paths, tmp_path):
    recorded = ANSWERS[name]
    rows, fusion = pd.DataFrame(**recorded["X"]), cs.load(STORED / f"{name}-1.nc")
    for model in (fusion, again(fusion, tmp_path)):
        result = model.infer(rows)
        for variable in ("probability", "support", "fault", "conflict"):
            assert_allclose(result[variable], np.array(recorded[variable], float), atol=1e-9, rtol=0, err_msg=variable)
    labels = [{str(label): label for label in fusion.classes_}[label] for label in recorded["y"]]
    before = fusion.summary()["rows"]
    assert (fusion.partial_fit(rows, labels).summary()["rows"] - before).max() > 0


def test_loading_learns_nothing(tmp_path, monkeypatch):
    fusion = cs.BeliefFusion().fit(X, y)
    cs.save(fusion, tmp_path / "saved.nc")
    old = cs.load(STORED / "belief-1.nc").predict_proba(X_new)
    monkeypatch.setattr("consilience.models.sources.tables._STRENGTHS", np.array([1000.0]))
    assert_array_equal(cs.load(tmp_path / "saved.nc").predict_proba(X_new), fusion.predict_proba(X_new))
    assert_array_equal(cs.load(STORED / "belief-1.nc").predict_proba(X_new), old)


def test_fitting_the_graph_of_a_fusion_changes_neither_it_nor_its_file(tmp_path):
    fusion = cs.BayesFusion().fit(X, y)
    expected = fusion.predict_proba(X_new)
    fusion.graph_.fit({"label": y, "ranger": X["ranger"].to_numpy()[::-1]})
    assert_array_equal(fusion.predict_proba(X_new), expected)
    assert_array_equal(again(fusion, tmp_path).predict_proba(X_new), expected)


@pytest.mark.parametrize("call", ["cs.save(cs.load(stored), path)", "save_rows([result] * 50, path)"])
def test_a_full_disk_gives_one_error_and_leaves_nothing(call, tmp_path):
    script = f"""
import resource, signal, sys, numpy as np, xarray as xr, consilience as cs
from consilience.models.storage.file import save_rows
stored, path = sys.argv[1:]
result = xr.Dataset(dict(entropy=("sample", np.arange(1000.0))))
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
try:
    {call}
except OSError as error:
    print("refused")
"""
    run = subprocess.run([sys.executable, "-c", script, STORED / "bayes-1.nc", tmp_path / "a.nc"], capture_output=True)
    assert (run.returncode, run.stdout, run.stderr, list(tmp_path.iterdir())) == (0, b"refused\n", b"", [])


def test_predicting_from_a_file_imports_neither_pgmpy_nor_numba():
    script = f"import sys, consilience as cs; cs.load({str(STORED / 'bayes-1.nc')!r}).infer(dict(height=[20]))"
    run = subprocess.run(
        [sys.executable, "-c", f"{script}; print('pgmpy' in sys.modules or 'numba' in sys.modules)"],
        capture_output=True,
        check=True,
    )
    assert run.stdout.strip() == b"False"


def test_a_type_that_is_not_known_to_be_safe_needs_consent(tmp_path):
    fusion = cs.BeliefFusion(rule=ev.combine).fit(X, y)
    with pytest.raises(ValueError, match=r"not known to be safe.*trusted=\['consilience.evidence.rules.combine'\]"):
        again(fusion, tmp_path)
    loaded = again(fusion, tmp_path, trusted=["consilience.evidence.rules.combine"])
    assert_array_equal(loaded.predict_proba(X_new), fusion.predict_proba(X_new))


def test_a_forest_is_stored_and_refused_if_it_answers_differently(tmp_path, monkeypatch):
    fusion = cs.BayesFusion({"margin": cs.Features(RandomForestClassifier(5))}).fit({"margin": X["margin"]}, y)
    trusted, rows = ["sklearn.tree._tree.Tree"], {"margin": X_new["margin"]}
    assert_array_equal(again(fusion, tmp_path, trusted=trusted).predict_proba(rows), fusion.predict_proba(rows))
    with h5py.File(tmp_path / "saved.nc", "a") as file:
        file.attrs["scikit_learn_version"] = "0.9"
    monkeypatch.setattr(RandomForestClassifier, "predict_proba", lambda self, X: np.full((len(X), 3), 1 / 3))
    with pytest.raises(ValueError, match=r"RandomForestClassifier no longer gives.*Install scikit-learn 0\.9"):
        cs.load(tmp_path / "saved.nc", trusted=trusted)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "model.nc"
    path.write_text("old")
    with pytest.raises(ValueError, match="cannot be saved"):
        cs.save(cs.BeliefFusion(rule=lambda masses: masses[0]).fit(X, y), path)
    with pytest.raises(NotFittedError):
        cs.save(cs.BayesFusion(), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_truncated_damaged_foreign_or_newer_file_is_refused(tmp_path):
    path, whole = tmp_path / "model.nc", (STORED / "bayes-1.nc").read_bytes()
    with h5py.File(STORED / "bayes-1.nc") as file:
        inside = file["consilience/floats"].id.get_chunk_info(0).byte_offset + 50
    for content, message in [
        (whole[: len(whole) // 2], "cut short"),
        (b"id,height\n", "no consilience file"),
        (whole[:inside] + bytes(8) + whole[inside + 8 :], "damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            cs.load(path)
    for attrs, message in [
        ({}, "not one that consilience saved"),
        ({"consilience_format": 99}, r"version 99.*upgrade"),
    ]:
        xr.Dataset({"a": ("b", [1])}, attrs=attrs).to_netcdf(path, engine="h5netcdf")
        with pytest.raises(ValueError, match=message):
            cs.load(path)


def test_saving_survives_a_forked_child_that_keeps_the_file_open(tmp_path):
    result = xr.Dataset({"entropy": ("sample", [0.5, 0.25])})

    def parts(held):
        """Keep the file open between the parts, as a fork does."""
        yield result
        held.enter_context(next(tmp_path.glob(".*.partial")).open("rb"))
        yield result

    with ExitStack() as held:
        save_rows(parts(held), tmp_path / "result.nc")
        assert cs.load(tmp_path / "result.nc")["entropy"].values.tolist() == [0.5, 0.25] * 2


LATER = {version: json.loads((STORED / f"answers-{version}.json").read_text()) for version in (2, 3)}


@pytest.mark.filterwarnings("ignore:.*is unlike every training picture")
@pytest.mark.parametrize(
    ("name", "version"),
    [model for version, answers in LATER.items() for model in stored_models(answers["models"], version)],
)
def test_every_kind_of_model_in_a_later_format_gives_its_answers_and_goes_on_learning(name, version):
    recorded, model = LATER[version]["models"][name], cs.load(STORED / f"{name}-{version}.nc")
    rows = pd.DataFrame(**recorded["X"])
    result = getattr(model, recorded["call"])(rows, **recorded["options"])
    for variable in recorded.keys() - {"X", "y", "call", "options"}:
        assert_allclose(result[variable], recorded[variable], atol=1e-9, rtol=0, err_msg=variable)
    if recorded["y"]:
        labels = [{str(label): label for label in model.classes_}[label] for label in recorded["y"]]
        before = model.summary()["rows"]
        assert (model.partial_fit(rows, labels).summary()["rows"] - before).max() > 0


@pytest.mark.parametrize("version", LATER)
def test_a_stream_a_graph_and_a_result_in_a_later_format_open(version):
    recorded = LATER[version]
    stream, graph, result = (cs.load(STORED / f"{name}-{version}.nc") for name in ("stream", "graph", "result"))
    assert_allclose(
        stream.update(recorded["stream"]["record"])["probability"], recorded["stream"]["probability"], atol=1e-9
    )
    assert graph.infer({"road": "wet"})["rain"][0, 0] == pytest.approx(0.18 / 0.42)
    assert_allclose(result["probability"], recorded["models"]["bayes"]["probability"])
