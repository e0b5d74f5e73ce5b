"""The sections of a report. Each is left out where it would say nothing."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from consilience.core.wording import show
from consilience.experiments import plots
from consilience.experiments.metrics import by_class
from consilience.experiments.reporting.assessment import COMMONEST, SUGGESTED, Assessment
from consilience.experiments.reporting.page import COUNT, PERCENT, POINTS, Chart, Section, Table

_MOST_CURVES, _MATRIX_CLASSES = 4, 12
_CONFIDENCES = 0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99


def sections(seen: Assessment) -> list[Section]:
    return [section for make in SECTIONS if (section := make(seen))]


def _thresholds(seen: Assessment) -> Section | None:
    if not len(seen.rare):
        return None
    single, table, charts = seen.leader("source"), seen.thresholds, []
    for at, (label, curve) in enumerate(list(seen.curves.items())[:_MOST_CURVES]):
        chosen = table[(table["class"] == label) & (table["aim"] == SUGGESTED)].iloc[0]
        curves = {seen.best: curve, single: seen.curve(single, at)}
        figure = plots.precision_recall(curves, chosen, np.mean(seen.truth == seen.rare[at]), f"Class {label}")
        charts.append(Chart(figure, f"Precision against recall for class {show(label)}"))
    formats = {"threshold": "{:g}", "caught": COUNT, "false alarms": COUNT, "recall": PERCENT, "precision": PERCENT}
    curves_table = pd.concat(seen.curves, names=["class"]).reset_index("class")
    return Section(
        "Catches and false alarms",
        "A lower threshold catches more, and raises more false alarms. Recall is the share of the class that is "
        "caught, and precision the share of alarms that are true. The best balance has the highest F1. It was chosen "
        "on these same rows, so expect a little less. If you know what a miss costs, give predict that with --cost.",
        charts,
        [
            Table(name="thresholds", frame=table, formats=formats, marked=np.flatnonzero(table["aim"] == SUGGESTED)),
            Table(name="curves", frame=curves_table, most_rows=0),
        ],
    )


def _models(seen: Assessment) -> Section:
    scores, measure = seen.scores, seen.yardstick.name
    singles = scores[scores["role"] == "source"].sort_values("sound", ascending=False, kind="stable")
    scores = pd.concat([scores[scores["role"] != "source"], singles[:3]])
    scores = scores.sort_values("sound", ascending=False, kind="stable")
    gaps = pd.DataFrame([seen.gap(model, seen.best) for model in scores.index], scores.index).drop(seen.best)
    loss = seen.result["score"].sel(metric="log_loss", condition="sound").mean(["repeat", "fold"]).to_series()
    columns = {
        measure: scores["sound"],
        "points ahead": 100 * gaps["size"],
        "±": 100 * gaps["error"],
        "one missing": scores["one missing"],
        "one wrong": scores["one wrong"],
        "log loss": loss,
    }
    frame = pd.DataFrame(columns, scores.index).rename_axis("model").reset_index()
    formats = dict.fromkeys(columns, PERCENT) | {"points ahead": POINTS, "±": "{:.1f}", "log loss": "{:.3f}"}
    meaning = ""
    if len(seen.rare):
        meaning = (
            "Accuracy would hide the rare class, so models are ranked by average precision: the share of alarms that "
            "are true, averaged over all thresholds. "
        )
    return Section(
        "The models side by side",
        f"{meaning}Points are counted from {seen.best}; a difference under twice its ± may be "
        "chance. Then one source in each row goes missing, or silently gives another row's reading. A lower log loss "
        "means better probabilities. The baselines are the mean and the product of the sources' probabilities, and "
        "stacking, a logistic regression on them.",
        tables=[
            Table(name="models", frame=frame, formats=formats, bar=measure, marked=[scores.index.get_loc(seen.best)])
        ],
    )


def _sources(seen: Assessment) -> Section | None:
    if len(seen.fused_sources) < 2:
        return None
    table = seen.sources
    columns = {"points lost without it": 100 * table["lost"], "±": 100 * table["error"], "alone": table["alone"]}
    if table["missing"].any():
        columns["missing"] = table["missing"]
    formats = dict.fromkeys(columns, PERCENT) | {"points lost without it": "{:z.1f}", "±": "{:.1f}"}
    text = f"The {seen.yardstick.name} of each source alone, and what {seen.best} loses when only that one is absent."
    if seen.leaks:
        columns = {"verdict": pd.Series("likely a leak", list(seen.leaks))} | columns
    elif seen.is_informative:
        columns = {"verdict": table["verdict"]} | columns
        text += (
            " Those that can be dropped were also left out all together; but fewer sources give less cover when one "
            "fails. Those to keep show no clear loss by themselves, but may be missed once the others are gone."
        )
    frame = pd.DataFrame(columns, table.index).reset_index()
    return Section(
        "What each source adds",
        text,
        tables=[Table(name="sources", frame=frame, formats=formats, bar="alone", most_rows=15)],
    )


def _classes(seen: Assessment) -> Section:
    counts = seen.confusion.to_numpy()
    shares = by_class(seen.result["confusion"].sel(model=seen.best))
    mistakes = counts - np.diag(np.diag(counts))
    columns = {
        "class": seen.classes,
        "rows": counts.sum(axis=1),
        "found": np.diag(counts),
        "recall": shares["recall"].to_numpy(),
        "precision": shares["precision"].to_numpy(),
    }
    formats = {"rows": COUNT, "found": COUNT, "recall": PERCENT, "precision": PERCENT}
    text = "Recall is the share of a class's rows that were found. Precision is how often deciding it was right. "
    if len(counts) <= _MATRIX_CLASSES:
        text += "The second table counts each true class, down, by what was decided, across."
        matrix = seen.confusion.rename(columns=lambda label: f"as {label}")
        shades = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        confusion = Table(
            name="confusion", frame=matrix.reset_index(), formats=dict.fromkeys(matrix, COUNT), shades=shades
        )
    else:
        text += "The second table has the commonest mistakes."
        truth, decision = np.nonzero(mistakes)
        pairs = {"truth": seen.classes[truth], "decision": seen.classes[decision], "rows": mistakes[truth, decision]}
        frame = pd.DataFrame(pairs).sort_values("rows", ascending=False, kind="stable")
        confusion = Table(name="confusion", frame=frame, formats=formats, most_rows=10)
    frame = pd.DataFrame(columns).sort_values("recall", kind="stable")
    return Section(
        "Each class, the weakest first",
        text,
        tables=[Table(name="classes", frame=frame, formats=formats, bar="recall", most_rows=15), confusion],
    )


def _disputes(seen: Assessment) -> Section | None:
    if len(seen.fused_sources) < 2:
        return None
    guesses = seen.guesses(seen.best)
    rows = {"truth": seen.classes[seen.truth], "decision": seen.classes[guesses.decision]}
    frame = pd.DataFrame(rows | {"probability": guesses.confidence}).join(seen.held_out.disputes(seen.best))
    frame.insert(0, "id" if seen.ids.name in (None, *frame) else seen.ids.name, seen.ids.to_flat_index())
    frame = frame.sort_values("conflict", ascending=False, kind="stable")
    return Section(
        "The rows most in dispute",
        "Here the sources disagree most, from 0 to 1. Look at these rows first for a failed source or a wrong label. "
        "The last columns name the sources that spoke most for and against the decision.",
        tables=[Table(name="rows", frame=frame, formats={"probability": PERCENT, "conflict": "{:.2f}"}, most_rows=10)],
    )


def _confidence(seen: Assessment) -> Section | None:
    """With a rare class nearly every row is a sure one of the common class, and the thresholds say more."""
    guesses = seen.guesses(seen.best)
    levels = {int((guesses.confidence >= least).sum()): least for least in reversed(_CONFIDENCES)}
    levels.pop(0, None)
    if len(seen.rare) or len(levels) < 2:
        return None
    right, rows = guesses.decision == seen.truth, []
    for least in sorted(levels.values()):
        sure = guesses.confidence >= least
        option = f"--abstain {1 - least:.2g}" if least else ""
        rows.append([least, sure.mean(), guesses.confidence[sure].mean(), right[sure].mean(), option])
    frame = pd.DataFrame(rows, columns=["at least this sure", "rows", "expects to be right", "is right", "option"])
    formats = dict.fromkeys(frame.columns[1:4], PERCENT) | {"at least this sure": "{:.0%}"}
    return Section(
        "Can the probabilities be believed?",
        f"They can where {seen.best} is right about as often as it expects to be. The option makes predict decide only "
        "those rows, and leave the others to a person.",
        tables=[Table(name="confidence", frame=frame, formats=formats, bar="rows")],
    )


def _top(seen: Assessment) -> Section | None:
    found = seen.result["top_n"].sel(model=seen.best).mean(["repeat", "fold"]).to_series()
    found.iloc[0] = seen.accuracy(seen.best)
    found = found[: min(len(seen.classes) // 2, 5)]
    if len(found) < 2 or len(seen.rare) or found.iloc[-1] - found.iloc[0] < 0.01:
        return None
    frame = pd.DataFrame({"classes listed": found.index, "true class among them": found.to_numpy()})
    formats = {"true class among them": PERCENT}
    return Section(
        "Listing more than one class",
        "predict lists the most probable classes with --top.",
        tables=[Table(name="top", frame=frame, formats=formats, bar="true class among them")],
    )


def _method(seen: Assessment) -> Section:
    notes = seen.result.attrs
    unread = (~np.any([own.present() for own in seen.readings.values()], axis=0)).sum()
    versions = ", ".join(f"{name} {number}" for name, number in notes["versions"].items())
    grouped = " and with each group in one fold" if notes["grouped"] else ""
    undecided = f"Rows with no reading ({unread:,}) count here as {COMMONEST}, though predict leaves them undecided. "
    return Section(
        "Method",
        f"{notes['folds']}-fold cross-validation of {notes['rows']:,} rows, stratified by class"
        f"{grouped}, with the seed {notes['seed']}. Every figure is for "
        "rows that the model had not seen, and each ± is a standard error by the jackknife. The choice of model weighs "
        "sound rows four times as much as those with one source missing, or one wrong; of models within a standard "
        "error of the winner, it takes the first. "
        f"{undecided if unread else ''}results.nc has the scores of every fold. {versions}.",
    )


#: Each gives a section, or None where it has nothing to say. The name of a new table also goes in `page.TABLES`.
SECTIONS: list[Callable[[Assessment], Section | None]] = [
    _thresholds,
    _models,
    _sources,
    _classes,
    _disputes,
    _confidence,
    _top,
    _method,
]
