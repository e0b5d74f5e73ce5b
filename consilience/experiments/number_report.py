"""The evaluation report for sources that estimate a numeric target."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.aliases import FilePath, RowValues, SourceData, Targets
from consilience.core.wording import counted
from consilience.experiments import plots
from consilience.experiments.baselines import alone
from consilience.experiments.folds import row_ids
from consilience.experiments.number_study import COMBINED, FLOOR, FUSION, LEVEL, held_out_answers
from consilience.experiments.reporting import page
from consilience.experiments.reporting.page import PERCENT, Chart, Section, Table
from consilience.experiments.reporting.ranking import BLOCKS, SIGNIFICANT
from consilience.models.data.inputs import read_sources, table
from consilience.models.data.labels import read_groups, read_labels
from consilience.models.number import NumberFusion

# A relative difference in error below _NEGLIGIBLE is ignored. A source whose error is below _LEAK times that of a
# constant prediction is reported as a likely leak.
_NEGLIGIBLE, _LEAK = 0.01, 0.001
# Intervals with a lower coverage than this are reported as too narrow.
_LEAST_COVERAGE = 0.85


def evaluate_numbers(
    X: SourceData,
    y: Targets,
    folder: FilePath,
    *,
    fusion: NumberFusion | None = None,
    groups: "RowValues | None" = None,
    ids: "RowValues | None" = None,
    folds: int = 5,
    commands: Mapping[str, str] | None = None,
    progress: Callable[[str], None] | None = None,
) -> xr.Dataset:
    """Cross-validate a `NumberFusion` against baselines, and write an evaluation report.

    Parameters
    ----------
    X : SourceData
        The sources' readings, of shape (rows, sources).
    y : array, shape (rows,)
        The true numbers. Rows with NaN are used for training, but are not scored.
    folder : path
        Where `report.html`, `results.nc` and the CSV tables are written. An earlier report there is replaced.
    fusion : NumberFusion, optional
        The model to evaluate. By default, `NumberFusion()`.
    groups : array, shape (rows,), optional
        Rows of one group stay in one fold. Without groups each fold is a block of consecutive rows, unless the rows are
        sorted by `y`.
    ids : array, shape (rows,), optional
        The names under which the report lists the rows. By default, the index of `X`.
    folds : int, default 5
        The number of folds.
    commands : mapping from str to str, optional
        The next steps to show, as `{caption: command}`. By default the report shows Python code.
    progress : callable, optional
        Called with a short description of each step.

    Returns
    -------
    xarray.Dataset
        `truth` and `suspect` over the labelled `sample`s; the fusion's out-of-fold `answer` over (condition, bound,
        sample), with a 90% interval; and the mean absolute `error`, `coverage` and `width` over (condition, model). The
        attribute `findings` has the report's summary.
    """
    fusion, batch = fusion or NumberFusion(), read_sources(X)
    # Fitting on all rows first also validates the input, with the fusion's own error messages.
    summary = NumberFusion(**fusion.get_params()).fit(X, y, groups=groups).summary()
    values = table(X).astype(float).replace([np.inf, -np.inf], np.nan).set_axis(summary.indexes["source"], axis=1)
    names, grouped = row_ids(ids, batch), read_groups(groups, batch)
    truth = read_labels(y, batch).numbers()[:, 0]
    result = held_out_answers(fusion, values, truth, grouped, folds, progress or (lambda _: None))
    rows = result["sample"].to_numpy()
    estimate, lower, upper = result["answer"].drop_vars("bound").transpose("bound", ...)
    misses = abs(estimate - result["truth"])
    result["error"] = misses.mean("sample")
    result["coverage"] = ((lower <= result["truth"]) & (result["truth"] <= upper)).mean("sample")
    result["width"] = (upper - lower).mean("sample")
    blocks = np.arange(len(rows)) * BLOCKS // len(rows) if grouped is None else grouped[rows]
    sources = _sources(result, summary, values.iloc[rows])
    result.attrs = {
        "findings": _findings(result, misses.sel(condition="sound"), blocks, sources),
        "commands": dict(commands or {f"To fit {FUSION}:": f"{fusion!r}.fit(X, y)"}),
        "folds": folds,
        "grouped": grouped is not None,
    }
    sections = _sections(result, sources, names[rows])
    result = result.drop_vars("without").assign(answer=result["answer"].sel(model=FUSION, drop=True))
    page.write(folder, "How well the sources estimate the number", result, sections)
    return result


def _sources(result: xr.Dataset, summary: xr.Dataset, values: pd.DataFrame) -> pd.DataFrame:
    """Tabulate the sources, the most valuable first. "error alone" covers only the rows where the source is present."""
    estimates = result["answer"].sel(condition="sound", bound="estimate", model=list(map(alone, values)))
    columns = {
        "error without it": abs(result["without"] - result["truth"]).mean("sample").to_series(),
        "error alone": abs(estimates - result["truth"]).where(values.notna().to_numpy().T).mean("sample").to_numpy(),
        "missing": values.isna().mean(),
        **{name: summary[name].to_series() for name in ("offset", "gain", "noise")},
    }
    return pd.DataFrame(columns, summary.indexes["source"]).sort_values("error without it", ascending=False)


def _style(result: xr.Dataset) -> str:
    """Return the number format, in the target's units, that gives the fusion's error three significant digits."""
    error = result["error"].sel(condition="sound")
    size = max(error.sel(model=FUSION).item(), _LEAK * error.sel(model=FLOOR).item()) or 1
    return f"z,.{max(2 - int(np.floor(np.log10(size))), 0)}f"


def _findings(result: xr.Dataset, misses: xr.DataArray, blocks: Any, sources: pd.DataFrame) -> list[str]:
    error, wrong = (result["error"].sel(condition=condition).to_series() for condition in ("sound", "one wrong"))
    coverage, width = (result[name].sel(condition="sound", model=FUSION).item() for name in ("coverage", "width"))
    robust = wrong[COMBINED].idxmin()
    rival, single = error[COMBINED].idxmin(), min(sources.index, key=lambda name: error[alone(name)])
    style = _style(result)

    def beats(first: str, second: str) -> bool:
        """Tell whether the first model's lead is material, and significant by a block standard error."""
        lead = (misses.sel(model=second) - misses.sel(model=first)).to_numpy()
        sums = pd.Series(lead - lead.mean()).groupby(blocks).sum()
        return bool(
            lead.mean() > max(SIGNIFICANT * sums.std() * len(sums) ** 0.5 / len(lead), _NEGLIGIBLE * error[second])
        )

    def standing(model: str) -> str:
        verdict = (
            "worse" if beats(FUSION, model) else "better" if beats(model, FUSION) else "not significantly different"
        )
        return f"is {verdict}, at {error[model]:{style}}"

    findings = [
        f"{FUSION} was off by {error[FUSION]:{style}} on average, on {counted(len(blocks), 'row')} that it had "
        f"not seen. Always predicting the median is off by {error[FLOOR]:{style}}"
        + ("." if beats(FUSION, FLOOR) else ", so the sources do not help significantly."),
        f"Its {LEVEL:.0%} intervals covered the truth in {coverage:.1%} of those rows, and were {width:{style}} wide "
        "on average." + " They are too narrow, as happens when the sources drift." * (coverage < _LEAST_COVERAGE),
    ]
    if len(sources) == 1:
        findings.append(f"There is only one source, {single!r}, so there is nothing to fuse.")
    else:
        findings += [
            f"The best single source, {single!r}, {standing(alone(single))}. The best baseline, {rival}, "
            f"{standing(rival)}.",
            f"With one source silently wrong, {FUSION} is off by {wrong[FUSION]:{style}}, and {robust}, the "
            f"best baseline for that, by {wrong[robust]:{style}}.",
            f"The most valuable source is {sources.index[0]!r}: without it the error is "
            f"{sources['error without it'].iloc[0]:{style}}.",
        ]
    if error[alone(single)] < _LEAK * error[FLOOR]:
        leak = f"{single!r} is likely a leak: by itself it gives the number almost exactly. "
        findings.insert(0, f"{leak}If it was derived from the target, evaluate again without it.")
    return findings


def _sections(result: xr.Dataset, sources: pd.DataFrame, ids: pd.Index) -> list[Section]:
    error, sound = pd.DataFrame(result["error"].transpose("model", ...).to_pandas()), result.sel(condition="sound")
    squares = (sound["answer"].sel(bound="estimate") - sound["truth"]) ** 2
    columns = {"RMSE": squares.mean("sample") ** 0.5, "coverage": sound["coverage"], "width": sound["width"]}
    models = error.rename(columns={"sound": "error"}).assign(**{name: own.to_series() for name, own in columns.items()})
    singles = models.loc[list(map(alone, sources.index))].nsmallest(3, "error")
    models = pd.concat([models.loc[[FUSION, *COMBINED, FLOOR]], singles]).sort_values("error", kind="stable")
    rows = pd.DataFrame(sound["answer"].sel(model=FUSION).transpose("sample", ...), columns=sound.indexes["bound"])
    rows.insert(0, "truth", sound["truth"].to_numpy())
    formats = dict.fromkeys([*models, *sources, *rows], f"{{:{_style(result)}}}")
    formats |= dict.fromkeys(["coverage", "missing"], PERCENT) | dict.fromkeys(["offset", "gain", "noise"], "{:,.4g}")
    chart = Chart(plots.estimates(rows), "The estimates against the truth")
    rows["suspect"] = sound["suspect"].to_numpy()
    rows.insert(0, "id" if ids.name in (None, *rows) else ids.name, ids.to_flat_index())
    rows = rows.iloc[np.argsort(-abs(rows["estimate"] - rows["truth"]), kind="stable")]
    marked = [models.index.get_loc(FUSION)]
    held_out = "whole groups" if result.attrs["grouped"] else "blocks of consecutive rows, unless the target was sorted"
    return [
        Section(
            "The models side by side",
            "The error is the mean absolute error, in the target's units. The next two columns repeat it with one "
            "source in each row missing, or silently wrong. RMSE is the root mean square error. Coverage is the "
            f"fraction of rows whose {LEVEL:.0%} interval contains the truth, and width is the mean width of the "
            "intervals. The baselines calibrate each source by linear regression. Stacking is a non-negative least "
            "squares regression on the calibrated sources.",
            tables=[Table(name="models", frame=models.reset_index(), formats=formats, marked=marked)],
        ),
        Section(
            "Estimates against the truth",
            "A perfect estimate lies on the dotted line. The table has the rows that were furthest off: look at those "
            "first for a failed source or a wrong label. The suspect is a source that the others contradict.",
            [chart],
            [Table(name="rows", frame=rows, formats=formats, most_rows=10)],
        ),
        Section(
            "What each source adds",
            f"The error of {FUSION} without each source, and the error of that source alone on the rows where it is "
            "present. Each reading is modelled as offset + gain × truth + noise.",
            tables=[Table(name="sources", frame=sources.reset_index(), formats=formats)],
        ),
        Section(
            "Method",
            f"{result.attrs['folds']}-fold cross-validation, in which the folds are {held_out}. Every error is for "
            "rows that the model had not seen. A baseline's interval comes from its errors on the training rows. A "
            "difference is significant if it exceeds both 1% and twice its standard error. results.nc has the data.",
        ),
    ]
