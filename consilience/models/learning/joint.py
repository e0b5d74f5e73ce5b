"""Learn the joint term, and keep it only if held-out rows show that it helps."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import entr, log_softmax

from consilience.core.numerics import MISSING, Booleans, Floats, Integers
from consilience.models.constants import CONSTANTS
from consilience.models.learning.checking import errors_ahead
from consilience.models.learning.perceptron import Examples, Perceptron, train
from consilience.models.learning.state import Settings
from consilience.models.sources.base import Source
from consilience.models.trust.joint import JointTerm
from consilience.models.trust.messages import Messages
from consilience.models.trust.numbers import Numbers
from consilience.models.trust.reports import Reports


def learn_joint(
    numbers: Numbers, reports: Reports, sources: Mapping[str, Source], classes: list[object], settings: Settings
) -> JointTerm | None:
    """Train one network for each fold of the labelled, held-out `reports`, on the other folds."""
    (count, rows), folds = reports.present.shape, np.unique(reports.folds)
    enough = rows >= max(CONSTANTS.joint_rows, CONSTANTS.ample_rows * len(classes)) and len(folds) > 1
    # It would learn to rule out a class that no row shows.
    enough &= len(np.unique(reports.labels)) == len(classes)
    if not enough or count < 2 or count * len(classes) > CONSTANTS.most_joint_inputs:
        return None
    rules = np.array([source.silent_ for source in sources.values()])
    described = [source.state_features(classes) for source in sources.values()]
    usual = max(np.median(reports.present[~rules].sum(axis=0)), 1)
    term = JointTerm(descriptions=tuple(d if d.shape[1] else None for d in described), expected=~rules / usual)

    # The networks are trained with the sources sorted by name, so that the order of declaration changes nothing.
    rng, by_name = np.random.default_rng(settings.seed), np.argsort(settings.order)
    copies, shares = _copies(reports, rules, settings, rng)
    parts = [_examples(term, numbers, reports, donors) for donors in copies]
    columns = _columns_by_name(by_name, len(classes), [d.shape[1] for d in described])
    examples = Examples(*map(np.concatenate, zip(*parts, strict=True)))
    examples = examples._replace(
        features=examples.features.take(columns, axis=1), parts=examples.parts.take(by_name, axis=1)
    )
    fold_of = np.tile(reports.folds, len(copies))
    taught, favour = np.outer(shares, reports.weights).ravel(), numbers.trust.class_shares[examples.labels] ** -0.5
    nets, gains = list[Perceptron](), np.zeros(rows)
    for done, fold in enumerate(folds, start=1):
        nets.append(train(examples, taught * (fold_of != fold), taught * (fold_of == fold), favour, rng))
        held, seen = np.flatnonzero(reports.folds == fold), reports.folds <= fold
        gains[held] = Perceptron(nets[-1].sizes).losses(examples.take(held)) - nets[-1].losses(examples.take(held))
        # The bar rises fold by fold, so that a hopeless term costs little time.
        bar = CONSTANTS.joint_errors - CONSTANTS.joint_leeway * (len(folds) - done)
        if errors_ahead(gains[seen], reports.weights[seen]) <= bar:
            return None
    if np.average(gains, weights=reports.weights) < CONSTANTS.joint_worth * entr(numbers.trust.class_shares).sum():
        return None
    _sharpen(nets, examples.take(np.arange(rows)), reports)
    by_depth = list(zip(*(net.layers for net in nets), strict=True))
    weights = [np.array([matrix for matrix, _ in layers], float) for layers in by_depth]
    biases = [np.array([bias for _, bias in layers], float) for layers in by_depth]
    # The inputs and the outputs go back to the order of declaration.
    outputs = np.append(np.arange(len(classes)), len(classes) + settings.order)
    weights[0] = weights[0][:, np.argsort(columns)]
    weights[-1], biases[-1] = weights[-1][..., outputs], biases[-1][..., outputs]
    return replace(
        term,
        folds=folds,
        weights=tuple(map(np.ascontiguousarray, weights)),
        biases=tuple(map(np.ascontiguousarray, biases)),
    )


def _sharpen(nets: list[Perceptron], real: Examples, reports: Reports) -> None:
    """Expecting failures leaves the answers timid on sound rows, so raise all evidence to the power that fits those."""
    evidence = np.empty(real.logits.shape)
    for net, fold in zip(nets, np.unique(reports.folds), strict=True):
        held = np.flatnonzero(reports.folds == fold)
        evidence[held] = net.message(real.take(held))[1] + real.parts[held].sum(axis=1)
    evidence *= real.exponent[:, None]
    rest = real.logits - real.exponent[:, None] * real.parts.sum(axis=1)

    def loss(log_power: float) -> float:
        fused = log_softmax(rest + np.exp(log_power) * evidence, axis=1)[np.arange(len(rest)), real.labels]
        return float(-reports.weights @ fused / reports.weights.mean() + (log_power / CONSTANTS.rescaling) ** 2 / 2)

    power = np.exp(minimize_scalar(loss, bounds=(-1, 1)).x)
    for weights, biases in (net.layers[-1] for net in nets):
        weights *= power
        biases *= power
        biases[:, real.logits.shape[1] :] += power - 1


def _columns_by_name(by_name: Integers, classes: int, widths: list[int]) -> Integers:
    """Return the columns of `JointInputs.features`, as they would be with the sources sorted by name."""
    blocks = np.split(
        np.arange((len(widths) + 2) * classes + sum(widths)), np.cumsum([classes] * (len(widths) + 2) + widths)
    )
    return np.concatenate([blocks[at] for at in [*by_name, len(widths), len(widths) + 1, *(len(widths) + 2 + by_name)]])


def _copies(
    reports: Reports, rules: Booleans, settings: Settings, rng: np.random.Generator
) -> tuple[list[Integers], Floats]:
    """Return copies of the rows as (sources, rows) donors, and the weight of each. The first is real, and only judges.

    A gap is never evidence. So in the others each gap is filled from a row of the same class, and the row then takes
    the gaps of a random row. Some have one source report on another row, and one has more gaps.
    """
    (sources, rows), labels = reports.present.shape, reports.labels
    filled = np.tile(np.arange(rows), (sources, 1))
    for source in np.argsort(settings.order).tolist():
        heard = reports.present[source] | rules[source]
        for label in np.unique(labels[~heard]):
            gaps, known = ~heard & (labels == label), np.flatnonzero(heard & (labels == label))
            filled[source, gaps] = rng.choice(known if len(known) else np.flatnonzero(heard | ~heard.any()), gaps.sum())

    def sound(dropped: float = 0.0) -> Integers:
        kept = reports.present[:, rng.permutation(rows)] & (rng.random(filled.shape)[settings.order] >= dropped)
        return np.where(kept | rules[:, None], filled, MISSING)

    def wrong() -> Integers:
        donors, unlucky = sound(), settings.order[:, None] == rng.integers(sources, size=rows)
        others = rng.choice(rows, rows, p=reports.weights / reports.weights.sum())
        return np.where(unlucky & (donors >= 0), filled[:, others], donors)

    failing, count = CONSTANTS.joint_failures * settings.robustness, 3
    copies = [
        np.tile(np.arange(rows), (sources, 1)),
        sound(),
        sound(min(0.3, 2 / sources)),
        *(wrong() for _ in range(count)),
    ]
    return copies, np.array([0, 1, CONSTANTS.dropout_share, *[failing / count] * count])


def _examples(term: JointTerm, numbers: Numbers, reports: Reports, donors: Integers) -> Examples:
    sources, trust = np.arange(len(donors))[:, None], numbers.trust
    spoilt = Reports(
        by_source=tuple(
            replace(one, values=one.values[rows]) for one, rows in zip(reports.by_source, donors, strict=True)
        ),
        probabilities=reports.probabilities[sources, donors],
        present=reports.present[sources, donors] & (donors >= 0),
    )
    messages, nu = Messages(numbers, spoilt).sent(spoilt.present)
    tempered = nu[..., None] * messages
    values = (
        *term.inputs(spoilt, tempered, nu > 0, trust.class_shares),
        np.log(trust.class_shares) + tempered.sum(axis=0),
    )
    features, parts, exponent, logits = (part.astype(np.float32) for part in values)
    return Examples(features, parts, exponent, logits, reports.labels)
