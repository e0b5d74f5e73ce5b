"""Each way to follow a recording against a plainer one: pgmpy, the exact joint, enumeration and the single step."""

import pickle
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from recordings import exact_health, factors, health_errors, lasting, recorded

import consilience as cs
from consilience.core import compiling
from consilience.core.arrays import converted
from consilience.inference.reference import Reference
from consilience.models.time.step import first_state, step


def troubled(rows):
    """Two recordings with a frozen number, a frozen vector, holes and a gap in time."""
    (X, _, _), rng = recorded(rows, seed=1), np.random.default_rng(0)
    X.iloc[rows // 4 : rows // 2, 0] = 0.5
    X.iloc[rows // 3 : rows - 2, 3:] = [0.7, 0.2, 0.1]
    for name in ("pulse", "sway", "guess", "camera"):
        X.loc[rng.random(rows) < 0.15, X.columns.str.startswith(name)] = None
    return X, {"sequences": np.arange(rows) > 0.7 * rows, "times": np.cumsum(rng.choice([1, 1, 1, 1, 9], rows))}


@pytest.fixture(scope="module", params=["plain", "joined", "joint"])
def fusion(request):
    X, y, recordings = recorded(2000, seed=0)
    if request.param == "joint":
        X["sway"] = X["sway"] * 0.2 + X["pulse"] * 2 - (y == "run") - 2 * (y == "walk") * 2
    structure = [("pulse", "sway")] if request.param == "joined" else None
    fusion = cs.BayesFusion(structure=structure, joint=request.param == "joint")
    fusion.fit(X, y, sequences=recordings, times=np.arange(2000))
    assert fusion.joint_ == (request.param == "joint")
    return fusion


@pytest.mark.parametrize("look_ahead", [False, True])
def test_pgmpy_agrees_on_the_unrolled_chain(fusion, look_ahead):
    X, options = troubled(14)
    assert cs.cross_check(fusion, X, **options, look_ahead=look_ahead)["max_error"] < 1e-10
    with pytest.raises(ValueError, match="unrolls at most 50"):
        cs.cross_check(fusion, troubled(51)[0], sequences=0)


def test_kernels_and_chunks_change_nothing(fusion, monkeypatch, request):
    X, options = troubled(400)
    monkeypatch.setattr(compiling, "WORTH_COMPILING", float("inf"))
    expected = [fusion.infer(X, **options, look_ahead=ahead) for ahead in (False, True)]
    request.getfixturevalue("small_chunks")
    for worth, ahead in product((float("inf"), 0), (False, True)):
        monkeypatch.setattr(compiling, "WORTH_COMPILING", worth)
        result = fusion.infer(X, **options, look_ahead=ahead)
        for name in ("probability", "health", "support", "conflict"):
            np.testing.assert_allclose(result[name], expected[ahead][name], atol=1e-9)
        assert result[["path", "episodes"]].identical(expected[ahead][["path", "episodes"]])


def test_a_stream_equals_the_filter_and_can_be_resumed(fusion, both_paths, tmp_path):
    X, options = troubled(60)
    expected, stream = fusion.infer(X, **options, look_ahead=False), fusion.stream()
    for row in range(60):
        values = X.iloc[row]
        plain = {**values[:3].dropna(), "camera": values[3:].to_numpy(float)}
        record = [values, values.to_dict(), plain, X[row : row + 1]][row % 4]
        answer = stream.update(record, time=options["times"][row], sequence=options["sequences"][row])
        for name in ("probability", "fault", "health"):
            np.testing.assert_allclose(answer[name], expected[name][row], atol=1e-9)
        assert answer["decision"] == expected["decision"][row] == answer["probability"].idxmax()
        if row == 25:
            cs.save(stream, tmp_path / "stream.nc")
            stream = pickle.loads(pickle.dumps(cs.load(tmp_path / "stream.nc")))


def test_a_stream_takes_mixed_recordings_in_runs_of_any_length(fusion):
    X, options = troubled(90)
    options["sequences"], stream = np.arange(90) % 5 < 2, fusion.stream()
    parts = [
        stream.infer(X[a:b], **{name: values[a:b] for name, values in options.items()})["probability"]
        for a, b in [(0, 1), (1, 30), (30, 33), (33, 90)]
    ]
    np.testing.assert_allclose(np.concatenate(parts), fusion.predict_proba(X, **options, look_ahead=False), atol=1e-9)


def test_a_model_of_a_bare_array_streams_bare_rows():
    X, y, _ = recorded(200, seed=3)
    X = X[["pulse", "sway"]].to_numpy()
    fusion = cs.BayesFusion().fit(X, y, sequences=0)
    answers = [answer["probability"] for answer in map(fusion.stream().update, X[:5])]
    np.testing.assert_allclose(answers, fusion.predict_proba(X[:5], sequences=0, look_ahead=False))


def test_a_refused_record_changes_nothing(fusion):
    troubled_stream, calm = fusion.stream(), fusion.stream()
    for stream in (troubled_stream, calm):
        stream.update({"pulse": 2.0}, time=5)
    for record, time, message in [({"pulse": "x"}, 6, "number"), ({"puls": 1}, 6, "pulse"), ({}, 4, "earlier")]:
        with pytest.raises(ValueError, match=message):
            troubled_stream.update(record, time=time)
    assert troubled_stream.update({"sway": None}, time=6).identical(calm.update({}, time=6))
    calm.end()
    np.testing.assert_allclose(calm.update({})["probability"], fusion.prior_)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_the_single_step_equals_the_filter(fusion, library):
    convert = np.asarray if library == "numpy" else pytest.importorskip("torch").tensor
    (X, options), model = troubled(40), fusion.model_
    expected, batch = fusion.infer(X, times=options["times"], look_ahead=False), model.read(X)
    numbers, chain, state = converted(
        (model.parameters, model.chain, tuple(first_state(model.chain))), lambda _, a: convert(a)
    )
    state, last = type(first_state(model.chain))(*state), dict.fromkeys(model.sources)
    for row, steps in enumerate(np.diff(options["times"], prepend=0.0)):
        reports = model.reports(batch, slice(row, row + 1))
        now = {
            name: batch.readings(name).values[row] for name, heard in zip(last, reports.present, strict=True) if heard
        }
        repeated = [[np.array_equal(now.get(name), last[name]) for name in last]]
        last |= now
        reports = converted(reports, lambda _, array: convert(array))
        state, probability, health = step(numbers, chain, state, reports, convert(repeated), convert(np.array([steps])))
        np.testing.assert_allclose(probability[0], expected["probability"][row], atol=1e-9)
        np.testing.assert_allclose(health[0], expected["health"][row], atol=1e-9)


def test_the_exact_joint_is_what_pgmpy_finds_in_the_declared_network():
    X, y, recordings = recorded(600, seed=2)
    fusion = cs.BayesFusion().fit(X[["pulse", "sway"]], y, sequences=recordings)
    X = pd.DataFrame({"pulse": [0.1, 0.1, 0.1, 2.0], "sway": [0.2, 2.1, None, 1.9]})
    evidence = {
        f"{name}[{row}]": np.append(likelihood[:, 0], likelihood[0, 1:])
        for row, by_source in enumerate(factors(fusion, X))
        for name, likelihood in zip(X, by_source, strict=True)
    }
    pgmpy = Reference(fusion.to_pgmpy(rows=4), evidence, {})
    theirs = [[pgmpy.posterior(f"{name}_health[{row}]") for name in X] for row in range(4)]
    np.testing.assert_allclose(exact_health(fusion, X)[1], theirs, atol=1e-10)


def test_the_filter_of_one_source_is_exact():
    assert health_errors(1, 300)[0].max() < 1e-9


@pytest.mark.parametrize("sources", [2, 4])
def test_health_stays_near_the_exact_joint(sources):
    filtered, smoothed = health_errors(sources, 800)
    assert filtered.mean() < 0.02
    assert smoothed.mean() < 0.03


def test_the_naive_fusion_is_the_textbook_hidden_markov_model():
    rng = np.random.default_rng(0)
    y = lasting(500, rng, stay=0.7)
    X = pd.DataFrame({name: np.where(rng.random(500) < 0.4, y, rng.integers(3, size=500)) for name in "ab"})
    fusion = cs.BayesFusion.naive().fit(X, y, sequences=0)
    likelihoods, paths = fusion.predict_proba(X[:7]) / fusion.prior_, np.array(list(product(range(3), repeat=7)))
    chances = fusion.prior_[paths[:, 0]] * fusion.transitions_[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    chances *= likelihoods[np.arange(7), paths].prod(axis=1)
    result = fusion.infer(X[:7], sequences=0)
    np.testing.assert_allclose(result["probability"], np.tensordot(chances / chances.sum(), np.eye(3)[paths], 1))
    assert result["path"].to_numpy().tolist() == paths[chances.argmax()].tolist()


def test_many_sure_sources_neither_overflow_nor_underflow(both_paths):
    rng = np.random.default_rng(0)
    y = lasting(400, rng, classes=20, stay=0.8)
    X = {f"vote{at}": np.where(rng.random(400) < 0.97, y, rng.integers(20, size=400)) for at in range(300)}
    fusion = cs.BayesFusion.naive().fit(X, y, sequences=0)
    wary = replace(fusion.model_.chain, response=np.full(300, 0.99), suspicion=1.0, health_prior=np.full(3, 1 / 3))
    wary = replace(wary, health_transitions=0.97 * np.eye(3) + 0.01)
    result = fusion._adopt(replace(fusion.model_, chain=wary), fusion.training_).infer(X, sequences=0)
    assert np.isfinite(result["health"]).all()
    assert (result["decision"] == y).all()
    assert (result["path"] == y).all()


def test_the_kernels_for_many_classes_equal_numpy(monkeypatch):
    rng = np.random.default_rng(0)
    y = lasting(600, rng, classes=9, stay=0.9)
    X = {name: np.where(rng.random(600) < 0.8, y, rng.integers(9, size=600)) for name in "abcdefghij"}
    fusion, healths = cs.BayesFusion(joint=False).fit(X, y, sequences=0), []
    for worth in (float("inf"), 0):
        monkeypatch.setattr(compiling, "WORTH_COMPILING", worth)
        healths.append(fusion.infer(X | {"a": X["a"][::-1]}, sequences=0)["health"])
    np.testing.assert_allclose(*healths, atol=1e-9)
