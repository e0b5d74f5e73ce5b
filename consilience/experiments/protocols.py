"""The evaluations of the two publications, for any data."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.metrics import confusion_matrix

from consilience.core.numerics import Booleans, Integers
from consilience.evidence.chains import Approximation
from consilience.evidence.options import RULES
from consilience.evidence.pipeline import OverBudgetError
from consilience.experiments.baselines import alone
from consilience.experiments.folds import Fold, Study
from consilience.experiments.metrics import METRICS, measure, spread
from consilience.experiments.validation import MOST_RANKS, cross_validate, top_n
from consilience.models.bayes import BayesFusion
from consilience.models.belief import BeliefFusion
from consilience.models.inputs import all_readings, read_sources
from consilience.models.sources.base import Source
from consilience.models.sources.measurement import Measurement

_CORRECTIONS = {"none": None, "global": "confusion", "contextual": "contextual_confusion"}


def buonanno(
    X: Any,
    y: Any,
    *,
    sources: Mapping[str, Source] | None = None,
    folds: int = 5,
    unseen_only: bool = True,
    seed: int = 0,
) -> xr.Dataset:
    """Cross-validate naive Bayes with a uniform prior, as in Buonanno et al. (2021).

    By default each measurement gets the published quantiser, smooth evidence and no pseudo-count. If `unseen_only`, a
    test record is dropped when its levels, gaps and label repeat those of a training record or an earlier test record.
    That makes the test harder and depends on the quantiser, so turn it off to compare methods.

    Returns
    -------
    Dataset
        `score`, `confusion` and the number of `tested` records, pooled over the folds, for `training` on "all" records
        or on the "complete" ones only.
    """
    study = Study.of(X, y, None, sources)
    if sources is None:
        published = Measurement.published()
        study = replace(
            study, sources={n: published if isinstance(s, Measurement) else s for n, s in study.sources.items()}
        )
    if unseen_only and any(source.needs_labels for source in study.sources.values()):
        raise ValueError("The filter compares levels, which a Features source has none of. Set unseen_only=False.")
    readings = all_readings(read_sources(study.X), list(study.sources))
    complete = np.all([own.present() for own in readings.values()], axis=0)
    truths: dict[str, list[Any]] = {"all": [], "complete": []}
    answers: dict[str, list[Any]] = {"all": [], "complete": []}
    for whole in study.folds(folds, seed):
        for training, rows in {"all": whole.train, "complete": whole.train[complete[whole.train]]}.items():
            if len(rows):
                fold = Fold(study, rows, whole.test, seed)
                fusion, test = fold.fit(BayesFusion.naive(prior="uniform"))
                kept = _is_new(fusion, study, rows, whole.test) if unseen_only else slice(None)
                truths[training].append(fold.truth[kept])
                answers[training].append(fusion.infer(test).isel(sample=kept))
    scores, confusions, classes = [], [], np.arange(len(study.classes))
    for training, parts in truths.items():
        if not sum(map(len, parts)):
            scores.append(np.full(len(METRICS), np.nan))
            confusions.append(np.zeros((len(classes), len(classes)), dtype=int))
            continue
        truth, result = np.concatenate(parts), xr.concat(answers[training], "sample")
        probability = result["probability"].to_numpy()
        scores.append(measure(truth, probability, None, result["log_likelihood"].to_numpy()).to_numpy())
        confusions.append(confusion_matrix(truth, probability.argmax(axis=1), labels=classes))
    variables = {
        "score": (("training", "metric"), scores),
        "confusion": (("training", "truth", "decision"), confusions),
        "tested": ("training", np.sum(confusions, axis=(1, 2))),
    }
    coordinates = {"training": list(truths), "metric": METRICS, "truth": study.classes, "decision": study.classes}
    return xr.Dataset(variables, coordinates, study.notes(folds, seed, unseen_only=unseen_only))


def _is_new(fusion: BayesFusion, study: Study, train: Integers, test: Integers) -> Booleans:
    rows = np.append(train, test)
    batch = read_sources(study.rows(rows))
    levels = [source.report(batch.readings(name)) for name, source in fusion.sources_.items()]
    return ~pd.DataFrame(np.column_stack([*levels, study.truth[rows]])).duplicated().to_numpy()[len(train) :]


def coquin(
    X: Any, y: Any, *, sources: Mapping[str, Source] | None = None, folds: int = 10, seed: int = 0
) -> xr.Dataset:
    """Measure the top-N accuracy of each source and of their fusion, as in Coquin et al. (2020).

    Each confusion matrix comes from the other folds, so no row is scored by a correction that has seen it.

    Returns
    -------
    Dataset
        `top_n` over `correction` ("none", "global" or "contextual"), `model`, `fold` and `n`, with `mean` and `std`.
    """
    study = Study.of(X, y, None, sources)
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
    return spread(accuracy).assign(top_n=accuracy).assign_attrs(study.notes(folds, seed))


def compare_rules(X: Any, y: Any, **options: Any) -> xr.Dataset:
    """Cross-validate every combination rule on uncalibrated sources, discounted by their accuracy.

    The result is that of `cross_validate`, whose `options` these are. A rule beyond the budget is listed in the
    attribute `skipped`.
    """
    return _compare({rule: {"rule": rule} for rule in RULES}, X, y, options)


def compare_approximations(X: Any, y: Any, sizes: tuple[int, ...] = (2, 5, 10), **options: Any) -> xr.Dataset:
    """Like `compare_rules`, for DPCR after each approximation to each of the `sizes`."""
    names = get_args(Approximation)
    return _compare(
        {f"{a}, k={k}": {"rule": "dpcr", "approximation": a, "k": k} for a in names for k in sizes}, X, y, options
    )


def _compare(settings: Mapping[str, dict[str, Any]], X: Any, y: Any, options: dict[str, Any]) -> xr.Dataset:
    study, models = Study.of(X, y, None, options.get("sources")), {}
    for name, own in settings.items():
        model = BeliefFusion(calibrate=False, correction="accuracy", **own)
        with suppress(OverBudgetError):
            model.require_feasible(len(study.sources), study.classes)
            models[name] = model
    return cross_validate(X, y, models, **options).assign_attrs(
        skipped=[name for name in settings if name not in models]
    )
