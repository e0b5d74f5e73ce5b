"""The evaluation report for raters, when there are no true labels."""

import warnings
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

import xarray as xr

from consilience.core.aliases import Classes, FilePath, RowValues, SourceData
from consilience.experiments.reporting import page, rater_sections
from consilience.experiments.reporting.rater_study import RaterStudy
from consilience.models.bayes import BayesFusion
from consilience.models.crowds.fitting import UNIDENTIFIED
from consilience.models.crowds.prevalence import in_words
from consilience.models.crowds.roster import rater_sources
from consilience.models.sources.base import Source

OUTPUTS = page.OUTPUTS
# Credible intervals are sampled only if answers x classes, and the raters' confusion matrices, are within these sizes.
_MOST_ANSWERED, _MOST_TABLED = 1_000_000, 100_000
_DRAWS = 400
FOR_THE_ANSWERS = "To get the fused answers:"


def evaluate_raters(
    X: SourceData,
    folder: FilePath,
    *,
    sources: Mapping[str, Source] | None = None,
    classes: "Classes | None" = None,
    sample_weight: "RowValues | None" = None,
    ids: "RowValues | None" = None,
    commands: Mapping[str, str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> xr.Dataset:
    """Estimate the raters' reliability from their agreement, and write an evaluation report.

    The report gives the confidence of the fused answers, each rater's skill by class, the agreement between raters, and
    the items that need another look. With the `pyro` extra it also has credible intervals.

    Parameters
    ----------
    X : SourceData
        The answers: a column of votes for each rater, or a table with the columns `item`, `rater` and `answer`.
    folder : path
        Where `report.html`, `results.nc` and the CSV tables are written. An earlier report there is replaced.
    sources : mapping from str to Source, optional
        The kind of each source. By default it is inferred.
    classes : sequence, optional
        The classes, as in `BayesFusion.fit`.
    sample_weight : array, shape (items,), optional
        How many items each row stands for. By default, 1.
    ids : array, shape (items,), optional
        The names under which the report lists the items. By default, the index of `X`.
    commands : mapping from str to str, optional
        The next steps to show, as `{caption: command}`. By default the report shows Python code.
    progress : callable, optional
        Called with a short description of each step.

    Returns
    -------
    xarray.Dataset
        The result of `BayesFusion.raters`, with any credible intervals as `<rate>_interval`. The attribute `findings`
        has the report's summary.
    """
    progress = progress or (lambda _: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fusion = BayesFusion(sources).fit(X, classes=classes, sample_weight=sample_weight)
    for warning in caught:
        warnings.warn(warning.message, stacklevel=2)
    if not rater_sources(fusion.model_, fusion.training_):
        raise ValueError(
            "There are no labels to judge by, and no source is a rater whose answers are classes. Give the true "
            "classes; on the command line, with --target."
        )
    result, bounds = fusion.raters(), None
    if not (obstacle := _obstacle(result)):
        progress("Sampling credible intervals")
        bounds = fusion.intervals(fusion.posterior(X, sample_weight=sample_weight, draws=_DRAWS, chains=1))
        rates = ("accuracy", "sensitivity", "specificity", "prevalence")
        result = result.assign({f"{name}_interval": bounds[name] for name in rates})
    progress("Writing the report")
    study = RaterStudy(fusion, X, ids, sample_weight, bounds)
    findings, parts = rater_sections.findings(study, obstacle), rater_sections.sections(study)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        findings.insert(0, in_words(fusion.prevalence(X, sample_weight=sample_weight)))
    findings[:0] = rater_sections.headline(study)
    if any(str(warning.message) == UNIDENTIFIED for warning in caught):
        findings.insert(0, UNIDENTIFIED)
    result.attrs |= {"findings": findings, "commands": dict(commands or _in_python(sources, classes, sample_weight))}
    page.write(folder, "How good the raters are", result, parts)
    return result


def _in_python(sources: Any, classes: Any, sample_weight: Any) -> dict[str, str]:
    given = {"classes": classes, "sample_weight": sample_weight}
    arguments = ", ".join(["X", *(f"{name}={name}" for name, value in given.items() if value is not None)])
    return {FOR_THE_ANSWERS: f"BayesFusion({'sources' if sources else ''}).fit({arguments}).infer(X)"}


def _obstacle(raters: xr.Dataset) -> str:
    """Return the reason why no credible intervals can be given, or an empty string."""
    if raters["is_rule"].all():
        return "These raters are all labelling rules, whose rates have no credible intervals without labels."
    if raters["answers"].sum() * raters.sizes["label"] > _MOST_ANSWERED or raters["confusion"].size > _MOST_TABLED:
        return "The table is too large for this report to have intervals. In Python, use BayesFusion.posterior."
    return "" if find_spec("pyro") else 'For intervals on these rates, run: pip install ".[pyro]"'
