"""Evaluate some data, and write the findings for a person to read."""

import base64
import io
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from consilience.core.files import replacing
from consilience.core.wording import listing
from consilience.experiments import plots
from consilience.experiments.folds import take
from consilience.experiments.metrics import paired_differences, spread
from consilience.experiments.sweeps import sweep_fold
from consilience.experiments.validation import validate
from consilience.models.bayes import BayesFusion
from consilience.models.sources.base import Source
from consilience.models.storage.file import save

OUTPUTS = "results.nc", "report.html"
# A difference is clear at this many standard errors, and negligible below this much accuracy.
_CLEAR, _NEGLIGIBLE = 2.0, 0.005
# The sweep keeps to about this many (row, source, class) cells for each number of failing sources.
_SWEEP_CELLS = 2_000_000


def evaluate(
    X: Any,
    y: Any,
    folder: str | os.PathLike[str],
    *,
    models: Mapping[str, Any] | None = None,
    sources: Mapping[str, Source] | None = None,
    groups: Any = None,
    folds: int = 5,
    seed: int = 0,
    progress: Callable[[str], None] | None = None,
) -> xr.Dataset:
    """Run `cross_validate` and `sweep`, and write `results.nc` and a self-contained `report.html` in `folder`.

    The attribute `findings` of the result has the report's opening sentences.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    result, fold = validate(X, y, models, sources, groups, folds, 1, seed, progress)
    if progress:
        progress("Making sources fail")
    cells = len(fold.test) * len(fold.study.sources) * len(fold.study.classes)
    subsets = int(np.clip(_SWEEP_CELLS // cells, 3, 20))
    result = result.merge(
        sweep_fold(fold, (1e-7, 0.5), max_subsets=subsets, draws=1), join="exact", combine_attrs="override"
    )
    best, result.attrs["findings"] = _findings(result)

    fusion, test = fold.fit(BayesFusion())
    figures = {
        "scores": plots.scores(result),
        "sweep": plots.sweep(result),
        "decision": plots.decision(fusion, take(test, fusion.infer(test)["conflict"].to_numpy().argmax(keepdims=True))),
        "confusion": plots.confusion(result["confusion"].sel(model=best)),
        "calibration": plots.calibration(result),
        "top_n": plots.top_n(result),
    }
    if "first_fusion" in result.attrs:
        figures["sources"] = plots.sources(result)
    environment = jinja2.Environment(loader=jinja2.PackageLoader("consilience.experiments", "."), autoescape=True)
    images = {name: _embedded(figure) for name, figure in figures.items()}
    page = environment.get_template("report.html").render(
        notes=result.attrs, best=best, images=images, rows=_rows(result, best)
    )
    save(result, folder / OUTPUTS[0])
    with replacing(folder / OUTPUTS[1]) as partial:
        partial.write_text(page, encoding="utf-8")
    return result


def _findings(result: xr.Dataset) -> tuple[str, list[str]]:
    """Name the model that is best on sound rows and on failing ones together, and say what that choice rests on."""
    accuracy = result["score"].sel(metric="accuracy", drop=True)
    mean: Any = accuracy.mean(["repeat", "fold"]).to_pandas()
    worth = accuracy.sel(condition="sound", drop=True) + accuracy.mean("condition", skipna=False).fillna(0)
    gaps = paired_differences(worth, worth.mean(["repeat", "fold"]).idxmax("model").item())
    # Of the models that chance cannot tell from the winner, the earliest is preferred.
    close = gaps["difference"].to_numpy() >= -np.maximum(gaps["error"].to_numpy(), _NEGLIGIBLE)
    best = str(result.indexes["model"][close][0])
    single = str(mean["sound"][result["role"].to_numpy() == "source"].idxmax())
    sound, missing, wrong = mean.loc[best]
    findings = [
        f"Use {best}. It was right on {sound:.1%} of rows that it had not seen; "
        f"the best single source, {single.removesuffix(' alone')}, on {mean['sound'][single]:.1%}."
    ]
    rival = str(mean["sound"].drop(best).idxmax())
    gap = paired_differences(accuracy.sel(condition="sound"), rival).sel(model=best)
    difference, clear = 100 * gap["difference"].item(), abs(gap["difference"]) > _CLEAR * gap["error"]
    findings.append(
        f"With all sources sound, it is {abs(difference):.1f} points {'ahead of' if difference >= 0 else 'behind'} "
        f"{rival}, which is {'more than' if clear else 'within'} what chance explains."
    )
    findings.append(
        f"With one source missing it scores {missing:.1%}. With one silently wrong it scores {wrong:.1%}, "
        f"where the plain product scores {mean['one wrong']['product']:.1%}."
    )
    if "first_fusion" in result.attrs and result.sizes["source"] > 1:
        lost = plots.accuracy_lost(result).mean(["repeat", "fold"]).to_series().sort_values()
        spare = lost.index[lost < _NEGLIGIBLE]
        findings.append(
            f"{result.attrs['first_fusion']} depends most on {lost.index[-1]!r}: dropping it changes the accuracy by "
            f"{-100 * lost.iloc[-1]:+.1f} points. "
            + (
                f"{'Any one of ' * (len(spare) > 1)}{listing(spare)} can be dropped for less than half a point."
                if len(spare)
                else "No source can be dropped for less than half a point."
            )
        )
    if rare := result.attrs["rare_classes"]:
        findings.append(
            f"These classes have fewer rows than there are folds, so their figures are rough: {listing(rare)}."
        )
    return best, findings


def _rows(result: xr.Dataset, best: str) -> list[list[str]]:
    scores = plots.leading(result, 8)["score"].sel(condition="sound")
    found, gaps = spread(scores), paired_differences(scores.sel(metric="accuracy"), best)
    rows = []
    for model in scores.indexes["model"]:
        mean, gap = found["mean"].sel(model=model).to_series(), gaps.sel(model=model)
        accuracy = f"{100 * mean['accuracy']:.1f} ± {100 * found['std'].sel(model=model, metric='accuracy').item():.1f}"
        difference = "" if model == best else f"{100 * gap['difference'].item():+.1f} ± {100 * gap['error'].item():.1f}"
        rows.append(
            [
                model,
                accuracy,
                difference,
                *(f"{mean[name]:.3f}" for name in ("f1_macro", "log_loss", "calibration_error")),
            ]
        )
    return rows


def _embedded(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130, metadata={"Software": None})
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
