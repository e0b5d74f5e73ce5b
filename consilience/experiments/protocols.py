"""The evaluation protocols of Buonanno et al. (2021) and Coquin et al. (2020), for any data set."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.ensemble import RandomForestClassifier

from consilience.core.aliases import SourceData, Targets
from consilience.core.numerics import Booleans, Floats, Integers
from consilience.core.wording import require_choice, require_known
from consilience.evidence.chains import Approximation
from consilience.evidence.options import RULES
from consilience.evidence.pipeline import OverBudgetError
from consilience.experiments.baselines import alone
from consilience.experiments.folds import Fold, Study
from consilience.experiments.metrics import METRICS, by_class, confusion, measure, spread
from consilience.experiments.validation import MOST_RANKS, cross_validate, top_n
from consilience.models.bayes import BayesFusion
from consilience.models.belief import BeliefFusion
from consilience.models.data.inputs import all_readings, read_sources
from consilience.models.sources.base import Source
from consilience.models.sources.features import Features
from consilience.models.sources.measurement import Measurement

_CORRECTIONS = {"none": None, "global": "confusion", "contextual": "contextual_confusion"}


def buonanno(
    X: SourceData,
    y: Targets,
    *,
    sources: Mapping[str, Source] | None = None,
    caps: Mapping[str, float] | None = None,
    test_on: Literal["all", "complete", "incomplete"] = "all",
    folds: int = 5,
    unseen_only: bool = True,
    seed: int = 0,
) -> xr.Dataset:
    """Cross-validate naive Bayes with a uniform prior, as in Buonanno et al. (2021).

    Parameters
    ----------
    X : SourceData
        The sources' readings.
    y : array, shape (rows,)
        The true classes.
    sources : mapping from str to Source, optional
        The kind of each source. By default each measurement is `Measurement.published()`: smoothed evidence, no
        pseudo-count, and ten bins of equal width up to its 95th percentile.
    caps : mapping from str to float, optional
        Other percentiles, by source. The paper uses 75 for the barcode on the back.
    test_on : {"all", "complete", "incomplete"}, default "all"
        The records to test. Training on the complete records and testing on the incomplete ones needs no folds, so that
        model is trained once.
    folds : int, default 5
        The number of folds.
    unseen_only : bool, default True
        Drop each test record whose bins, missing values and label repeat a training record or an earlier test record.
        This makes the test harder and depends on the binning, so turn it off to compare methods.
    seed : int, default 0
        The seed of the splits.

    Returns
    -------
    xarray.Dataset
        `score` over `metric`, `confusion` over (truth, decision), the number of `tested` records, and `precision`,
        `recall` and `f1` over `label`. All are pooled over the folds, and have the further dimension `training`: on
        "all" records, or on the "complete" ones only.
    """
    require_choice(test_on, ("all", "complete", "incomplete"), "test_on")
    study = with_published_bins(Study.of(X, y, None, sources), sources, caps)
    if unseen_only and any(source.needs_labels for source in study.sources.values()):
        raise ValueError("unseen_only compares binned readings, and a Features source has no bins. Set it to False.")
    readings = all_readings(read_sources(study.X), list(study.sources))
    complete = np.all([own.present() for own in readings.values()], axis=0)
    tested = {"all": np.ones_like(complete), "complete": complete, "incomplete": ~complete}[test_on]
    if not tested.any():
        raise ValueError(f"No record is {test_on}, so there is nothing to test. Use test_on='all'.")
    splits = {"all": [(fold.train, fold.test[tested[fold.test]]) for fold in study.folds(folds, seed)]}
    if test_on == "incomplete":
        splits["complete"] = [(np.flatnonzero(complete), np.flatnonzero(tested))]
    else:
        splits["complete"] = [(train[complete[train]], test) for train, test in splits["all"]]
    scores, confusions = zip(*(_pooled(study, pairs, unseen_only, seed) for pairs in splits.values()), strict=True)
    coordinates = {"training": list(splits), "metric": METRICS, "truth": study.classes, "decision": study.classes}
    variables = {
        "score": (("training", "metric"), list(scores)),
        "confusion": (("training", "truth", "decision"), list(confusions)),
        "tested": ("training", np.sum(confusions, axis=(1, 2))),
    }
    result = xr.Dataset(variables, coordinates, study.notes(folds, seed, unseen_only=unseen_only, test_on=test_on))
    return result.assign(by_class(result["confusion"]))


def with_published_bins(study: Study, declared: Mapping[str, Source] | None, caps: Mapping[str, float] | None) -> Study:
    """Give each measurement the published binning, unless the user has `declared` the sources."""
    if declared is not None:
        if caps:
            raise ValueError("Both sources and caps are given. Put each cap in its source: Measurement.published(cap).")
        return study
    caps, measured = caps or {}, [name for name, source in study.sources.items() if source.ordered]
    require_known(caps, measured, noun="measurement", where="caps")
    published = {
        name: Measurement.published(caps[name]) if name in caps else Measurement.published() for name in measured
    }
    return replace(study, sources={**study.sources, **published})


def _pooled(
    study: Study, splits: list[tuple[Integers, Integers]], unseen_only: bool, seed: int
) -> tuple[Floats, Integers]:
    """Return the scores and the confusion matrix of the test rows of all (training, test) splits together."""
    truths, answers, classes = [], [], len(study.classes)
    for train, test in splits:
        if len(train) and len(test):
            fusion, inputs = Fold(study, train, test, seed).fit(BayesFusion.naive(prior="uniform"))
            kept = _is_new(fusion, study, train, test) if unseen_only else slice(None)
            truths.append(study.truth[test][kept])
            answers.append(fusion.infer(inputs).isel(sample=kept))
    if not sum(map(len, truths)):
        return np.full(len(METRICS), np.nan), np.zeros((classes, classes), dtype=int)
    truth, result = np.concatenate(truths), xr.concat(answers, "sample")
    probability = result["probability"].to_numpy()
    scores = measure(truth, probability, None, result["log_likelihood"].to_numpy()).to_numpy()
    return scores, confusion(truth, probability.argmax(axis=1), classes)


def _is_new(fusion: BayesFusion, study: Study, train: Integers, test: Integers) -> Booleans:
    """Mark the test rows whose bins and label repeat neither a training row nor an earlier test row."""
    rows = np.append(train, test)
    batch = read_sources(study.rows(rows))
    bins = [source.report(batch.readings(name)) for name, source in fusion.sources_.items()]
    return ~pd.DataFrame(np.column_stack([*bins, study.truth[rows]])).duplicated().to_numpy()[len(train) :]


def coquin(
    X: SourceData,
    y: Targets,
    *,
    sources: Mapping[str, Source] | None = None,
    published: bool = False,
    folds: int = 10,
    seed: int = 0,
) -> xr.Dataset:
    """Measure the top-N accuracy of each source and of their belief fusion, as in Coquin et al. (2020).

    Each confusion matrix is estimated on the other folds, so no row is scored by a correction that has seen it.

    Parameters
    ----------
    X : SourceData
        The sources' readings.
    y : array, shape (rows,)
        The true classes.
    sources : mapping from str to Source, optional
        The kind of each source. By default it is inferred.
    published : bool, default False
        If False, the classifiers of `Features` sources are trained within each fold. If True, they are trained once on
        half of the rows, and only the other half is cross-validated. Without `sources` they are then random forests.
    folds : int, default 10
        The number of folds.
    seed : int, default 0
        The seed of the splits and the forests.

    Returns
    -------
    xarray.Dataset
        `top_n` over (correction, model, fold, n), and its `mean` and `std` over the folds. The corrections are "none",
        "global" and "contextual".
    """
    study = Study.of(X, y, None, sources)
    if published:
        study = _scored_half(study, seed, forests=sources is None)
    curves = []
    for fold in study.folds(folds, seed):
        for correction in _CORRECTIONS.values():
            fusion, test = fold.fit(BeliefFusion.published(correction=correction))
            # With one source and no approximation, the pignistic probabilities are the corrected ones.
            single, _ = fold.fit(BeliefFusion.published(correction=correction, rule="average", approximation=None))
            answers = [fold.answer(fusion, test), *(fold.answer(single, {name: test[name]}) for name in test)]
            curves.append([top_n(fold.truth, answer) for answer in answers])
    coordinates: dict[str, Any] = {
        "correction": list(_CORRECTIONS),
        "model": ["fusion", *map(alone, study.sources)],
        "n": 1 + np.arange(min(MOST_RANKS, len(study.classes))),
    }
    values = np.array(curves).reshape(folds, *map(len, coordinates.values()))
    accuracy = xr.DataArray(values, coordinates, ("fold", *coordinates)).transpose("correction", "model", ...)
    return spread(accuracy).assign(top_n=accuracy).assign_attrs(study.notes(folds, seed, published=published))


def _scored_half(study: Study, seed: int, *, forests: bool) -> Study:
    """Train the classifiers on half of the rows, and return the other half with scores in place of features."""
    trained = [name for name, source in study.sources.items() if source.needs_labels]
    if not trained:
        return study
    if forests:
        forest = Features(RandomForestClassifier(random_state=seed))
        study = replace(study, sources={**study.sources, **dict.fromkeys(trained, forest)})
    half = next(study.folds(2, seed))
    fusion, scores = half.fit(BayesFusion.naive())
    return replace(study, X=scores, truth=half.truth, sources=fusion.sources)


def compare_rules(X: SourceData, y: Targets, **options: Any) -> xr.Dataset:
    """Cross-validate every combination rule, on uncalibrated sources that are discounted by their accuracy.

    Parameters
    ----------
    X : SourceData
        The sources' readings.
    y : array, shape (rows,)
        The true classes.
    **options
        The keyword arguments of `cross_validate`.

    Returns
    -------
    xarray.Dataset
        As from `cross_validate`, with a model for each rule. The attribute `skipped` lists the rules that exceed the
        budget of `BeliefFusion`.
    """
    return _compare({rule: {"rule": rule} for rule in RULES}, X, y, options)


def compare_approximations(
    X: SourceData, y: Targets, sizes: tuple[int, ...] = (2, 5, 10), **options: Any
) -> xr.Dataset:
    """Cross-validate the DPCR rule after each approximation of the masses.

    Parameters
    ----------
    X : SourceData
        The sources' readings.
    y : array, shape (rows,)
        The true classes.
    sizes : tuple of int, default (2, 5, 10)
        The numbers `k` of focal sets to keep.
    **options
        The keyword arguments of `cross_validate`.

    Returns
    -------
    xarray.Dataset
        As from `compare_rules`, with a model for each approximation and size.
    """
    names = get_args(Approximation)
    return _compare(
        {f"{a}, k={k}": {"rule": "dpcr", "approximation": a, "k": k} for a in names for k in sizes}, X, y, options
    )


def _compare(settings: Mapping[str, dict[str, Any]], X: Any, y: Any, options: dict[str, Any]) -> xr.Dataset:
    study, models = Study.of(X, y, None, options.get("sources")), {}
    for name, own in settings.items():
        model = BeliefFusion(calibrate=False, correction="accuracy", **own)
        with suppress(OverBudgetError):
            model._require_feasible(len(study.sources), study.classes)
            models[name] = model
    return cross_validate(X, y, models, **options).assign_attrs(
        skipped=[name for name in settings if name not in models]
    )
