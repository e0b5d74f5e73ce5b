"""Matplotlib figures for the results of experiments. Labels are drawn literally, and never parsed as mathtext."""

from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, ParamSpec

import matplotlib as mpl
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.stats import binomtest

from consilience.core.aliases import SourceData
from consilience.core.numerics import Booleans, Floats
from consilience.experiments.metrics import spread
from consilience.models.bayes import BayesFusion

__all__ = [
    "accuracy_and_time",
    "calibration",
    "confusion",
    "decision",
    "estimates",
    "failing",
    "precision_recall",
    "reliability",
    "scores",
    "sources",
    "spending",
    "sweep",
    "top_n",
]

_P = ParamSpec("_P")
_STYLE: Any = {"text.parse_math": False, "font.size": 10, "axes.spines.top": False, "axes.spines.right": False}
# A plot shows at most this many items of each kind, and keeps the most important ones.
_MATRIX_CLASSES, _PAIRS, _SHOWN_SOURCES, _SHOWN_STATES = 15, 15, 8, 6
_ROWS_A_POINT, _MOST_POINTS = 40, 10


def styled(draw: Callable[_P, Figure]) -> Callable[_P, Figure]:
    """Make a plotting function draw in the style that all figures share."""

    @wraps(draw)
    def in_style(*args: _P.args, **kwargs: _P.kwargs) -> Figure:
        with mpl.rc_context(_STYLE):
            return draw(*args, **kwargs)

    return in_style


def _figure(height: float, rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    figure = Figure((9, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def _small_figure() -> tuple[Figure, Any]:
    """Return a figure and its axes, sized so that the text is legible on a phone."""
    figure = Figure((4.2, 3.9), layout="constrained")
    return figure, figure.subplots()


def _legend_below(figure: Figure, handles: Any, names: Iterable[Any]) -> None:
    figure.legend(
        handles, _names(names, 30), loc="outside lower center", ncols=2, frameon=False, fontsize=9, markerscale=1.4
    )


def _names(values: Iterable[Any], width: int = 28) -> list[str]:
    return [text if len(text) <= width else text[: width - 1] + "…" for text in map(str, values)]


def _label_rows(ax: Any, names: Iterable[Any], width: int = 28) -> None:
    labels = _names(names, width)
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.5, -0.5)


def _in_percent(*axes: Any) -> None:
    for axis in axes:
        axis.set_major_formatter(PercentFormatter(1))


def _legend(figure: Figure, ax: Any) -> None:
    figure.legend(ax.lines, _names(line.get_gid() for line in ax.lines), loc="outside right upper", frameon=False)


def _mean_accuracy(result: xr.Dataset) -> xr.DataArray:
    return result["score"].sel(metric="accuracy", condition="sound").mean(["repeat", "fold"])


def _leading(result: xr.Dataset, sources: int) -> xr.Dataset:
    """Keep the models, the baselines, and only the given number of best single sources."""
    accuracy = _mean_accuracy(result).to_numpy()
    single = np.flatnonzero(result["role"] == "source")
    return result.isel(
        model=[*np.flatnonzero(result["role"] != "source"), *single[np.argsort(-accuracy[single])[:sources]]]
    )


@styled
def scores(result: xr.Dataset, metric: str = "accuracy") -> Figure:
    """Plot one metric in each condition, with its standard deviation over the folds.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `cross_validate`.
    metric : str, default "accuracy"
        One of the metrics of `measure`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    result = _leading(result, _SHOWN_SOURCES)
    found = spread(result["score"].sel(metric=metric))
    figure, axes = _figure(1.2 + 0.28 * result.sizes["model"], 1, 3, sharex=True, sharey=True)
    for ax, condition in zip(axes, result.indexes["condition"], strict=True):
        own = found.sel(condition=condition)
        for role, colour in {"model": "C0", "baseline": "C1", "source": "0.5"}.items():
            at = np.flatnonzero(result["role"] == role)
            ax.errorbar(own["mean"][at], at, xerr=own["std"][at], fmt="o", color=colour)
        ax.set(title=condition, xlabel=metric)
        ax.grid(alpha=0.3)
    _label_rows(axes[0], result.indexes["model"])
    return figure


@styled
def top_n(result: xr.Dataset) -> Figure:
    """Plot top-N accuracy against N.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `cross_validate`, or that of `coquin`, which gets a panel for each correction.

    Returns
    -------
    matplotlib.figure.Figure
    """
    curves = spread((_leading(result, 3) if "role" in result.coords else result)["top_n"])
    panels = {name: curves.sel(correction=name) for name in curves.indexes.get("correction", ())} or {"": curves}
    figure, axes = _figure(3.6, 1, len(panels), sharey=True, squeeze=False)
    for ax, (title, own) in zip(axes[0], panels.items(), strict=True):
        for name, mean, std in zip(own.indexes["model"], own["mean"].to_numpy(), own["std"].to_numpy(), strict=True):
            (line,) = ax.plot(own["n"], mean, ".-", gid=name)
            ax.fill_between(own["n"], mean - std, np.minimum(mean + std, 1), color=line.get_color(), alpha=0.12)
        ax.set(title=f"correction: {title}" if title else "", xlabel="classes listed")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[0, 0].set(ylabel="rows whose class is listed")
    axes[0, 0].yaxis.set_major_formatter(PercentFormatter(1))
    _legend(figure, axes[0, 0])
    return figure


@styled
def confusion(counts: xr.DataArray) -> Figure:
    """Plot a confusion matrix or, with more than 15 classes, its most frequent errors.

    Parameters
    ----------
    counts : xarray.DataArray
        Counts over (truth, decision).

    Returns
    -------
    matplotlib.figure.Figure
    """
    values, classes = counts.transpose("truth", "decision").to_numpy(), _names(counts.indexes["truth"])
    if len(classes) > _MATRIX_CLASSES:
        mistakes = values * (1 - np.eye(len(classes), dtype=int))
        pairs = [
            divmod(int(at), len(classes))
            for at in np.argsort(-mistakes, axis=None)[: min(_PAIRS, np.count_nonzero(mistakes))]
        ]
        figure, ax = _figure(1.2 + 0.26 * len(pairs))
        ax.barh(range(len(pairs)), [mistakes[pair] for pair in pairs])
        _label_rows(ax, [f"{classes[a]} → {classes[b]}" for a, b in pairs] or ["no mistakes"], 60)
        ax.set(xlabel="rows", title=f"The most frequent of {mistakes.sum():,} mistakes: truth → decision")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        return figure
    figure, ax = _figure(2.4 + 0.3 * len(classes))
    shares = values / np.maximum(values.sum(axis=1, keepdims=True), 1)
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in np.argwhere(values):
        ax.text(
            column, row, values[row, column], ha="center", va="center", color="w" if shares[row, column] > 0.5 else "k"
        )
    ax.set_xticks(range(len(classes)), classes, rotation=30, ha="right")
    _label_rows(ax, classes)
    ax.set(xlabel="decision", ylabel="truth")
    return figure


@styled
def precision_recall(curves: Mapping[str, pd.DataFrame], chosen: pd.Series, share: float, title: str) -> Figure:
    """Plot precision-recall curves for one class, and mark an operating point.

    Parameters
    ----------
    curves : mapping from str to DataFrame
        Each model's curve, with the columns `recall` and `precision`. The first is highlighted.
    chosen : Series
        The point to mark, with its `recall`, `precision` and `threshold` (NaN for none).
    share : float
        The prevalence of the class, which is drawn as the level of chance.
    title : str
        The title.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, ax = _small_figure()
    for at, curve in enumerate(curves.values()):
        style: Any = {"color": "0.6"} if at else {"color": "C0", "linewidth": 2, "zorder": 3}
        ax.step([0, *curve["recall"]], [curve["precision"].iloc[0], *curve["precision"]], where="pre", **style)
    ax.axhline(share, color="0.4", linestyle=":")
    ax.plot(chosen["recall"], chosen["precision"], "o", color="C3", zorder=4)
    ax.set(xlim=(0, 1.02), ylim=(0, 1.03), xlabel="recall", ylabel="precision", title=_names([title], 40)[0])
    _in_percent(ax.xaxis, ax.yaxis)
    point = "no threshold" if np.isnan(chosen["threshold"]) else f"threshold {chosen['threshold']:g}"
    _legend_below(figure, ax.lines, [*_names(curves, 22), "chance", point])
    return figure


@styled
def reliability(answers: Mapping[str, tuple[Floats, Booleans]]) -> Figure:
    """Plot a reliability diagram: accuracy against confidence, in up to ten bins with equal counts.

    Parameters
    ----------
    answers : mapping from str to a pair of arrays, each of shape (rows,)
        Each model's confidence in its decisions, and whether they were correct. The first model gets 95% Wilson
        intervals.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, ax = _small_figure()
    lines, least = [], 1.0
    for at, (confidence, right) in enumerate(answers.values()):
        count = int(np.clip(len(right) // _ROWS_A_POINT, 2, _MOST_POINTS))
        bins = np.searchsorted(np.quantile(confidence, np.arange(1, count) / count), confidence, side="right")
        groups = pd.DataFrame({"confidence": confidence, "right": right}).groupby(bins)
        points, colour = groups.mean(), "0.6" if at else "C0"
        lines += ax.plot(points["confidence"], points["right"], "o-", color=colour, markersize=4, zorder=3 - at)
        if not at:
            totals = zip(groups["right"].sum(), groups.size(), strict=True)
            bounds = np.array([binomtest(*total).proportion_ci(method="wilson") for total in totals])
            ax.vlines(points["confidence"], *bounds.T, colour, alpha=0.4)
        least = min(least, points.min(axis=None))
    ax.axline((1, 1), slope=1, color="0.4", linestyle=":")
    limits = max(least - 0.1, 0) - 0.02, 1.02
    ax.set(xlim=limits, ylim=limits, xlabel="confidence in the decision", ylabel="accuracy")
    _in_percent(ax.xaxis, ax.yaxis)
    _legend_below(figure, lines, answers)
    return figure


@styled
def failing(scores: pd.DataFrame, measure: str, floor: float) -> Figure:
    """Plot a score against the number of failed sources.

    Parameters
    ----------
    scores : DataFrame
        Indexed by the number of failed sources. Each model has two columns: for missing, then for wrong sources.
    measure : str
        The name of the score.
    floor : float
        The score without any source.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, ax = _small_figure()
    for at, (_, own) in enumerate(scores.items()):
        colour = "0.6" if at // 2 else "C0"
        ax.plot(own, "o-" if at % 2 else "s--", color=colour, markersize=4, zorder=3 - at // 2)
    _legend_below(figure, list(ax.lines), scores)
    ax.axhline(floor, color="0.4", linestyle=":")
    ax.annotate("with no source", (0, floor), (0, 3), textcoords="offset points", color="0.4", fontsize=9)
    ax.set(xlabel=scores.index.name, ylabel=measure)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


@styled
def estimates(rows: pd.DataFrame) -> Figure:
    """Plot numeric estimates against the truth, coloured by whether their intervals cover it.

    Parameters
    ----------
    rows : DataFrame
        With the columns `truth`, `estimate`, `lower` and `upper`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, ax = _small_figure()
    held = rows["truth"].between(rows["lower"], rows["upper"])
    style: Any = {"markersize": 3, "alpha": float(np.clip(300 / len(rows), 0.3, 0.9)), "markeredgewidth": 0}
    for own, colour in ((rows[held], "C0"), (rows[~held], "C1")):
        ax.plot(own["truth"], own["estimate"], "o", color=colour, **style)
    _legend_below(figure, list(ax.lines), ["inside its interval", "outside"])
    ax.axline((rows["truth"].median(),) * 2, slope=1, color="0.2", linestyle=":")
    ax.set(xlabel="truth", ylabel="estimate")
    return figure


@styled
def calibration(result: xr.Dataset) -> Figure:
    """Plot each model's calibration curve: accuracy against confidence, in 15 bins of equal width.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `cross_validate`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, ax = _figure(3.8)
    totals = _leading(result, 0)["calibration"]
    for name, (rows, confidence, right) in zip(totals.indexes["model"], totals.to_numpy(), strict=True):
        enough = rows >= min(10, rows.max())
        ax.plot(confidence[enough] / rows[enough], right[enough] / rows[enough], ".-", gid=name)
    _legend(figure, ax)
    ax.axline((0, 0), slope=1, color="0.6", linestyle=":")
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02), xlabel="confidence in the decision", ylabel="accuracy")
    return figure


@styled
def sources(result: xr.Dataset) -> Figure:
    """Plot each source's own accuracy, and the accuracy that the first fusion loses without it.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `cross_validate`, with a fusion among its models.

    Returns
    -------
    matplotlib.figure.Figure
    """
    full = result["score"].sel(metric="accuracy", condition="sound", model=result.attrs["first_fusion"], drop=True)
    lost = spread(full - result["accuracy_without"])
    accuracy = _mean_accuracy(result)
    order = np.argsort(-lost["mean"].to_numpy())
    figure, (left, right) = _figure(1.2 + 0.24 * len(order), 1, 2, sharey=True)
    left.barh(range(len(order)), accuracy[result["role"] == "source"][order], color="0.6")
    right.barh(range(len(order)), 100 * lost["mean"][order], xerr=100 * lost["std"][order])
    left.set(xlabel="accuracy alone")
    left.xaxis.set_major_formatter(PercentFormatter(1))
    right.set(xlabel="points that the fusion loses without it")
    right.axvline(0, color="k", linewidth=0.8)
    _label_rows(left, result.indexes["source"][order])
    return figure


@styled
def sweep(result: xr.Dataset, metric: str = "accuracy") -> Figure:
    """Plot one metric as more and more sources fail.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `experiments.sweep`.
    metric : str, default "accuracy"
        One of the metrics of `measure`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, ax = _figure(3.8)
    own = result.sel(metric=metric)
    ax.plot(own["k"], own["missing"], "o-", color="0.5", gid="naive Bayes, missing")
    ax.plot(own["k"], own["wrong"], "o-", color="C3", gid="naive Bayes, wrong")
    for at, nu in enumerate(own.indexes["nu"]):
        for normalised, style in {False: "--", True: ":"}.items():
            name = f"told, ν={nu:g}, normalised" if normalised else f"told, ν={nu:g}"
            told = own["told"].sel(nu=nu, normalised=normalised)
            ax.plot(own["k"], told, style, color=f"C{(1, 2, 4, 5)[at % 4]}", gid=name)
    ax.plot(own["k"], own["learned"], "o-", color="C0", linewidth=2.5, gid="BayesFusion, not told")
    ax.set(xlabel="sources that fail", ylabel=metric)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    _legend(figure, ax)
    return figure


@styled
def accuracy_and_time(result: xr.Dataset) -> Figure:
    """Plot each model's accuracy beside its prediction time.

    Parameters
    ----------
    result : xarray.Dataset
        The result of `compare_rules` or `compare_approximations`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    own = result.isel(model=result["role"] == "model")
    accuracy, at = spread(own["score"].sel(metric="accuracy", condition="sound")), range(own.sizes["model"])
    figure, (left, right) = _figure(1.2 + 0.26 * len(at), 1, 2, sharey=True)
    left.errorbar(accuracy["mean"], at, xerr=accuracy["std"], fmt="o")
    right.barh(at, 1e6 * own["seconds"].sum("fold").mean("repeat") / result.attrs["rows"])
    left.set(xlabel="accuracy")
    right.set(xlabel="microseconds per row")
    _label_rows(left, own.indexes["model"])
    return figure


@styled
def decision(fusion: BayesFusion, X: SourceData, row: int = 0) -> Figure:
    """Explain one decision: plot the posterior, and each source's report beside what the others predict for it.

    Parameters
    ----------
    fusion : BayesFusion
        A fitted fusion. The eight sources that are most probably faulty are shown.
    X : SourceData
        The sources' readings.
    row : int, default 0
        The position of the row to explain.

    Returns
    -------
    matplotlib.figure.Figure
    """
    result, forward, given = fusion.infer(X).isel(sample=row), fusion.impute(X).isel(sample=row), fusion.evidence(X)
    posteriors, fault = fusion.source_probabilities(X).isel(sample=row), result["fault"].to_numpy()
    names, blamed = list(fusion.sources_), fusion.suspect(result).item()
    shown = np.lexsort((-fault, [name != blamed for name in names]))[:_SHOWN_SOURCES]
    columns = 4 if len(shown) in (3, 7) else 3
    rows = len(shown) // columns + 1
    figure, axes = _figure(0.6 + 1.9 * rows, rows, columns, squeeze=False)

    def bars(ax: Any, states: Any, series: dict[str, Any]) -> None:
        kept = np.sort(np.argsort(-np.max(list(series.values()), axis=0), kind="stable")[:_SHOWN_STATES])
        for at, (colour, values) in enumerate(series.items()):
            positions = np.arange(len(kept)) + 0.4 * at - 0.2 * (len(series) - 1)
            ax.barh(positions, np.asarray(values)[kept], 0.4, color=colour)
        _label_rows(ax, np.asarray(states)[kept], 18)
        ax.set_xlim(0, 1)
        ax.tick_params(labelsize=8)

    bars(axes.flat[0], result["label"], {"C2": result["probability"].to_numpy()})
    axes.flat[0].set_title(f"fused: {_names([result['decision'].item()], 18)[0]}", fontsize=10)
    for ax, source in zip(axes.flat[1:], shown, strict=False):
        name, evidence = names[source], list(given.evidence.values())[source].to_numpy()[row]
        states = forward[name][forward[name].dims[0]].to_numpy()
        if fusion.sources_[name].states_ is None:
            reported = posteriors.sel(source=name).fillna(0).to_numpy()
        else:
            reported = (evidence == np.max(evidence) if np.ndim(evidence) else states == evidence).astype(float)
        bars(ax, states, {"C0": reported, "C1": forward[name].to_numpy()})
        suspect = name == blamed
        note = f"fault {fault[source]:.2f}" if result["present"][source] else "missing"
        note = f"suspect, {note}" if suspect else note
        ax.set_title(f"{_names([name], 14)[0]}: {note}", fontsize=10, color="C3" if suspect else "k")
    for ax in axes.flat[len(shown) + 1 :]:
        ax.set_axis_off()
    labels = ["reported", "predicted by the other sources"]
    figure.legend(axes.flat[1].containers, labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


@styled
def spending(curve: xr.Dataset) -> Figure:
    """Plot a plan's accuracy against the mean price per row, beside each single source.

    Parameters
    ----------
    curve : xarray.Dataset
        The result of `Plan.curve`.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, ax = _figure(4.5)
    alone = curve["accuracy_alone"].to_series().nlargest(_SHOWN_SOURCES)
    useful = (curve["spent"] > 0) | (curve["accuracy"] >= alone.min())
    ax.plot(curve["spent"][useful], curve["accuracy"][useful], marker=".", label="A plan")
    prices = curve["price"].sel(source=alone.index).to_numpy()
    ax.plot(prices, alone, "s", color="C1", label="One source")
    for name, price, accuracy in zip(_names(alone.index), prices, alone, strict=True):
        ax.annotate(name, (price, accuracy), (6, -3), textcoords="offset points")
    ax.set(xlabel="Mean price of a row", ylabel="Accuracy")
    ax.margins(x=0.1)
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    ax.legend(frameon=False, loc="lower right")
    return figure
