"""Parse the options --threshold, --cost, --abstain and --coverage, and check them against a model's classes."""

import math
from typing import Any

from consilience.commands.options import Answering, by_key
from consilience.core.wording import listing
from consilience.models.fusion import Fusion
from consilience.tables.answers import Policy
from consilience.tables.spelling import key_of, no_and_yes


def policy_of(answering: Answering, fusion: Fusion) -> Policy:
    classes = fusion.classes_.tolist()
    if answering.threshold and (answering.cost or answering.abstain is not None):
        raise ValueError("--threshold already says how to decide. Leave out --cost and --abstain, or use only those.")
    if answering.by_class and answering.coverage is None:
        raise ValueError("--by-class goes with --coverage. Add one, such as --coverage 0.95.")
    if not answering.cost and (answering.abstain or 0) >= 1 - 1 / len(classes):
        raise ValueError(
            f"--abstain is {answering.abstain:g}, at which no row is ever left undecided. It is the cost of "
            "abstaining, where a mistake costs 1, so 0.1 abstains below 90% confidence."
        )
    thresholds = by_key("--threshold", answering.threshold or (), lambda text: _threshold(text, classes))
    if len(thresholds) == len(classes):
        raise ValueError("Every class has a --threshold. Leave one without, for the rows that reach none.")
    costs = by_key("--cost", answering.cost or (), lambda text: _cost(text, classes))
    # The cost of one (true, decided) pair comes last, so that it overrides the cost of its whole class.
    ordered = sorted(costs.items(), key=lambda cost: isinstance(cost[0], tuple))
    return Policy(
        cost=dict(ordered),
        thresholds=thresholds,
        abstain=answering.abstain,
        coverage=coverage_of(answering),
        by_class=answering.by_class,
        top=answering.top,
    )


def coverage_of(answering: Answering) -> float | None:
    if answering.coverage is not None and not 0 < answering.coverage < 1:
        raise ValueError(f"--coverage is {answering.coverage:g}. Give a probability between 0 and 1, such as 0.95.")
    return answering.coverage


def _named(name: str, classes: list[Any]) -> Any:
    """Return the class that `name` spells, preferring an exact match, or None."""
    return next((label for key in (str, key_of) for label in classes if key(label) == key(name)), None)


def _number(text: str) -> float:
    try:
        return float(text.removesuffix("%").replace(",", ".")) / (100 if text.endswith("%") else 1)
    except ValueError:
        return math.nan


def _threshold(text: str, classes: list[Any]) -> tuple[Any, float]:
    name, _, number = text.rpartition("=")
    if not name and (pair := no_and_yes(set(map(key_of, classes)))):
        name = pair[1]
    label, probability = _named(name, classes), _number(number)
    if label is None or not 0 <= probability <= 1:
        raise ValueError(
            f"--threshold is {text!r}. Give a class and a probability from 0 to 1, such as {classes[-1]}=0.2. "
            f"The classes are {listing(classes)}."
        )
    return label, probability


def _cost(text: str, classes: list[Any]) -> tuple[Any, float]:
    names, _, number = text.rpartition("=")
    # A class may have a colon in its name, so every colon is tried as the separator.
    cuts = [at for at, letter in enumerate(names) if letter == ":"]
    pairs = [(_named(names[:at], classes), _named(names[at + 1 :], classes)) for at in cuts]
    key = _named(names, classes)
    if key is None:
        key = next((pair for pair in pairs if None not in pair), None)
    # A comma is refused, because 1,000 would be read as 1.
    if key is None or "," in number or not math.isfinite(_number(number)):
        raise ValueError(
            f"--cost is {text!r}. Give CLASS=COST or TRUE:DECIDED=COST, such as {classes[-1]}=10 or "
            f"{classes[-1]}:{classes[0]}=2.5. The classes are {listing(classes)}."
        )
    return key, _number(number)
