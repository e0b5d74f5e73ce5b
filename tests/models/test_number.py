from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.utils.estimator_checks import parametrize_with_checks

import consilience as cs
from consilience.inference import student

OFFSETS, GAINS, NOISE = np.array([0, 2, -1, 40]), np.array([1, 1, 0.9, -3]), np.array([0.3, 0.5, 0.4, 1.5])
RATINGS = pd.DataFrame({"item": [0, 0, 1, 1], "rater": ["ann", "bo"] * 2, "answer": [3.5, 4.0, 7.0, 6.5]})


def thermometers(rows, seed=0, mean=20):
    rng = np.random.default_rng(seed)
    truth = rng.normal(mean, 5, rows)
    readings = OFFSETS + GAINS * truth[:, None] + NOISE * rng.normal(size=(rows, 4))
    return pd.DataFrame(readings, columns=list("abcd")), truth


def with_gaps(X, share=0.25):
    return X.mask(np.random.default_rng(5).random(X.shape) < share)


def error(fusion, X, truth):
    return np.sqrt(np.mean((fusion.predict(X) - truth) ** 2))


@pytest.fixture(scope="module")
def fusion():
    return cs.NumberFusion().fit(*thermometers(1000))


def exemptions(_):
    return {"check_sample_weight_equivalence_on_dense_data": "a row of weight 2 is held out whole, unlike two copies"}


@pytest.mark.filterwarnings("ignore:Nothing can be learned")
@parametrize_with_checks([cs.NumberFusion()], expected_failed_checks=exemptions)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("widths", [(1, 1, 1, 1, 1, 1), (3, 1, 2)])
def test_steps_of_rank_one_give_the_forms_of_the_columns_that_remain(widths):
    rng = np.random.default_rng(0)
    scatter = np.cov(rng.normal(size=(6, 9)))
    readings, present, directions = rng.normal(size=(30, 6)), rng.random((30, 6)) < 0.7, rng.normal(size=(6, 2))
    found = student.forms(np.linalg.inv(scatter), readings, present, directions, widths)
    densities = student.log_density(found.distance, found.log_determinant, found.columns, 5.0, 6)
    owners = np.repeat(np.arange(len(widths)), widths)
    for row, hypothesis in product(range(30), range(1 + len(widths))):
        kept = present[row] & (owners != hypothesis - 1)
        part = scatter[np.ix_(kept, kept)]
        pulled = np.linalg.solve(part, directions[kept])
        assert found.cross[row, hypothesis] == pytest.approx(readings[row, kept] @ pulled)
        assert found.norm[row, hypothesis] == pytest.approx((directions[kept] * pulled).sum(axis=0))
        expected = stats.multivariate_t(shape=part, df=5).logpdf(readings[row, kept]) if kept.any() else 0
        assert densities[row, hypothesis] - np.linalg.slogdet(scatter)[1] / 2 == pytest.approx(expected)


@pytest.mark.parametrize("dof", [2, 4, 10])
def test_the_quantiles_of_a_mixture_invert_its_distribution(dof):
    rng = np.random.default_rng(dof)
    weights, means = rng.dirichlet([0.3] * 4, 300), 10 * rng.standard_cauchy((300, 4))
    scales, levels = np.exp(rng.normal(0, 2, (300, 4))), np.array([0.001, 0.05, 0.5, 0.9])
    found = student.mixture_quantiles(weights, means, scales, dof, levels)
    below = (weights[:, None] * stats.t.cdf(found[..., None], dof, means[:, None], scales[:, None])).sum(axis=2)
    assert np.abs(below - levels).max() < 1e-6


def test_it_recovers_each_sources_offset_gain_and_noise(fusion):
    summary = fusion.summary()
    assert summary["gain"].values == pytest.approx(GAINS, rel=0.02)
    assert summary["offset"].values == pytest.approx(OFFSETS, abs=0.5)
    assert summary["noise"].values == pytest.approx(NOISE, rel=0.25)
    assert summary["weight"].sum() == pytest.approx(1)
    assert summary["worth"].idxmax() == "a"


def test_the_summary_of_two_sources_and_few_rows_recovers_their_gain_and_noise():
    X, truth = thermometers(100)
    summary = cs.NumberFusion().fit(X[["a", "b"]], truth).summary()
    assert summary["gain"].values == pytest.approx(GAINS[:2], rel=0.03)
    assert summary["noise"].values == pytest.approx(NOISE[:2], rel=0.3)


def test_a_copy_overlaps_and_is_worth_nothing():
    X, truth = thermometers(500)
    summary = cs.NumberFusion().fit(X.assign(copy=X["a"]), truth).summary()
    assert summary["overlap"].sel(source="copy") > 0.9 > 0.2 > summary["overlap"].sel(source="b")
    assert summary["worth"].sel(source="copy") < 0.02


@pytest.mark.parametrize("gaps", [0, 0.25, 0.6])
def test_intervals_hold_the_number_as_often_as_they_say(fusion, gaps):
    X, truth = thermometers(2000, seed=1)
    result = fusion.infer(with_gaps(X, gaps))
    assert ((result["lower"] < truth) & (truth < result["upper"])).mean() == pytest.approx(0.9, abs=0.05)


def test_it_is_nearly_as_good_as_the_true_model(fusion):
    assert error(fusion, *thermometers(2000, seed=1)) < 1.06 * np.sum((GAINS / NOISE) ** 2) ** -0.5


@pytest.mark.parametrize("broken", ["a", "d", "ab", "ac", "abd"])
@pytest.mark.parametrize("reading", [-9999, 300, 1e30, np.inf])
def test_readings_far_out_are_not_believed_even_if_they_agree(fusion, broken, reading):
    X, truth = thermometers(50, seed=1)
    X[list(broken)] = reading
    assert error(fusion, X, truth) < 1
    result = fusion.infer(X)
    assert (result["fault"].sel(source=list(broken)) > 0.9).all()
    assert set(fusion.suspect(result).values) <= set(broken)


def test_a_source_that_reads_another_row_is_the_suspect_and_a_sound_one_is_not(fusion):
    X, truth = thermometers(500, seed=1)
    assert pd.notna(fusion.suspect(fusion.infer(X)).values).mean() < 0.02
    X["a"] = X["a"].to_numpy()[::-1]
    assert (fusion.suspect(fusion.infer(X)) == "a").mean() > 0.7
    assert error(fusion, X, truth) < 0.45


def test_the_answer_can_leave_the_training_range(fusion):
    assert error(fusion, *thermometers(100, seed=1, mean=90)) < 0.6


def test_large_values_are_believed_where_training_showed_long_tails():
    rng = np.random.default_rng(0)
    truth = np.exp(rng.normal(0, 1.3, 1500))
    X = truth[:, None] * np.exp(rng.normal(0, [0.1, 0.2, 0.2, 0.4], (1500, 4)))
    large = np.flatnonzero(truth > 15)
    assert cs.NumberFusion().fit(X, truth).predict(X[large]) == pytest.approx(truth[large], rel=0.4)


def test_a_curved_response_is_followed():
    rng = np.random.default_rng(0)
    truth = rng.uniform(1, 4, 800) ** 2
    X = np.sqrt(truth)[:, None] + rng.normal(0, 0.05, (800, 3))
    line = np.polyval(np.polyfit(X.mean(axis=1), truth, 1), X.mean(axis=1))
    assert error(cs.NumberFusion().fit(X, truth), X, truth) < 0.5 * np.std(line - truth)


def test_the_number_may_be_a_small_difference():
    rng = np.random.default_rng(0)
    truth, weather = rng.normal(size=500), rng.normal(0, 30, 500)
    X = np.column_stack([weather + truth, weather, 2 * weather]) + rng.normal(0, 0.1, (500, 3))
    assert error(cs.NumberFusion().fit(X, truth), X, truth) < 0.15


def test_faults_in_training_and_wrong_labels_do_not_spoil_it():
    X, truth = thermometers(1000)
    X.loc[::7, "a"], X.loc[3::50, "b"], truth[5::60] = -999, 0, 999
    fusion = cs.NumberFusion().fit(X, truth)
    assert error(fusion, *thermometers(1000, seed=1)) < 0.23
    assert fusion.summary()["fault_rate"].sel(source="a") == pytest.approx(1 / 7, abs=0.02)


@pytest.mark.parametrize("every", [10, 1000])
def test_rows_in_which_the_logger_wrote_a_code_for_all_sources_teach_nothing(every):
    X, truth = thermometers(300)
    X.iloc[::every] = -999
    fusion = cs.NumberFusion().fit(X, truth)
    assert error(fusion, *thermometers(500, seed=1)) < 0.23
    assert (fusion.infer(X[:1])["fault"] > 0.9).all()


@pytest.mark.parametrize("rounded", [False, True])
def test_labels_from_a_narrow_range_leave_it_unsure_elsewhere(rounded):
    X, truth = thermometers(400)
    labels = np.where(np.abs(truth - 20) < 0.45, truth.round() if rounded else truth, np.nan)
    result = cs.NumberFusion().fit(X, labels).infer(X)
    assert ((result["lower"] < truth) & (truth < result["upper"])).mean() > 0.85


@pytest.mark.parametrize("labels", [0, 1, 3, 5, 30])
def test_few_labels_or_none_beat_the_median(labels):
    rng = np.random.default_rng(labels)
    truth = rng.normal(20, 5, 600)
    X = truth[:, None] + [0.5, 0, -0.5, 0, 1] + [0.3, 0.4, 2, 3, 2] * rng.normal(size=(600, 5))
    fusion = cs.NumberFusion().fit(X, np.where(np.arange(600) < labels, truth, np.nan) if labels else None)
    assert fusion.labelled_ == labels
    assert error(fusion, X, truth) < np.sqrt(np.mean((np.median(X, axis=1) - truth) ** 2))


def test_an_absent_source_is_a_missing_one_and_a_batch_is_its_rows(fusion):
    X = with_gaps(thermometers(12, seed=1)[0]).assign(b=np.nan)
    X.loc[3, "a"] = 80
    whole = fusion.quantiles(X).values
    rows = [fusion.quantiles(row.dropna().to_dict() or {"a": None}).values[0] for _, row in X.iterrows()]
    assert np.array(rows) == pytest.approx(whole)
    assert fusion.quantiles(X[["d", "a", "c"]]).values == pytest.approx(whole)


def test_the_order_and_the_units_of_the_sources_change_nothing(fusion):
    X, truth = thermometers(1000)
    changed = (X * [1e6, 1, 1e-6, 1] + [0, 1e6, 0, 0]).iloc[:, ::-1]
    found = cs.NumberFusion().fit(changed, truth).quantiles(changed).values
    assert found == pytest.approx(fusion.quantiles(X).values, abs=1e-4)


def test_each_column_is_a_source_whatever_the_form_of_the_input(fusion):
    X, truth = thermometers(1000)
    mapping = {"PM2.5": X["a"], "mast": X[["b", "c"]], "d": X["d"]}
    other = cs.NumberFusion().fit(mapping, truth)
    assert other.sources_ == ["PM2.5", "mast.b", "mast.c", "d"]
    assert other.predict(cs.table(mapping)) == pytest.approx(fusion.predict(X))
    assert cs.NumberFusion().fit(cs.table(mapping), truth).predict(mapping) == pytest.approx(fusion.predict(X))


def test_rows_without_weight_teach_nothing(fusion):
    X, truth = thermometers(1000)
    more = pd.concat([X, X + 7], ignore_index=True)
    weighted = cs.NumberFusion().fit(more, np.tile(truth, 2), sample_weight=np.repeat([3, 0], 1000))
    assert weighted.predict(X) == pytest.approx(fusion.predict(X))


def test_a_source_that_never_varied_is_named_and_ignored(fusion):
    X, truth = thermometers(1000)
    with pytest.warns(UserWarning, match="Nothing can be learned of 'stuck', 'dead'"):
        other = cs.NumberFusion().fit(X.assign(stuck=3.0, dead=np.nan), truth)
    assert other.predict(X.assign(stuck=9.0, dead=1.0)) == pytest.approx(fusion.predict(X), abs=0.05)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, X: f.predict(X.assign(a="warm")), "Source 'a' has 'warm' in row 0"),
        (lambda f, X: f.predict(X.rename(columns={"a": "A"})), "Did you mean 'a'"),
        (lambda f, X: f.quantiles(X, [5, 95]), "levels is"),
        (lambda f, X: f.infer(X, level=90), "level is 90"),
        (lambda f, X: cs.NumberFusion().fit(X, ["low"] * len(X)), "'y' has 'low' in row 0"),
        (lambda f, X: cs.NumberFusion().fit(X.assign(day=pd.Timestamp(0))), "'day' holds dates"),
        (lambda f, X: cs.NumberFusion().fit(X, pd.to_timedelta(X["a"], "s")), "'y' holds dates or durations"),
        (lambda f, X: cs.NumberFusion().fit(RATINGS, RATINGS["answer"]), "'crowd' is a table of raters' answers"),
        (lambda f, X: f.predict({"a": RATINGS}), "'a' is a table of raters' answers.*pivot"),
        (lambda f, X: cs.NumberFusion().fit(np.ones((3, 201))), "the limit"),
        (lambda f, X: cs.NumberFusion().fit(X * 0), "No source varies"),
        (lambda f, X: cs.NumberFusion(robustness=1).fit(X), "robustness is 1"),
    ],
)
def test_bad_input_gets_a_message_that_names_the_cause(fusion, call, message):
    with pytest.raises(ValueError, match=message):
        call(fusion, thermometers(5)[0])


def test_a_saved_fusion_gives_the_same_answers(fusion, tmp_path):
    X = with_gaps(thermometers(50, seed=1)[0])
    cs.save(fusion, tmp_path / "model.nc")
    assert cs.load(tmp_path / "model.nc").infer(X).identical(fusion.infer(X))


def test_each_hypothesis_matches_pgmpy(fusion):
    X = with_gaps(thermometers(8, seed=1)[0])
    X.loc[:2, ["a", "c"]] = 90
    assert cs.cross_check(fusion, X)["max_error"] < 1e-9


def test_the_exported_graph_gives_the_same_answers(fusion, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    X = with_gaps(thermometers(100, seed=1)[0]).astype(np.float32)
    X.loc[::3, "a"], X.loc[::5, "c"], X.loc[::7, "d"] = -9999, 31, np.inf
    cs.export(fusion, tmp_path / "model.onnx")
    names = ["estimate", "lower", "upper", "fault"]
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(names, {name: X[[name]].values for name in X})
    expected = fusion.infer(X)
    for name, values in zip(names, found, strict=True):
        assert values == pytest.approx(expected[name].values, abs=1e-4)
