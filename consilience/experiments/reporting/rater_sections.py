"""The findings and sections of the report on raters."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, PercentFormatter

from consilience.core.wording import counted, listing, show
from consilience.experiments import plots
from consilience.experiments.reporting import rater_study as terms
from consilience.experiments.reporting.page import COUNT, PERCENT, Chart, Section, Table
from consilience.experiments.reporting.rater_study import RaterStudy

_SHOWN_RATERS, _SHOWN_CLASSES, _PAIRED_RATERS = 30, 12, 12
_MOST_NAMED = 8
_MOST_CONFUSION_ROWS = 200_000


def headline(study: RaterStudy) -> list[str]:
    """Return the opening findings: the confidence of the fused answers, and the assumptions behind it."""
    answered = study.items[study.items["answers"] > 0]
    weights = study.weights[answered.index]
    return [
        f"By the model's own estimate, {_share(np.average(answered['probability'], weights=weights))} of the fused "
        f"answers are right. There is one for each of {weights.sum():,.0f} items, and it weighs each rater by their "
        "skill. They are in report-items.csv, each with its probability.",
        "There are no true classes here, so every figure rests on how the raters agree. The estimate assumes that "
        "most raters do better than guessing. It can be far off in either direction, above all because mistakes that "
        "the raters share cannot be detected. To check it, find the true classes of about 100 random items.",
    ]


def _share(value: float) -> str:
    return "over 99.9%" if value > 0.999 else f"about {value:.1%}"


def findings(study: RaterStudy, without_intervals: str) -> list[str]:
    raters, items = study.raters, study.items
    judged, weights = raters[raters["note"] != terms.FEW], study.weights[items.index]
    lines = [
        f"{counted(len(raters), 'rater')} gave {raters['answers'].sum():,} answers. Before they are fused, about "
        f"{np.average(raters['accuracy'], weights=raters['answers']):.0%} of those are right."
    ]
    if len(judged) > 1:
        best, worst = judged.iloc[0], judged.iloc[-1]
        lines.append(
            f"The most skilled is {show(best['rater'])}, at {best['skill']:.2f}, and the least {show(worst['rater'])}, "
            f"at {worst['skill']:z.2f}, where 0 is guessing and 1 is never wrong."
        )
    notes = {
        terms.GUESSING: "No better than guessing, or hardly",
        terms.CONTRARY: "Mostly wrong, as if classes were swapped",
    }
    named = [f"{notes[note]}: {listing(own, _MOST_NAMED)}." for note, own in study.poor.items() if len(own)]
    lines += named
    if len(judged) and not named:
        lines.append("No rater seems to be guessing.")
    if few := len(raters) - len(judged):
        lines.append(f"{counted(few, 'rater')} gave too few answers to judge, so their rates are close to the average.")
    agreement, alpha = study.agreement
    if np.isfinite(alpha):
        lines.append(f"Two raters of an item agree {agreement:.0%} of the time. Krippendorff's alpha is {alpha:.2f}.")
    if study.has_correlated_errors:
        lines.append(
            "The raters' errors are correlated: they tend to be wrong on the same items. The items' probabilities "
            "account for that, but the raters' accuracies are probably too high, and less certain than they look."
        )
    expert, another = (weights[items["needs"] == need].sum() for need in (terms.EXPERT, terms.ANOTHER))
    lines.append(
        f"Of the items with a confidence under {terms.CONFIDENT:.0%}, {expert:,.0f} need an expert, and {another:,.0f} "
        f"need another answer. The least confident is {show(items['item'].iloc[0])}."
        if expert + another
        else f"Every item has a confidence of at least {terms.CONFIDENT:.0%}."
    )
    return [*lines, without_intervals] if without_intervals else lines


def sections(study: RaterStudy) -> list[Section]:
    return [_raters(study), _classes(study), _prevalence(study), *_pairs(study), _items(study)]


def _named(study: RaterStudy) -> list[Any]:
    """Return the raters that the findings name."""
    judged = study.raters["rater"][study.raters["note"] != terms.FEW]
    return [*judged[:1], *judged[-1:], *(rater for own in study.poor.values() for rater in own[:_MOST_NAMED])]


def _percentages(frame: pd.DataFrame) -> dict[str, str]:
    return {header: PERCENT for header in frame if frame[header].dtype == float and header != "class"}


def _ranges(study: RaterStudy) -> str:
    return (
        ""
        if study.bounds is None
        else " The columns 'from' and 'to' give a 90% credible interval, which assumes independent errors."
    )


def _is_poor(raters: pd.DataFrame) -> pd.Series:
    return raters["note"].isin([terms.GUESSING, terms.CONTRARY])


def _raters(study: RaterStudy) -> Section:
    raters = study.raters
    formats = _percentages(raters) | {"answers": COUNT, "skill": "{:z.2f}"}
    table = Table(
        name="raters", frame=raters, formats=formats, marked=np.flatnonzero(_is_poor(raters)), named=_named(study)
    )
    return Section(
        "Who is right, and who is guessing",
        "Accuracy is the fraction of a rater's answers that are right. Skill is 1 for a rater who is never wrong, and "
        "0 for one whose answers have nothing to do with the item, even if they always give the majority class. "
        f"Agreement is how often another rater of the same item says the same.{_ranges(study)}",
        [Chart(_accuracies(raters), "The accuracy of each rater")],
        [table],
    )


def _classes(study: RaterStudy) -> Section:
    rates, order = study.rates, study.raters.index.to_numpy()
    tables, named = [], _named(study)
    if 2 < rates.sizes["label"] <= _SHOWN_CLASSES:
        sensitivity = rates["sensitivity"].to_numpy()[order]
        matrix = pd.DataFrame(sensitivity, columns=[f"finds {label}" for label in study.fusion.classes_])
        matrix.insert(0, "rater", rates["rater"].to_numpy()[order])
        tables.append(
            Table(name="sensitivity", frame=matrix, formats=_percentages(matrix), shades=sensitivity**2, named=named)
        )
    tables.append(
        Table(name="rates", frame=study.by_class, formats=_percentages(study.by_class), most_rows=40, named=named)
    )
    if rates["confusion"].size <= _MOST_CONFUSION_ROWS:
        confusion = rates["confusion"].to_series().rename("share").reset_index().rename(columns={"label": "class"})
        tables.append(Table(name="confusion", frame=confusion, most_rows=0))
    return Section(
        "Who is good at what",
        "Sensitivity is how often a rater names a class when it is the true one. Specificity is how often they avoid "
        f"naming it when it is not.{_ranges(study)}",
        tables=tables,
    )


def _prevalence(study: RaterStudy) -> Section:
    return Section(
        "How common each class is",
        f"The prevalence is corrected for the raters' errors, and the share of answers is not.{_ranges(study)}",
        tables=[
            Table(name="prevalence", frame=study.prevalence, formats=_percentages(study.prevalence), bar="prevalence")
        ],
    )


def _pairs(study: RaterStudy) -> list[Section]:
    if not np.isfinite(study.agreement[0]):
        return []
    busiest = study.raters.nlargest(_PAIRED_RATERS, "answers").sort_index()
    shares = study.pairs(busiest.index.tolist())
    frame = pd.DataFrame(shares, columns=[f"with {rater}" for rater in busiest["rater"]])
    formats = dict.fromkeys(frame.columns, "{:.0%}")
    frame.insert(0, "rater", busiest["rater"].to_numpy())
    text = (
        f"How often each pair of the {len(busiest)} busiest raters gives the same answer, on items that both saw. "
        "Krippendorff's alpha puts all agreement on a scale from 0, for chance, to 1. Two who agree far more than the "
        "rest may be copying each other, which would make both look better than they are."
    )
    table = Table(name="pairs", frame=frame, formats=formats, shades=np.nan_to_num(shares) ** 2)
    return [Section("How far they agree", text, tables=[table])]


def _items(study: RaterStudy) -> Section:
    return Section(
        "Items to look at again",
        f"The least confident come first. An item under {terms.CONFIDENT:.0%} needs another answer if it has fewer "
        "answers than usual, and otherwise an expert.",
        tables=[
            Table(
                name="items",
                frame=study.items,
                formats={"probability": PERCENT, "answers": COUNT, "in favour": COUNT},
                most_rows=20,
            )
        ],
    )


@plots.styled
def _accuracies(raters: pd.DataFrame) -> Figure:
    """Plot each rater's accuracy: one to a line if there are few, and otherwise against the number of answers."""
    colours, few = np.where(_is_poor(raters), "C3", "C0"), len(raters) <= _SHOWN_RATERS
    figure = Figure((4.6, 1 + 0.25 * len(raters) if few else 3.5), layout="constrained")
    ax = figure.subplots()
    if few:
        places = -np.arange(len(raters))
        ax.scatter(raters["accuracy"], places, 25, colours, zorder=3)
        ax.set_yticks(places, [str(name)[:24] for name in raters["rater"]])
        ax.set_ylim(0.5 - len(raters), 0.5)
        if "accuracy from" in raters:
            ax.hlines(places, raters["accuracy from"], raters["accuracy to"], colours.tolist())
    else:
        ax.scatter(raters["accuracy"], raters["answers"], 10, colours, zorder=3)
        ax.set(yscale="log", ylabel="answers")
        ax.yaxis.set_major_formatter(LogFormatter())
        ax.yaxis.set_minor_formatter(LogFormatter())
    ax.set_xlabel("accuracy (red: guessing, or mostly wrong)" if "C3" in colours else "accuracy")
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.locator_params(axis="x", nbins=5)
    return figure
