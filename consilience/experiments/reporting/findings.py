"""The findings that open a report, the most important first."""

import shlex
from collections.abc import Callable

import numpy as np

from consilience.core.wording import counted, listing, show
from consilience.experiments.discriminant import ALL_COLUMNS
from consilience.experiments.reporting.assessment import MAJORITY, MATERIAL, NEEDED, SPARE, Assessment
from consilience.experiments.reporting.ranking import NEGLIGIBLE

_MOST_NAMED = 3


def findings(cv: Assessment) -> list[str]:
    return [sentence for finding in FINDINGS if (sentence := finding(cv))]


def _leaks(cv: Assessment) -> str | None:
    if not cv.leaks:
        return None
    name, *others = cv.leaks
    likewise = f"Likewise {listing(others)}. " if others else ""
    return (
        f"{name!r} is likely a leak: {cv.leaks[name]}. {likewise}A column that "
        "is filled in once the class is known makes every figure here too good. If so, evaluate again with --ignore "
        f"{shlex.quote(','.join(cv.leaks))}."
    )


def _headline(cv: Assessment) -> str:
    majority = f"the majority class, {show(cv.classes[cv.held_out.counts.argmax()])},"
    plain, own = cv.accuracy(MAJORITY), cv.accuracy(cv.best)
    if not len(cv.rare):
        opening = f"Use {cv.best}. It" if _is_recommended(cv) else cv.best
        return (
            f"{opening} was right on {own:.1%} of {len(cv.truth):,} rows that it had not seen. Always predicting "
            f"{majority} is right on {plain:.1%}."
        )
    counts = cv.confusion.to_numpy()
    parts = [
        f"{counts[at, at]:,} of {counts[at].sum():,} rows of class {show(cv.classes[at])}, at the cost of "
        + counted(counts[:, at].sum() - counts[at, at], "false alarm")
        for at in cv.rare[:_MOST_NAMED]
    ]
    return (
        f"{cv.best} caught {'; and '.join(parts)}. Always predicting {majority} catches none and is right on "
        f"{plain:.1%} of rows; {cv.best} is right on {own:.1%}."
    )


def _is_recommended(cv: Assessment) -> bool:
    """Tell whether to recommend the best model: nothing leaks, and nothing simpler is significantly better."""
    beaten = any(cv.difference(cv.leader(role), cv.best).is_significant for role in ("baseline", "source"))
    return cv.is_informative and not (cv.leaks or beaten)


def suggested_thresholds(cv: Assessment) -> str:
    """Return the `--threshold` options of the command `predict`, for the classes where one improves the F1."""
    return " ".join(f"--threshold {shlex.quote(f'{label}={threshold:g}')}" for label, threshold, *_ in _better(cv))


def _better(cv: Assessment) -> list[tuple[object, float, int, int]]:
    if not len(cv.rare):
        return []
    advice = cv.advice.dropna(subset="threshold")[["class", "threshold", "caught", "false alarms"]]
    return list(advice.itertuples(index=False))


def _threshold(cv: Assessment) -> str | None:
    if not len(cv.rare):
        return None
    if not (better := _better(cv)):
        return "Use no threshold: none balances catches and false alarms much better than the most probable class does."
    parts = [
        f"{threshold:g} for class {show(label)} catches {caught:,} with {counted(alarms, 'false alarm')}"
        for label, threshold, caught, alarms in better[:_MOST_NAMED]
    ]
    others = f" The command below covers {len(better) - len(parts)} more classes." if len(better) > len(parts) else ""
    return f"For a better balance, use a threshold: {'; '.join(parts)}.{others}"


def _levels(cv: Assessment) -> str | None:
    found = cv.held_out.accuracy_by_level(cv.best) if cv.fused_sources else {}
    parts = [f"{accuracy:.1%} for {show(level)}" for level, accuracy in found.items()]
    return f"Higher up the hierarchy, its accuracy is {', and '.join(parts)}." if parts else None


def _split(cv: Assessment) -> str | None:
    if not cv.lda_wins:
        return None
    return (
        f"The split into sources costs {100 * cv.difference(ALL_COLUMNS, cv.best).size:.1f} points of "
        f"{cv.metric.name}: {ALL_COLUMNS} does that much better, so part of the signal lies in the correlations "
        "between columns. If sources seldom fail, use that instead. It is LinearDiscriminantAnalysis in scikit-learn."
    )


def _fusing(cv: Assessment) -> str:
    single, measure, score = cv.leader("source"), cv.metric.name, cv.scores["sound"]
    name = repr(single.removesuffix(" alone"))
    if not cv.is_informative:
        return (
            f"Fusing does not help significantly, and nor does any source alone: {cv.best} has an {measure} of "
            f"{score[cv.best]:.1%}, against {score[MAJORITY]:.1%} without any source, which chance could explain. "
            "More labelled rows or better sources are needed."
        )
    if len(cv.readings) == 1:
        return f"There is only one source, {name}, so there is nothing to fuse."
    figures = f"{score[cv.best]:.1%}, against {score[single]:.1%} for the best single source, {name}"
    if cv.difference(cv.best, single).is_significant:
        return f"Fusing helps: the {measure} is {figures}."
    if cv.difference(single, cv.best).is_significant:
        return f"Fusing does not help here: the {measure} is only {figures}."
    if cv.difference(cv.best, single).size > MATERIAL:
        return f"Fusing may help, but there are too few rows to show it: the {measure} is {figures}."
    wrong = cv.scores["one wrong"]
    is_guarded = wrong[cv.best] > wrong[single] + NEGLIGIBLE
    guards = " The other sources protect against its failure." if is_guarded else ""
    return f"Fusing does not help significantly while all sources work: the {measure} is {figures}.{guards}"


def _rivals(cv: Assessment) -> str | None:
    if not cv.is_informative or len(cv.readings) == 1:
        return None
    rival, scores = cv.leader("baseline"), cv.scores
    sound, missing, wrong = scores["sound"][rival], scores["one missing"][cv.best], scores["one wrong"][cv.best]
    if rival == cv.best:
        return None
    if cv.difference(rival, cv.best).is_significant:
        standing = f"A baseline wins while all sources work: {rival} scores {sound:.1%}."
    else:
        verdict = "is behind" if cv.difference(cv.best, rival).is_significant else "is not significantly different"
        standing = f"The best baseline, {rival}, {verdict} at {sound:.1%}."
    if np.isnan(wrong):
        return standing
    robust = cv.leader("baseline", "one wrong")
    return (
        f"{standing} With one source silently wrong, {cv.best} scores {wrong:.1%}, and the best baseline for that, "
        f"{robust}, {scores['one wrong'][robust]:.1%}; with one missing, they score {missing:.1%} and "
        f"{scores['one missing'][robust]:.1%}."
    )


def _sources(cv: Assessment) -> str | None:
    if len(cv.fused_sources) < 2 or not cv.is_informative or cv.leaks or cv.lda_wins:
        return None
    table = cv.sources
    needed, spare = (table.index[table["verdict"] == verdict] for verdict in (NEEDED, SPARE))
    if len(needed):
        how = "depends most on" if needed[0] == table.index[0] else "needs"
        first = f"{cv.best} {how} {needed[0]!r}, and loses {100 * table['lost'][needed[0]]:.1f} points without it."
    else:
        first = f"{cv.best} loses nothing significant without any one source."
    if not len(spare):
        return f"{first} None can be dropped for less than half a point."
    names = listing(spare[::-1], _MOST_NAMED)
    single = cv.leader("source").removesuffix(" alone")
    repeated = (
        f" Though {single!r} is the best single source, the others carry its information." if single in spare else ""
    )
    together = " together" if len(spare) > 1 else ""
    return f"{first} {names} can be dropped{together} for less than half a point.{repeated}"


def named_sources(cv: Assessment) -> list[str]:
    """Return the sources that the findings name."""
    table = cv.sources
    needed, spare = (table.index[table["verdict"] == verdict] for verdict in (NEEDED, SPARE))
    return [*cv.leaks, *needed[:1], cv.leader("source").removesuffix(" alone"), *spare[::-1][:_MOST_NAMED]]


def _weak_class(cv: Assessment) -> str | None:
    counts = cv.confusion.to_numpy()
    rows, found = counts.sum(axis=1), np.diag(counts)
    recall = np.where(rows >= 10, found / np.maximum(rows, 1), 1)
    at = recall.argmin()
    if len(cv.rare) or not cv.is_informative or recall[at] >= 0.75 * cv.accuracy(cv.best):
        return None
    return f"Its weakest class is {show(cv.classes[at])}, where it finds {found[at]:,} of {rows[at]:,} rows."


def _small_classes(cv: Assessment) -> str | None:
    if small := cv.result.attrs["rare_classes"]:
        return f"These classes have fewer rows than there are folds, so their figures are rough: {listing(small)}."
    return None


#: Each function returns a paragraph, or None if it does not apply.
FINDINGS: list[Callable[[Assessment], str | None]] = [
    _leaks,
    _headline,
    _threshold,
    _levels,
    _split,
    _fusing,
    _rivals,
    _sources,
    _weak_class,
    _small_classes,
]
