"""`cross_check` agrees with a sound fusion, and sees a fault anywhere on the way from readings to the answer."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from exported import inputs_of, opened
from numpy.testing import assert_allclose
from samples import calibrated_scores, forest, machines

import consilience as cs
from consilience.core import compiling
from consilience.core.records import RECORDS, stored
from consilience.models import bayes
from consilience.models.engines import compiled
from consilience.models.reference.terms import PLAIN_TERMS
from consilience.models.sources import embedding
from consilience.models.storage import schema
from consilience.models.terms.interactions import InteractionTerm
from consilience.models.trust import explanation, messages


def rows(count, seed):
    (X, y), rng = machines(count, seed), np.random.default_rng(seed + 5)
    X[["camera.0", "camera.1"]] = calibrated_scores(rng, y, 2, 0.7) ** 2
    X[["camera.0", "camera.1"]] /= X[["camera.0", "camera.1"]].sum(axis=1).to_numpy()[:, None]
    return X, y


NEW = rows(6, 1)[0].mask(np.eye(6, 5, -3, dtype=bool))


@pytest.fixture(scope="module")
def fusion():
    fusion = cs.BayesFusion().fit(*rows(1500, 0))
    assert fusion.joint_
    return fusion


def error(fusion, X=NEW, **options):
    """The engine is built anew, so that it meets whatever a test has broken."""
    return cs.cross_check(cs.BayesFusion()._adopt(fusion.model_, fusion.training_), X, **options)["max_error"].item()


def break_(monkeypatch, owner, name, spoil):
    monkeypatch.setattr(compiling, "WORTH_COMPILING", np.inf)
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: spoil(sound, *arguments))


@pytest.mark.parametrize(
    "options", [{}, {"nu": {"speed": 0.1, "camera": 0}}, {"nu": {"vote": 3}, "normalise": "all"}, {"nu": 1e-4}]
)
def test_a_sound_fusion_passes(fusion, options, both_paths):
    assert error(fusion, **options) < 1e-10


BREAKS = {
    "levels": (cs.Measurement, "report_array", lambda sound, *given: sound(*given) // 2),
    "votes": (cs.Category, "report", lambda sound, *given: sound(*given).clip(max=0)),
    "scores": (cs.Scores, "report_array", lambda sound, *given: sound(*given) * [1, 2]),
    "classes reversed": (compiled, "evidence", lambda sound, *given: sound(*given)[..., ::-1]),
    "calibration": (
        compiled,
        "evidence",
        lambda sound, t, *given: sound(replace(t, bias=t.bias + np.array([0, 0.1])), *given),
    ),
    "allowance of a classifier": (messages, "allowed", lambda sound, values, _, shares: sound(values, 0.5, shares)),
    "allowance of a table": (compiled, "allowed", lambda sound, values, _, shares: values),
    "exponents": (messages, "overlap_present", lambda sound, *given: sound(*given) / 2),
    "term's message": (InteractionTerm, "message", lambda sound, *given: (-sound(*given)[0], sound(*given)[1])),
    "term's exponent": (InteractionTerm, "message", lambda sound, *given: (sound(*given)[0], sound(*given)[1] / 2)),
    "fault": (explanation, "_conflict_and_fault", lambda sound, *given: (sound(*given)[0], sound(*given)[1] / 2)),
}


@pytest.mark.parametrize("part", BREAKS)
def test_a_broken_part_is_seen(fusion, part, monkeypatch):
    break_(monkeypatch, *BREAKS[part])
    assert error(fusion) > 1e-4


def test_a_term_that_ignores_the_given_exponents_is_seen(fusion, monkeypatch):
    def unheeding(sound, term, inputs):
        return sound(term, inputs._replace(presence=np.ceil(inputs.presence)))

    break_(monkeypatch, InteractionTerm, "message", unheeding)
    assert error(fusion) < 1e-10 < 1e-4 < error(fusion, nu={"speed": 0.05})


def test_a_broken_table_of_a_dependent_source_is_seen():
    fusion, X = cs.BayesFusion(structure=[("ranger", "height")]).fit(*forest()), forest(4, seed=1)[0]
    assert cs.cross_check(fusion, X)["max_error"] < 1e-10
    table = fusion.model_.network.tables[fusion.model_.leaves[1]]
    table[:] = table[::-1].copy()
    assert cs.cross_check(fusion, X)["max_error"] > 1e-4


@pytest.mark.filterwarnings("ignore:.*is unlike every training picture")
def test_the_chance_of_an_unknown_class_is_checked(monkeypatch):
    rng, y = np.random.default_rng(0), np.arange(200) % 4
    vectors = rng.normal(size=(4, 16))[y] + rng.normal(size=(200, 16))
    fusion, new = cs.BayesFusion({"e": cs.Embedding()}).fit({"e": vectors}, y), {"e": vectors[:4] + 0.5}
    assert error(fusion, new) < 1e-10
    assert error(fusion, new, nu=0.3) < 1e-10
    monkeypatch.setattr(embedding, "_KNOWN_ODDS", 1.0)
    assert error(fusion, new) > 1e-4


def test_a_broken_row_is_seen_over_time(monkeypatch):
    X, y = rows(400, 0)
    fusion = cs.BayesFusion().fit(X, y, sequences=np.arange(400) // 40)
    assert error(fusion, sequences=0) < 1e-10
    break_(monkeypatch, *BREAKS["classes reversed"])
    assert error(fusion, sequences=0) > 1e-4


@dataclass(frozen=True)
class Leaning:
    """A term that favours the first class by as much as the first source is present."""

    name = "leaning"
    width = 2
    logits: np.ndarray

    @classmethod
    def fit(cls, held_out):
        return cls(np.eye(len(held_out.classes))[0])

    def message(self, inputs):
        return self.logits + 0 * inputs.tempered[0, ...], inputs.presence[0, :]

    def suits(self, sizes):
        return True


def test_a_further_term_needs_only_its_class_its_entry_and_its_plain_form(fusion, monkeypatch, tmp_path):
    for module in (bayes, schema):
        monkeypatch.setattr(module, "LAST_TERMS", (*module.LAST_TERMS, Leaning))
    monkeypatch.setitem(PLAIN_TERMS, "leaning", lambda term, sources, *_: (term.logits, sources[0].presence))
    monkeypatch.setitem(RECORDS, "Leaning", None)
    stored(logits="classes")(Leaning)
    leaning = cs.BayesFusion().fit(*rows(1500, 0))
    probability = leaning.predict_proba(NEW)
    moved = np.log(probability / fusion.predict_proba(NEW)) @ [1, -1]
    assert_allclose(moved, pd.notna(NEW["speed"]), atol=1e-9)
    assert error(leaning) < 1e-10
    cs.save(leaning, tmp_path / "model.nc")
    assert_allclose(cs.load(tmp_path / "model.nc").predict_proba(NEW), probability)
    assert_allclose(leaning.to_torch()(leaning.to_torch().inputs(NEW)).exp(), probability)
    cs.export(leaning, tmp_path / "model.onnx")
    session, about = opened(tmp_path / "model.onnx")
    assert_allclose(session.run(["probability"], inputs_of(about, NEW))[0], probability, atol=1e-3)
