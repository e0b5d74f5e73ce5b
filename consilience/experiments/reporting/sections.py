"""The sections of the report on a classification problem. A section that does not apply is left out."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from consilience.core.wording import show
from consilience.experiments import plots
from consilience.experiments.discriminant import ALL_COLUMNS
from consilience.experiments.metrics import by_class
from consilience.experiments.reporting.assessment import MAJORITY, Assessment
from consilience.experiments.reporting.findings import named_sources
from consilience.experiments.reporting.page import COUNT, PERCENT, POINTS, Chart, Section, Table

_MOST_CURVES, _MATRIX_CLASSES = 4, 12
_OF_THE_TRUTH = "probability of the truth"
_CONFIDENCES = 0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99


def sections(cv: Assessment) -> list[Section]:
    return [section for make in SECTIONS if (section := make(cv))]


def _thresholds(cv: Assessment) -> Section | None:
    if not len(cv.rare):
        return None
    single, table, charts = cv.leader("source"), cv.thresholds, []
    for at, (label, curve) in enumerate(list(cv.curves.items())[:_MOST_CURVES]):
        curves = {cv.best: curve, single: cv.curve(single, at)}
        figure = plots.precision_recall(curves, cv.advice.iloc[at], np.mean(cv.truth == cv.rare[at]), f"Class {label}")
        charts.append(Chart(figure, f"Precision against recall for class {show(label)}"))
    formats = {"threshold": "{:g}", "caught": COUNT, "false alarms": COUNT, "recall": PERCENT, "precision": PERCENT}
    curves_table = pd.concat(cv.curves, names=["class"]).reset_index("class")
    shown = table.drop(columns="advised")
    return Section(
        "Catches and false alarms",
        "A lower threshold catches more, and raises more false alarms. Recall is the fraction of the class that is "
        "caught, and precision the fraction of alarms that are true. The advice is in bold. A threshold is advised "
        "only if it raises their harmonic mean, F1, by 2 points. It is chosen on these same rows, so its figures are "
        "slightly optimistic. If you know what a miss costs, pass that to the predict command with --cost.",
        charts,
        [
            Table(name="thresholds", frame=shown, formats=formats, marked=np.flatnonzero(table["advised"])),
            Table(name="curves", frame=curves_table, most_rows=0),
        ],
    )


def _missed(cv: Assessment) -> Section | None:
    if not len(cv.rare):
        return None
    decisions = cv.decisions(cv.best)
    rows, which = np.nonzero(cv.truth[:, None] == cv.rare)
    chance, threshold = decisions.rare[rows, which], cv.advice["threshold"].to_numpy()[which]
    frame = cv.rows.iloc[rows, :3].assign(**{_OF_THE_TRUTH: chance})
    if "most against" in cv.rows:
        frame["most for the decision"] = cv.rows["most for"]
    is_missed = decisions.decision[rows] != cv.truth[rows]
    text = f"These rows of a rare class were not caught. Those that {cv.best} thought least likely come first."
    if not np.isnan(threshold).all():
        frame["with the threshold"] = np.select([chance >= threshold, chance < threshold], ["caught", "missed"], "")
        is_missed |= chance < threshold
        text += " The decision shown uses no threshold. The last column gives the outcome with the advised one."
    if not is_missed.any():
        return None
    frame = frame[is_missed].sort_values(_OF_THE_TRUTH, kind="stable")
    table = Table(name="missed", frame=frame, formats={_OF_THE_TRUTH: "{:.2%}"}, most_rows=20)
    return Section("The rows that were missed", text, tables=[table])


def _models(cv: Assessment) -> Section:
    scores, measure = cv.scores, cv.metric.name
    singles = scores[scores["role"] == "source"].sort_values("sound", ascending=False, kind="stable")
    scores = pd.concat([scores[scores["role"] != "source"], singles[:3]])
    scores = scores.sort_values("sound", ascending=False, kind="stable")
    leads = pd.DataFrame([cv.difference(model, cv.best) for model in scores.index], scores.index).drop(cv.best)
    loss = cv.result["score"].sel(metric="log_loss", condition="sound").mean(["repeat", "fold"]).to_series()
    columns = {
        measure: scores["sound"],
        "points ahead": 100 * leads["size"],
        "±": 100 * leads["error"],
        "one missing": scores["one missing"],
        "one wrong": scores["one wrong"],
        "log loss": loss,
    }
    frame = pd.DataFrame(columns, scores.index).rename_axis("model").reset_index()
    formats = dict.fromkeys(columns, PERCENT) | {"points ahead": POINTS, "±": "{:.1f}", "log loss": "{:.3f}"}
    meaning = ""
    if len(cv.rare):
        meaning = (
            "Accuracy would hide the rare class, so models are ranked by average precision: the fraction of alarms "
            "that are true, averaged over all thresholds. "
        )
    whole = f" {ALL_COLUMNS} is linear discriminant analysis, which knows nothing of sources."
    return Section(
        "The models side by side",
        f"{meaning}Points ahead are percentage points relative to {cv.best}, and ± is their standard error. A "
        "difference under twice its ± may be chance. The next two columns repeat the score with one source in each "
        "row missing, or silently wrong (repeating its reading from another row). A lower log loss "
        "means better probabilities. The baselines are the mean and the product of the sources' probabilities, and "
        f"stacking, a logistic regression on them.{whole if ALL_COLUMNS in scores.index else ''}",
        tables=[
            Table(name="models", frame=frame, formats=formats, bar=measure, marked=[scores.index.get_loc(cv.best)])
        ],
    )


def _failing(cv: Assessment) -> Section | None:
    if len(cv.fused_sources) < 2 or not cv.is_informative or cv.held_out.decisions(cv.best, "one wrong") is None:
        return None
    scores, measure = cv.failing, cv.metric.name
    figure = plots.failing(scores, measure, cv.scores["sound"][MAJORITY])
    formats = dict.fromkeys(scores, PERCENT)
    return Section(
        "As more sources fail",
        "In each row, the given number of sources is chosen at random. They either go missing, or silently repeat "
        f"their readings from other rows, and {cv.best} does not know which they are. It is compared with the baseline "
        "that does best with one wrong source.",
        [Chart(figure, f"The {measure} as more sources go missing or wrong")],
        [Table(name="failing", frame=scores.reset_index(), formats=formats)],
    )


def _sources(cv: Assessment) -> Section | None:
    if len(cv.fused_sources) < 2:
        return None
    table = cv.sources
    columns = {"points lost without it": 100 * table["lost"], "±": 100 * table["error"], "alone": table["alone"]}
    if table["missing"].any():
        columns["missing"] = table["missing"]
    formats = dict.fromkeys(columns, PERCENT) | {"points lost without it": "{:z.1f}", "±": "{:.1f}"}
    text = f"The {cv.metric.name} of each source alone, and what {cv.best} loses when only that one is absent."
    if cv.leaks:
        columns = {"verdict": pd.Series("likely a leak", list(cv.leaks))} | columns
    elif cv.is_informative and not cv.lda_wins:
        columns = {"verdict": table["verdict"]} | columns
        text += (
            " The sources marked 'can be dropped' were also tested with all of them absent, but fewer sources leave "
            "less redundancy when one fails. Those marked 'keep' cause no significant loss one at a time, but may be "
            "needed once the others are gone."
        )
    frame = pd.DataFrame(columns, table.index).reset_index()
    return Section(
        "What each source adds",
        text,
        tables=[Table(name="sources", frame=frame, formats=formats, bar="alone", named=named_sources(cv))],
    )


def _classes(cv: Assessment) -> Section:
    counts = cv.confusion.to_numpy()
    shares = by_class(cv.result["confusion"].sel(model=cv.best))
    mistakes = counts - np.diag(np.diag(counts))
    columns = {
        "class": cv.classes,
        "rows": counts.sum(axis=1),
        "found": np.diag(counts),
        "recall": shares["recall"].to_numpy(),
        "precision": shares["precision"].to_numpy(),
    }
    formats = {"rows": COUNT, "found": COUNT, "recall": PERCENT, "precision": PERCENT}
    text = "Recall is the fraction of a class's rows that were found. Precision is how often deciding it was right. "
    if len(counts) <= _MATRIX_CLASSES:
        text += "The second table is the confusion matrix, with a row for each true class."
        matrix = cv.confusion.rename(columns=lambda label: f"as {label}")
        shades = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        confusion = Table(
            name="confusion", frame=matrix.reset_index(), formats=dict.fromkeys(matrix, COUNT), shades=shades
        )
    else:
        text += "The second table has the most frequent mistakes."
        truth, decision = np.nonzero(mistakes)
        pairs = {"truth": cv.classes[truth], "decision": cv.classes[decision], "rows": mistakes[truth, decision]}
        frame = pd.DataFrame(pairs).sort_values("rows", ascending=False, kind="stable")
        confusion = Table(name="confusion", frame=frame, formats=formats, most_rows=10)
    frame = pd.DataFrame(columns).sort_values("recall", kind="stable")
    return Section(
        "Each class, the weakest first",
        text,
        tables=[Table(name="classes", frame=frame, formats=formats, bar="recall", most_rows=15), confusion],
    )


def _disputes(cv: Assessment) -> Section | None:
    if len(cv.fused_sources) < 2:
        return None
    frame = cv.rows.sort_values("conflict", ascending=False, kind="stable")
    return Section(
        "The rows most in dispute",
        "Conflict is the sources' disagreement, from 0 to 1. Check these rows for a failed source or a wrong label. "
        "The last columns name the sources with the strongest evidence for and against the decision.",
        tables=[Table(name="rows", frame=frame, formats={"probability": PERCENT, "conflict": "{:.2f}"}, most_rows=10)],
    )


def _confidence(cv: Assessment) -> Section | None:
    """The calibration section. With a rare class nearly all rows are confident, so the thresholds replace it."""
    if len(cv.rare):
        return None
    decisions = cv.decisions(cv.best)
    # Of the cut-offs that keep the same rows, only the lowest is listed.
    levels = {int((decisions.confidence >= least).sum()): least for least in reversed(_CONFIDENCES)}
    levels.pop(0, None)
    right, rows = decisions.decision == cv.truth, []
    for least in sorted(levels.values()):
        sure = decisions.confidence >= least
        option = f"--abstain {1 - least:.2g}" if least else ""
        rows.append([least, sure.mean(), decisions.confidence[sure].mean(), right[sure].mean(), option])
    frame = pd.DataFrame(rows, columns=["at least this sure", "rows", "expects to be right", "is right", "option"])
    formats = dict.fromkeys(frame.columns[1:4], PERCENT) | {"at least this sure": "{:.0%}"}
    compared = {model: cv.decisions(model) for model in (cv.best, cv.leader("baseline"))}
    figure = plots.reliability({model: (own.confidence, own.decision == cv.truth) for model, own in compared.items()})
    return Section(
        "Are the probabilities calibrated?",
        f"On the chart's dotted line, {cv.best} is right as often as it expects to be. Below the line it is "
        "overconfident. The option in the table makes the predict command decide only the rows that reach that "
        "confidence, and leave the others to a person.",
        [Chart(figure, "Accuracy against confidence")],
        [Table(name="confidence", frame=frame, formats=formats, bar="rows")],
    )


def _top(cv: Assessment) -> Section | None:
    found = cv.result["top_n"].sel(model=cv.best).mean(["repeat", "fold"]).to_series()
    found.iloc[0] = cv.accuracy(cv.best)
    found = found[: min(len(cv.classes) // 2, 5)]
    if len(found) < 2 or len(cv.rare) or found.iloc[-1] - found.iloc[0] < 0.01:
        return None
    frame = pd.DataFrame({"classes listed": found.index, "true class among them": found.to_numpy()})
    formats = {"true class among them": PERCENT}
    return Section(
        "Listing more than one class",
        "This is the top-N accuracy. With --top, the predict command lists the most probable classes.",
        tables=[Table(name="top", frame=frame, formats=formats, bar="true class among them")],
    )


def _method(cv: Assessment) -> Section:
    notes = cv.result.attrs
    unread = (~np.any([own.present() for own in cv.readings.values()], axis=0)).sum()
    versions = ", ".join(f"{name} {number}" for name, number in notes["versions"].items())
    grouped = " and with each group in one fold" if notes["grouped"] else ""
    undecided = f"Rows with no reading ({unread:,}) count here as {MAJORITY}, though predict leaves them undecided. "
    return Section(
        "Method",
        f"{notes['folds']}-fold cross-validation of {notes['rows']:,} rows, stratified by class"
        f"{grouped}, with the seed {notes['seed']}. Every figure is for "
        "rows that the model had not seen, and each ± is a standard error by the jackknife. The choice of model weighs "
        "clean rows four times as much as rows with one source missing, or with one wrong. Among the models within "
        "one standard error of the winner, the first is chosen. "
        f"{undecided if unread else ''}results.nc has the scores of every fold. {versions}.",
    )


#: Each function returns a section, or None if it does not apply. A new table's name must also be added to
#: `page.TABLES`.
SECTIONS: list[Callable[[Assessment], Section | None]] = [
    _thresholds,
    _missed,
    _models,
    _failing,
    _confidence,
    _sources,
    _classes,
    _disputes,
    _top,
    _method,
]
