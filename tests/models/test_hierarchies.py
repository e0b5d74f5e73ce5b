"""Classes in a hierarchy, whose sources and labels name any level."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import refusal, said
from exported import inputs_of, opened
from numpy.testing import assert_allclose
from samples import calibrated_scores, votes

import consilience as cs

TREE = {"broadleaf": {"beeches": ["oak", "beech"], "elms": ["elm"]}, "conifer": ["pine", "fir"]}
SPECIES = np.array(["oak", "beech", "elm", "pine", "fir"])
GROUPS, GROUP_OF = np.array(["broadleaf", "conifer"]), np.array([0, 0, 0, 1, 1])
ENGINES = [cs.BayesFusion, cs.BeliefFusion]


def trees(rows, seed):
    """A camera names species, a satellite groups, and a ranger whichever she is sure of."""
    rng = np.random.default_rng(seed)
    y = rng.integers(5, size=rows)
    guess = votes(rng, y, 5, 0.8)
    X = {
        "camera": pd.DataFrame(calibrated_scores(rng, y, 5, 1.0), columns=SPECIES),
        "satellite": pd.DataFrame(calibrated_scores(rng, GROUP_OF[y], 2, 2.5, [0.6, 0.4]), columns=GROUPS),
        "ranger": pd.Series(np.where(rng.random(rows) < 0.5, SPECIES[guess], GROUPS[GROUP_OF[guess]])),
    }
    return cs.table(X), SPECIES[y], GROUPS[GROUP_OF[y]]


(X, y, groups), (NEW, TRUTH, TRUE_GROUPS) = trees(600, 0), trees(2000, 1)


@pytest.mark.parametrize("engine", ENGINES)
def test_each_level_is_answered_and_stored(engine, tmp_path):
    fusion = engine().fit(X, y, classes=TREE)
    assert fusion.classes_.tolist() == SPECIES.tolist()
    assert (
        fusion.score(NEW, TRUTH)
        > engine().fit(X.filter(like="camera"), y).score(NEW.filter(like="camera"), TRUTH) + 0.2
    )
    cs.save(fusion, tmp_path / "model.nc")
    loaded = cs.load(tmp_path / "model.nc")
    levels, probability = loaded.marginals(NEW), fusion.predict_proba(NEW)
    assert_allclose(levels["level_1"].sel(level_1_state="conifer"), probability[:, 3:].sum(axis=1))
    assert_allclose(levels["level_2"].sel(level_2_state="beeches"), probability[:, :2].sum(axis=1))
    assert loaded.partial_fit(NEW[:200], TRUE_GROUPS[:200]).score(NEW, TRUE_GROUPS) > 0.95


def test_it_is_a_network_that_is_checked_and_exported(tmp_path):
    fusion = cs.BayesFusion().fit(X, y, classes=TREE)
    evidence, nu = fusion.evidence(NEW[:9])
    assert_allclose(
        cs.compile(fusion.to_pgmpy()).infer(evidence, nu=nu)["level_1"], fusion.marginals(NEW[:9])["level_1"]
    )
    assert cs.cross_check(fusion, NEW[:3])["max_error"] < 1e-10
    cs.export(fusion, tmp_path / "model.onnx")
    session, about = opened(tmp_path / "model.onnx")
    assert_allclose(session.run(["probability"], inputs_of(about, NEW))[0], fusion.predict_proba(NEW), atol=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("fine_rows", [300, 20, 0])
def test_a_coarse_label_teaches_what_it_can(engine, fine_rows):
    """The satellite's columns are swapped, which coarse labels show as well as fine ones do."""
    swapped = {"satellite.broadleaf": "satellite.conifer", "satellite.conifer": "satellite.broadleaf"}
    fusion = engine().fit(X.rename(columns=swapped), np.where(X.index < fine_rows, y, groups), classes=TREE)
    assert fusion.score(NEW.rename(columns=swapped), TRUE_GROUPS) > 0.93
    assert fusion.score(NEW.rename(columns=swapped), TRUTH) > 0.65


def test_without_labels_coarse_votes_keep_their_meaning():
    fusion = cs.BayesFusion().fit(X, classes=TREE)
    assert fusion.score(NEW, TRUTH) > 0.7
    assert fusion.predict_proba({"ranger": ["conifer"]})[0, 3:].sum() > 0.6


def test_a_coarse_report_is_mass_on_the_set_of_its_classes():
    result = cs.BeliefFusion().fit(X, y, classes=TREE).infer({"satellite": pd.DataFrame([[0.0, 1.0]], columns=GROUPS)})
    assert_allclose(result["belief"], 0, atol=1e-9)
    assert_allclose(result["plausibility"].sel(label=["pine", "fir"]), 1)
    assert (result["plausibility"].sel(label=["oak", "beech", "elm"]) < 0.3).all()


def test_fuse_spreads_a_coarse_source_over_its_classes():
    camera = pd.DataFrame([[0.3, 0.1, 0.1, 0.3, 0.2]], columns=SPECIES)
    satellite = pd.DataFrame([[0.6, 0.4]], columns=GROUPS)
    assert_allclose(
        cs.fuse({"a": camera, "b": satellite}, classes=TREE)["probability"],
        cs.fuse({"a": camera}, classes=SPECIES)["probability"].sel(label=SPECIES),
    )
    result = cs.fuse({"a": camera, "ranger": ["conifer"]}, classes=TREE, reliability=1)
    assert_allclose(result["probability"], [[0, 0, 0, 0.6, 0.4]])
    for rows in ({"a": camera, "b": satellite}, {"a": y, "b": groups}):
        with pytest.raises(ValueError, match=r"'b' names 'broadleaf', 'conifer', and shares no class.*hierarchy"):
            cs.fuse(rows)


def test_a_column_may_stand_for_the_rest_of_a_coarse_class_and_a_detector_for_all_of_it():
    mixed = pd.DataFrame([[0.2, 0.4, 0.4]] * 5, columns=["oak", "broadleaf", "conifer"])
    fusion = cs.BayesFusion.naive({"mixed": cs.Scores(), "needles": cs.Scores(positive="conifer")})
    fusion.fit({"mixed": mixed, "needles": [0.5] * 5}, SPECIES, classes=TREE)
    assert_allclose(fusion.predict_proba({"mixed": mixed[:1]}), 0.2)
    assert_allclose(fusion.predict_proba({"needles": [0.7]}), [[0.1, 0.1, 0.1, 0.35, 0.35]])


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        ({"a": ["oak", "elm"], "b": ["oak"]}, "has 'oak' under 'a', 'b'"),
        ({"oak": ["oak", "elm"], "b": ["fir"]}, "uses 'oak' for two different sets"),
        ({"a": ["oak"]}, "needs two levels and two classes"),
        ({"broadleaf": ["oak", "elm"], "conifer": ["pine", "fir"]}, "'beech'"),
    ],
)
def test_a_bad_hierarchy_is_named(classes, message):
    with pytest.raises(ValueError, match=message):
        cs.BayesFusion().fit(X, y, classes=classes)


FILES = [
    "group,species\nbroadleaf,oak\nbroadleaf,beech\nbroadleaf,elm\nconifer,pine\nconifer,fir\n",
    "species;group\r\noak;broadleaf\r\nbeech;Broadleaf\r\nelm;broadleaf\r\n\r\npine;conifer\r\nfir;conifer\r\n",
    "group,species,\nbroadleaf,oak,\n,beech,\n,elm,\nconifer,pine,\n,fir,\n",
]


@pytest.mark.parametrize("engine", ["bayes", "belief"])
def test_the_commands_give_each_level(engine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X.assign(species=np.where(X.index % 2, y, ""), group=groups).to_csv("trees.csv", index=False)
    NEW.assign(group=TRUE_GROUPS)[:200].to_csv("new.csv", index=False)
    found = []
    for text in FILES:
        Path("tree.csv").write_text(text)
        output = said(f"fit trees.csv --target species --hierarchy tree.csv --engine {engine} -o model.nc")
        assert "600 with a label" in output
        said("predict model.nc new.csv -o answers.csv")
        found.append(pd.read_csv("answers.csv"))
        pd.testing.assert_frame_equal(found[0], found[-1])
    assert (found[0]["group"] == TRUE_GROUPS[:200]).mean() > 0.93
    assert (found[0]["group_probability"] >= found[0]["probability"]).all()
    said("fuse trees.csv --target species --hierarchy tree.csv -o answers.nc")
    assert cs.load("answers.nc")["level_decision"].shape == (600, 1)
    assert "give --target" in refusal("evaluate trees.csv --hierarchy tree.csv -o report")


def test_frog_calls(shared_data):
    table = pd.read_csv(shared_data("frogs") / "scores.csv.gz")
    fit, test = (table[table["part"] == part] for part in ("fit", "test"))
    families = table[["family", "label"]]
    for engine, labels, least in [
        (cs.BayesFusion, fit["label"], 0.953),
        (cs.BayesFusion, fit["label"].where(np.arange(len(fit)) % 2 == 0, fit["family"]), 0.938),
        (cs.BeliefFusion, fit["label"], 0.938),
    ]:
        assert engine().fit(fit.iloc[:, 3:], labels, classes=families).score(test.iloc[:, 3:], test["label"]) >= least


@pytest.mark.parametrize("form", ["votes", "scores"])
def test_a_node_of_a_declared_network_may_be_a_level_of_the_hierarchy(form, tmp_path):
    rng = np.random.default_rng(0)
    taxonomy = pd.DataFrame({"family": ["broadleaf"] * 2 + ["conifer"] * 2, "species": ["oak", "elm", "pine", "fir"]})
    family, species = taxonomy.to_numpy()[rng.integers(4, size=400)].T
    seen = np.where(rng.random(400) < 0.9, family, rng.permutation(family))
    rows = pd.DataFrame({"ranger": np.where(rng.random(400) < 0.6, species, rng.permutation(species))})
    if form == "votes":
        rows["satellite"] = seen
    else:
        rows[["satellite.conifer", "satellite.broadleaf"]] = np.where(
            seen[:, None] == "conifer", [0.9, 0.1], [0.1, 0.9]
        )
    edges = [("label", "ranger"), ("label", "family"), ("family", "satellite")]
    fusion = cs.BayesFusion(structure=edges).fit(rows, np.where(np.arange(400) < 80, family, species), classes=taxonomy)
    cs.save(fusion, tmp_path / "model.nc")
    for model in (fusion, cs.load(tmp_path / "model.nc").partial_fit(rows[:50], species[:50])):
        assert np.mean(model.marginals(rows)["family"].idxmax("family_state") == family) > 0.92
        assert model.to_pgmpy().get_parents("satellite") == ["family"]
        assert cs.cross_check(model, rows[:3])["max_error"] < 1e-10
    with pytest.raises(ValueError, match="'family' is a level of the hierarchy"):
        cs.BayesFusion(structure=[*edges, ("ranger", "family")]).fit(rows, species, classes=taxonomy)
