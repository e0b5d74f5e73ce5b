"""Find the classes, and estimate their distribution, when `y` does not show them all."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.numerics import MISSING, Array, Floats
from consilience.core.readings import Readings
from consilience.core.wording import listing
from consilience.models.constants import AMPLE_ROWS, RARE_SHARE
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.data.labels import sorted_classes
from consilience.models.data.long_form import triples
from consilience.models.data.training import Training
from consilience.models.sources.base import Source
from consilience.models.sources.category import distinct_values
from consilience.models.sources.columns import class_named
from consilience.models.sources.known import is_table
from consilience.models.sources.scores import Scores

# Words that programs write when they have no answer. Those in the mapping are a real class if their opposite occurs.
_FAILURE = re.compile(
    r"(?i)error|exception|traceback|time[d _-]*out|rate.?limit|unpars|pars.*fail|refus|unavailable|unable|"
    r"no.?(response|answer|output|verdict)|\b(err|skip(ped)?|abstain(ed)?)\b"
)
_FAILURE_UNLESS_OPPOSED = {"invalid": "valid", "fail(ed|ure)": "pass|succe|ok|work|healthy|normal"}
# Voters are taken to agree on a value if its kappa is above this.
_AGREEMENT = 0.2


def find_classes(
    shown: Array, y: Readings, sources: Mapping[str, Source], readings: Mapping[str, Readings], *, complete: bool
) -> Array:
    """Return the classes `shown` by the labels, those that scores name and, with few labels, those of votes."""
    found = {label for name, source in sources.items() for label in source.classes_named(readings[name], shown)}
    labels = int(y.present().sum())
    if labels < len(y.values) and not complete:
        given = [voter for name, source in sources.items() for voter in source.votes(readings[name])]
        votes = [set(distinct_values(voter.single()[voter.present()])) for voter in given]
        abstentions = set() if found else _abstentions(given, set().union(*votes), shown, labels)
        votes = [values - abstentions for values in votes]
        # A value is a candidate class if several voters give it. Other categorical sources have values of their own.
        shared = {value for value, count in Counter(v for values in votes for v in values).items() if count > 1}
        # A source whose answers are mostly candidates is a voter, and may be the only one to have seen a rare class.
        with_own_values = [(values, voter) for values, voter in zip(votes, given, strict=True) if values - shared]
        shared = shared.union(*(values for values, voter in with_own_values if _votes_mostly_for(voter, shared)))
        if not found and labels < AMPLE_ROWS / 2 * len(shared) and shared.issuperset(shown.tolist()):
            found = shared
            _check_failure_words(shared, set(shown.tolist()), sources, readings)
        elif not labels and found:
            found = _typed_like(found, [value for values in votes for value in values])
        if not labels and not found:
            widths = [
                r.values.shape[1] for n, r in readings.items() if isinstance(sources[n], Scores) and r.values.ndim > 1
            ]
            found = set(range(max(widths, default=0))) or (votes[0] if len(votes) == 1 else set())
    extra = found.difference(shown.tolist())
    classes = sorted_classes([*shown.tolist(), *extra]) if extra else shown
    if not len(classes):
        raise ValueError(
            "The fusion requires y to be passed, but the target y is None and no source names the classes. Give some "
            "labels, or sources that report votes or Scores."
        )
    if len(classes) < 2 and not labels:
        raise ValueError(_one_class_message(classes))
    if len(classes) < 2 or (len(shown) < 2 and labels == len(y.values)):
        y.refuse(f"holds one class only ({listing(shown if len(shown) else classes)}). Give at least two classes.")
    return classes


def require_something_to_learn(classes: Array, sources: Mapping[str, Source], readings: Mapping[str, Readings]) -> None:
    """Refuse a fit without labels unless it has scores, known counts, or votes for at least two classes."""
    voted = set()
    for name, source in sources.items():
        voters = source.votes(readings[name])
        if is_table(source.pseudo_count) or not (voters or source.ordered or source.needs_labels):
            return
        voted |= {value for voter in voters for value in distinct_values(voter.single()[voter.present()])}
    if len(voted := voted.intersection(classes.tolist())) == 1:
        raise ValueError(_one_class_message(voted))
    if not voted:
        raise ValueError(
            f"Nothing can be learned: there are no labels, and none of {listing(sources)} names one of the classes "
            f"{listing(classes)} or gives its probability. Label some rows of each class, or turn the readings "
            "into votes."
        )


def _one_class_message(voted: Any) -> str:
    return (
        f"Nothing can be learned: there are no labels, and every vote is for {listing(voted)}, so nothing shows how "
        "often a vote is wrong. Label some rows of each class, or add a source that votes for another class."
    )


def _check_failure_words(
    words: set[Any], labelled: set[Any], sources: Mapping[str, Source], readings: Mapping[str, Readings]
) -> None:
    """Refuse to make a class of a word such as ERROR, and warn of any other on which voters agree only by chance."""
    texts = [word for word in words if isinstance(word, str)]
    if len(texts) < 3:
        return
    failures = {word for word in texts if _FAILURE.search(word)}
    for failure, opposite in _FAILURE_UNLESS_OPPOSED.items():
        if not any(re.match(opposite, word.lower()) for word in texts):
            failures |= {word for word in texts if re.search(failure, word.lower())}
    mend = "If so, make it a missing value. Otherwise list all the classes with classes=."
    if (failures := failures - labelled) and len(texts) - len(failures) >= 2:
        raise ValueError(f"The votes include {listing(sorted(failures))}, which may mark a failure to answer. {mend}")
    if weak := sorted(_without_agreement(sources, readings).intersection(texts) - labelled):
        next(iter(readings.values())).ledger.remarks.append(
            f"The voters agree on {listing(weak)} no more than by chance, so it may mark a failure to answer. {mend}"
        )


def _without_agreement(sources: Mapping[str, Source], readings: Mapping[str, Readings]) -> set[Any]:
    """Return the values that most voters give, but whose kappa is significantly below a quarter of the second best."""
    given = []
    for name, source in sources.items():
        for voter in source.votes(readings[name])[:1]:
            rows = triples(readings[name])[0] if source.needs_others else np.arange(len(voter.values))
            given.append(pd.DataFrame({"row": rows, "value": voter.single().astype(object)}).dropna())
    counts = pd.concat(given).value_counts(sort=False)
    pairs = (counts * (counts.groupby("row").transform("sum") - 1)).groupby("value", sort=False).sum()
    agreeing = (counts * (counts - 1)).groupby("value", sort=False).sum()
    chance = pairs / max(pairs.sum(), 1)
    kappa = (agreeing / pairs - chance) / (1 - chance)
    error = np.sqrt(2 * (agreeing + 1)) / pairs / (1 - chance)
    usual = kappa.nlargest(2).min()
    weak = kappa.index[(kappa + error < usual / 4) & (usual > _AGREEMENT) & (pairs >= AMPLE_ROWS)]
    return {value for value in weak if 2 * sum((own["value"] == value).any() for own in given) > len(given)}


def _votes_mostly_for(voter: Readings, values: set[Any]) -> bool:
    return bool(pd.Series(voter.single()).dropna().isin(values).mean() > 0.5)


def _abstentions(voters: list[Readings], values: set[Any], shown: Array, labels: int) -> set[Any]:
    """Return the values that are not classes: -1 beside 0 and 1, and any common value that no label shows."""
    unshown = values.difference(shown.tolist())
    found = {-1} & unshown if values >= {0, 1} else set()
    if found and not labels:
        remark = "A vote of -1 is read as an abstention. To settle whether it is a class, give classes=."
        voters[0].ledger.remarks.append(remark)
    if labels and unshown:
        shares = pd.concat([pd.Series(voter.single()) for voter in voters]).value_counts(normalize=True)
        found |= unshown.intersection(shares.index[(1 - shares) ** labels < RARE_SHARE])
    return found


def _typed_like(names: set[Any], votes: list[Any]) -> set[Any]:
    """Convert class names from column headers to integers ("3" to 3), unless the votes spell them as text."""
    numbers = {class_named(name, np.zeros(1, dtype=int)) for name in names}
    spelt_out = any(isinstance(value, str) for value in numbers) or not names.isdisjoint(votes)
    return names if spelt_out or len(numbers) < len(names) else numbers


def scored_counts(
    sources: Mapping[str, Source],
    readings: Mapping[str, Readings],
    classes: Array,
    weights: Floats,
    hierarchy: Hierarchy | None = None,
) -> Floats:
    """Estimate the class counts of rows without labels: a calibrated classifier's probabilities average to them."""
    flat = np.full(len(classes), 1 / len(classes))
    blank = Training(
        classes=classes, labels=np.full(len(weights), MISSING), weights=weights, class_shares=flat, hierarchy=hierarchy
    )
    means = []
    for name, source in sources.items():
        present = readings[name].present() & (weights > 0)
        if isinstance(source, Scores) and source.kind != "likelihood" and present.any():
            ratios = Scores(source.kind, positive=source.positive).fit_report(readings[name], blank)
            means.append(np.average(ratios[present] * flat, axis=0, weights=weights[present]))
    return weights.sum() * np.mean(means, axis=0) if means else flat * 0
