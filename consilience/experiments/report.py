"""The evaluation report for a classification problem with labels."""

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import xarray as xr
from sklearn.base import clone

from consilience.core.aliases import Classes, FilePath, RowValues, SourceData, Targets, Times
from consilience.experiments.discriminant import Encoding
from consilience.experiments.folds import Study, row_ids
from consilience.experiments.reporting import page, spending
from consilience.experiments.reporting.assessment import Assessment
from consilience.experiments.reporting.findings import findings, suggested_thresholds
from consilience.experiments.reporting.held_out import HeldOut
from consilience.experiments.reporting.over_time import OverTime
from consilience.experiments.reporting.sections import sections
from consilience.experiments.validation import declared_sources, default_models, validate
from consilience.models.bayes import BayesFusion
from consilience.models.belief import BeliefFusion
from consilience.models.crowds.prevalence import in_words
from consilience.models.data.inputs import read_sources
from consilience.models.fusion import Fusion
from consilience.models.plans.prices import Prices
from consilience.models.sources.base import Source

OUTPUTS = page.OUTPUTS
FOR_NEW_ROWS, PREDICT = "To answer for new rows:", "consilience predict model.nc new.csv {}-o answers.csv"


def evaluate(
    X: SourceData,
    y: Targets,
    folder: FilePath,
    *,
    models: Mapping[str, Any] | None = None,
    sources: Mapping[str, Source] | None = None,
    classes: "Classes | None" = None,
    groups: "RowValues | None" = None,
    sequences: "RowValues | None" = None,
    times: "Times | None" = None,
    ids: "RowValues | None" = None,
    prices: Mapping[Any, float] | None = None,
    folds: int = 5,
    seed: int = 0,
    commands: Mapping[str, str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> xr.Dataset:
    """Cross-validate fusions against baselines, and write a self-contained evaluation report.

    The report says which model to use, how it behaves when sources fail, and which sources can be dropped.

    Parameters
    ----------
    X : SourceData
        The sources' readings.
    y : array, shape (rows,)
        The true classes. Rows without a label are left out, with a warning.
    folder : path
        Where `report.html`, `results.nc` and the CSV tables are written. An earlier report there is replaced.
    models : mapping from str to classifier, optional
        As in `cross_validate`. By default, a `BayesFusion` and a `BeliefFusion`.
    sources : mapping from str to Source, optional
        As in `cross_validate`.
    classes : sequence or mapping, optional
        As in `BayesFusion.fit`. With a hierarchy, rows that have only a coarse label are left out, and the report gives
        the accuracy at each level.
    groups : array, shape (rows,), optional
        Rows of one group stay in one fold.
    sequences, times : array, shape (rows,), optional
        As in `BayesFusion.fit`. Whole recordings are then held out, and the first `BayesFusion` is also evaluated over
        time. Any `BeliefFusion` is left out, since it cannot be fitted on recordings.
    ids : array, shape (rows,), optional
        The names under which the report lists the rows. By default, the index of `X`.
    prices : mapping, optional
        As in `Fusion.plan`. The report then shows the accuracy that each budget buys.
    folds : int, default 5
        The number of folds.
    seed : int, default 0
        The seed of the splits and of the simulated failures.
    commands : mapping from str to str, optional
        For each model, the shell command that fits it and saves `model.nc`. By default the report shows Python code.
    progress : callable, optional
        Called with a short description of each step.

    Returns
    -------
    xarray.Dataset
        The result of `cross_validate`, with further attributes: the report's `findings`, the `best` model, the
        `measure` by which it was ranked, and the `commands` to run next.
    """
    models = default_models() if models is None else models
    # A folder that cannot be made should fail now, and not after the cross-validation.
    Path(folder).mkdir(parents=True, exist_ok=True)
    timed, given = None, {"classes": classes, "groups": groups, "sequences": sequences, "times": times}
    declared = sources or declared_sources(models, X)
    if sequences is not None or times is not None:
        models = {name: model for name, model in models.items() if not isinstance(model, BeliefFusion)}
        timed = OverTime.of(X, y, declared, ids, **given)
        groups, folds = timed.groups, min(folds, timed.labelled_groups)
    study = Study.of(X, y, groups, declared, classes)
    fusions = [name for name, model in models.items() if isinstance(model, Fusion)]
    if prices is not None:
        Prices.of(prices, list(study.sources))
        if not fusions:
            raise ValueError("Only a fusion can plan, so prices need one among the models.")
    held_out = HeldOut(study)
    names = row_ids(ids, read_sources(X, list(study.sources)))[study.labelled]
    with warnings.catch_warnings():
        # The report's findings cover both of these warnings, with the evidence of all folds.
        warnings.filterwarnings("ignore", "On held-out rows the fusion does no better|Source .* is right on every")
        result = validate(
            study, models, folds=folds, seed=seed, progress=progress, keep=held_out.add, encoding=Encoding.of(study)
        )
    if timed:
        fusion = next((model for model in models.values() if isinstance(model, BayesFusion)), BayesFusion())
        timed = timed.validated(fusion, folds, progress)
    if progress:
        progress("Writing the report")
    cv = Assessment(result, held_out, names)
    keywords = [name for name, value in given.items() if value is not None]
    steps, parts = _next_steps(cv, models, commands or {}, sources, keywords), sections(cv)
    result.attrs |= {"findings": findings(cv), "best": cv.best, "measure": cv.metric.name, "commands": steps}
    if prices is not None:
        finding, section = spending.spending(held_out.last(cv.best if cv.best in fusions else fusions[0]), prices)
        result.attrs["findings"].append(finding)
        parts.insert(-1, section)
    if timed:
        after_headline = 2 if cv.leaks else 1
        result.attrs["findings"].insert(after_headline, timed.finding())
        parts.insert(0, timed.section())
    if fusions and not timed and study.labelled.mean() < 0.5:
        share = _prevalence(models[cv.best if cv.best in fusions else fusions[0]], study, X, y, groups)
        result.attrs["findings"].insert(bool(cv.leaks), share)
    page.write(folder, "Which fusion to use", result, parts)
    return result


def _prevalence(model: Fusion, study: Study, X: Any, y: Any, groups: Any) -> str:
    """Return the finding on the prevalence of each class among all rows, labelled or not."""
    fusion = clone(model).set_params(sources=model.sources or study.sources)
    # The finding explains any missing bounds, and the cross-validation has already given every other warning.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return in_words(fusion.fit(X, y, classes=study.hierarchy or study.classes, groups=groups).prevalence(X, y))


def _next_steps(
    cv: Assessment,
    models: Mapping[str, Any],
    commands: Mapping[str, str],
    sources: Mapping[str, Source] | None,
    keywords: list[str],
) -> dict[str, str]:
    """Return the commands that fit the best model and predict with it, by caption."""
    purpose = f"If nothing leaks, to fit {cv.best}:" if cv.leaks else f"To fit {cv.best}:"
    if cv.best in commands:
        predict = PREDICT.format(f"{suggested_thresholds(cv)} ".lstrip())
        return {purpose: commands[cv.best], FOR_NEW_ROWS: predict}
    if cv.best not in models:
        return {}
    model = models[cv.best]
    code = repr(model)
    if sources and hasattr(model, "sources") and model.sources is None:
        code += ".set_params(sources=sources)"
    arguments = ", ".join(["X", "y", *(f"{name}={name}" for name in keywords)])
    return {purpose: f"{code}.fit({arguments})"}
