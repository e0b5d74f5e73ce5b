"""Cross-validate models and baselines on clean rows, and with one source missing or wrong."""

import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from consilience.core.aliases import RowValues, SourceData, Targets
from consilience.core.numerics import Floats, Integers
from consilience.core.wording import listing
from consilience.experiments.baselines import Baselines, alone, combined
from consilience.experiments.discriminant import Encoding
from consilience.experiments.failing import CONDITIONS, Failures
from consilience.experiments.folds import Fold, Inputs, Prediction, Study
from consilience.experiments.metrics import METRICS, calibration, confusion, scores_of
from consilience.models.bayes import BayesFusion
from consilience.models.belief import BeliefFusion
from consilience.models.data.inputs import read_sources
from consilience.models.fusion import Fusion
from consilience.models.sources.base import Source

MOST_RANKS = 10


class Trial(NamedTuple):
    """The outcome of one fold.

    `fitted` has each model with its test rows. `answers` has the predictions of the models and the baselines in each
    condition, and `seconds` each model's prediction time.
    """

    fold: Fold
    fitted: dict[str, tuple[Any, Inputs]]
    baselines: Baselines
    failures: Failures
    answers: dict[str, list[Prediction]]
    seconds: list[float]


def default_models() -> dict[str, Fusion]:
    return {"BayesFusion": BayesFusion(), "BeliefFusion": BeliefFusion()}


def cross_validate(
    X: SourceData,
    y: Targets,
    models: Mapping[str, Any] | None = None,
    *,
    sources: Mapping[str, Source] | None = None,
    groups: "RowValues | None" = None,
    folds: int = 5,
    repeats: int = 1,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
) -> xr.Dataset:
    """Cross-validate models against the baselines: each single source, and their mean, product and stacking.

    Each fusion is scored in three conditions. "sound" is the clean test rows. In "one missing" a random source is
    dropped from each row, and in "one wrong" that source repeats its reading from another row.

    Parameters
    ----------
    X : SourceData
        The sources' readings.
    y : array, shape (rows,)
        The true classes. Rows without a label are left out, with a warning.
    models : mapping from str to classifier, optional
        By default, a `BayesFusion` and a `BeliefFusion`. Any other scikit-learn classifier is given `cs.table(X)`, and
        is scored on clean rows only.
    sources : mapping from str to Source, optional
        The kind of each source, for the baselines and for any fusion that declares none. By default, those of the first
        fusion that declares them all, or else inferred.
    groups : array, shape (rows,), optional
        Rows of one group stay in one fold.
    folds : int, default 5
        The number of stratified folds.
    repeats : int, default 1
        How many times to cross-validate, each time with new splits.
    seed : int, default 0
        The seed of the splits and of the simulated failures.
    progress : callable, optional
        Called with a short description of each step.

    Returns
    -------
    xarray.Dataset
        `score` over (model, repeat, fold, condition, metric), with the metrics of `measure`. For clean rows in each
        fold: the `top_n` accuracy, the `seconds` to predict, and the first fusion's `accuracy_without` each source.
        Summed over the folds: `confusion` over (model, truth, decision), and `calibration` over (model, total, bin).

    Examples
    --------
    >>> y = np.arange(40) % 2
    >>> X = {"a": y, "b": np.where(np.arange(40) < 10, 1 - y, y)}
    >>> result = cross_validate(X, y, {"naive": BayesFusion.naive()}, folds=2)
    >>> accuracy = result["score"].sel(metric="accuracy", condition="sound").mean(["repeat", "fold"])
    >>> accuracy.sel(model=["naive", "b alone"]).values.round(2)
    array([1.  , 0.75])
    """
    models = default_models() if models is None else models
    study = Study.of(X, y, groups, sources or declared_sources(models, X))
    return validate(study, models, folds=folds, repeats=repeats, seed=seed, progress=progress)


def validate(
    study: Study,
    models: Mapping[str, Any],
    *,
    folds: int,
    repeats: int = 1,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
    keep: Callable[[Trial], None] | None = None,
    encoding: Encoding | None = None,
) -> xr.Dataset:
    """Run `cross_validate` on a study, and pass each fold's trial to `keep`. An `encoding` adds the LDA baseline."""
    together = combined(encoding)
    baselines = [*together, *map(alone, study.sources)]
    if taken := [name for name in models if name in baselines]:
        raise ValueError(f"The baselines are called {listing(taken)} too. Give the models other names.")
    if repeats < 1:
        raise ValueError(f"repeats is {repeats}. Give at least 1.")
    runs: list[dict[str, Any]] = []
    for repeat in range(repeats):
        for fold in study.folds(folds, seed + repeat):
            if progress:
                progress(f"Fold {len(runs) + 1} of {folds * repeats}")
            trial = _trial(fold, models, np.random.default_rng([seed, len(runs)]), encoding)
            runs.append(_measured(trial))
            if keep:
                keep(trial)

    def each(name: str, *dimensions: str) -> tuple[tuple[str, ...], Floats]:
        values = np.array([run[name] for run in runs])
        return ("repeat", "fold", *dimensions), values.reshape(repeats, folds, *values.shape[1:])

    variables = {
        "score": each("score", "model", "condition", "metric"),
        "top_n": each("top_n", "model", "n"),
        "seconds": each("seconds", "model"),
        "accuracy_without": each("without", "source"),
        "confusion": (("model", "truth", "decision"), sum(run["confusion"] for run in runs)),
        "calibration": (("model", "total", "bin"), sum(run["calibration"] for run in runs)),
    }
    coordinates = {
        "model": [*models, *baselines],
        "role": ("model", ["model"] * len(models) + ["baseline"] * len(together) + ["source"] * len(study.sources)),
        "condition": CONDITIONS,
        "metric": METRICS,
        "n": 1 + np.arange(min(MOST_RANKS, len(study.classes))),
        "source": list(study.sources),
        "truth": study.classes,
        "decision": study.classes,
        "total": ["rows", "confidence", "right"],
    }
    notes = study.notes(folds, seed, repeats=repeats, models={name: repr(model) for name, model in models.items()})
    if fusions := [name for name, model in models.items() if isinstance(model, Fusion)]:
        notes["first_fusion"] = fusions[0]
    return xr.Dataset(variables, coordinates, notes).transpose("model", ...)


def declared_sources(models: Mapping[str, Any], X: Any) -> Mapping[str, Source] | None:
    """Return the sources of the first fusion that declares all those in X, or None."""
    for model in models.values():
        if isinstance(model, Fusion) and model.sources:
            try:
                read_sources(X, list(model.sources))
            except ValueError:
                continue
            return model.sources
    return None


def top_n(truth: Integers, answer: Prediction) -> Floats:
    """Return the top-1, top-2, ... accuracy of a prediction."""
    return (answer.order[:, :MOST_RANKS] == truth[:, None]).cumsum(axis=1).mean(axis=0)


def _trial(fold: Fold, models: Mapping[str, Any], rng: np.random.Generator, encoding: Encoding | None) -> Trial:
    failures = Failures(fold.study.rows(fold.test), rng)
    fitted, answers, seconds = {name: fold.fit(model) for name, model in models.items()}, {}, []
    for name, (model, test) in fitted.items():
        corruptions = failures.conditions()[1:] if isinstance(model, Fusion) else []
        # We corrupted these rows ourselves, so warnings about them would mislead the user.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            tried = (corrupt(test) for corrupt in corruptions)
            corrupted = [fold.with_likelihood(fold.answer(model, X), model, X) for X in tried]
        # The clean rows come last, so that their timing excludes any compilation.
        start = time.perf_counter()
        sound = fold.answer(model, test)
        seconds.append(time.perf_counter() - start)
        answers[name] = [fold.with_likelihood(sound, model, test), *corrupted]
    defaults = [fitted[name] for name, model in models.items() if repr(model) == repr(BayesFusion())]
    baselines = Baselines(fold, encoding, defaults[0] if defaults else None)
    for corrupt in failures.conditions():
        for name, answer in baselines.answers(corrupt, baselines.names).items():
            answers.setdefault(name, []).append(answer)
    return Trial(fold, fitted, baselines, failures, answers, seconds)


def _measured(trial: Trial) -> dict[str, Any]:
    """Return one fold's entry for each variable of the result."""
    fold, answers = trial.fold, list(trial.answers.values())
    names, truth, classes = list(fold.study.sources), fold.truth, len(fold.study.classes)
    without = np.full(len(names), np.nan)
    for model, test in trial.fitted.values():
        if isinstance(model, Fusion):
            without[:] = [np.mean(fold.answer_without(model, test, [name]).order[:, 0] == truth) for name in names]
            break
    scores = np.full((len(answers), len(CONDITIONS), len(METRICS)), np.nan)
    for position, own in enumerate(answers):
        scores[position, : len(own)] = [scores_of(truth, a.probability, a.order[:, 0], a.log_likelihood) for a in own]
    sound = [own[0] for own in answers]
    return {
        "score": scores,
        "top_n": [top_n(truth, answer) for answer in sound],
        "seconds": trial.seconds + [np.nan] * (len(answers) - len(trial.seconds)),
        "without": without,
        "confusion": np.array([confusion(truth, answer.order[:, 0], classes) for answer in sound]),
        "calibration": np.array([calibration(truth, answer.probability, answer.order[:, 0]) for answer in sound]),
    }
