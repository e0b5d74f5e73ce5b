"""The interaction term, for evidence that lies in combinations of sources, such as torque with speed (stacking).

A small neural network reads all the reports of a row. It outputs an offset for each class and a change to each source's
weight, which together form the term's log message. The network is trained mostly on complete, clean rows, so the term's
exponent falls as sources go missing or conflict. Its name in settings and results is `joint`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Final, NamedTuple, Self

import numpy as np
from array_api_compat import array_namespace
from scipy.optimize import minimize_scalar
from scipy.special import entr

from consilience.core.arrays import clipped, log_softmax
from consilience.core.numerics import MISSING, Booleans, Floats, Integers
from consilience.core.records import stored
from consilience.models.constants import AMPLE_ROWS, TERM_GAIN
from consilience.models.data.settings import Settings
from consilience.models.learning.failures import DROPOUT_SHARE, Simulator
from consilience.models.learning.significance import wins
from consilience.models.learning.trust import RESCALING_SD
from consilience.models.terms.mlp import MLP, Examples, distil, forward, train
from consilience.models.trust.messages import Messages, combine
from consilience.models.trust.parameters import HeldOut, TermInputs
from consilience.models.trust.reports import Reports, States

#: The term is tried only with this many labelled rows, and with no more sources times classes than this.
FEWEST_ROWS: Final = 300
MOST_INPUTS: Final = 1000
#: The weight of training rows with one failed source, relative to clean rows, for each unit of `robustness`.
FAILURES_WEIGHT: Final = 0.6
#: The term must reduce the loss by this fraction of the prior's entropy, to be worth its risk under drift.
LEAST_GAIN: Final = 0.01

# This is added to likelihood ratios before taking logarithms, which keeps the inputs at about unit size.
_LEAST_RATIO = 0.02


class InteractionInputs(NamedTuple):
    """The (features, rows) inputs, the (sources, classes, rows) tempered log messages, and the (rows,) exponent."""

    features: Any
    parts: Any
    exponent: Any


@stored("JointTerm", expected="sources", descriptions="sources")
@dataclass(frozen=True, kw_only=True)
class InteractionTerm:
    """One or more networks, whose mean output is the message. The first axis of each layer is the network.

    Attributes
    ----------
    descriptions
        For each source, a (states, features) array that encodes its states, or None.
    expected
        The weight of each source's presence, scaled so that a typical row sums to 1. A rule, which abstains by design,
        has weight 0.
    folds
        The fold of the training rows that each network left out, or -1.
    cross_validated
        The same term with a network for each fold, which is used only for training rows. The single network here was
        distilled from their mean. If distillation failed, this is None, and the networks here are the folds' own.
    """

    name: ClassVar[str] = "joint"
    descriptions: tuple[Any, ...]
    expected: Any
    folds: Any = None
    weights: tuple[Any, ...] = ()
    biases: tuple[Any, ...] = ()
    cross_validated: "InteractionTerm | None" = None

    @property
    def width(self) -> int:
        return max(layer.shape[1] + layer[:, 0].size for layer in self.weights)

    def suits(self, sizes: Sequence[int]) -> bool:
        described = [
            (found.shape, size) for found, size in zip(self.descriptions, sizes, strict=True) if found is not None
        ]
        classes = self.weights[-1].shape[2] - len(sizes)
        widths = [
            (len(sizes) + 2) * classes + sum(shape[1] for shape, _ in described),
            *(b.shape[2] for b in self.biases),
        ]
        layers = [((len(self.folds), before, after), (len(self.folds), 1, after)) for before, after in pairwise(widths)]
        found = [(weights.shape, biases.shape) for weights, biases in zip(self.weights, self.biases, strict=True)]
        within = self.cross_validated is None or self.cross_validated.suits(sizes)
        return within and found == layers and all(shape[0] == size for shape, size in described)

    def message(self, inputs: TermInputs) -> tuple[Any, Any]:
        """Return the log message and its exponent. A training row is scored by the network that left its fold out."""
        features, parts, exponent = self._prepared(inputs)
        if inputs.reports.folds is None:
            return forward(self.weights, self.biases, features, parts)[1].mT, exponent
        term = self.cross_validated or self
        xp = array_namespace(features)
        message = xp.zeros_like(parts[0])
        for network, fold in enumerate(term.folds):
            rows = xp.nonzero(inputs.reports.folds == fold)[0]
            weights, biases = ([layer[network] for layer in layers] for layers in (term.weights, term.biases))
            message[:, rows] = forward(weights, biases, xp.take(features, rows, axis=1), xp.take(parts, rows, axis=2))[
                1
            ]
        return message.mT, exponent

    def _prepared(self, inputs: TermInputs) -> InteractionInputs:
        """Compute the network's inputs, and the exponent from the sources' presence and agreement."""
        reports, tempered, presence, class_shares, _ = inputs
        xp = array_namespace(tempered)
        sources, _, classes = tempered.shape
        tempered, shares = tempered.mT, class_shares[:, None]
        logits = xp.sum(tempered, axis=0)
        peak = xp.max(logits, axis=0)
        ratios = xp.exp(logits - peak)
        ratios = ratios / (class_shares @ ratios)
        own_logs = xp.log(reports.probabilities.mT / shares + _LEAST_RATIO) * (presence[:, None, :] / 2)
        features = [
            xp.reshape(own_logs, (sources * classes, -1)),
            xp.log(ratios + _LEAST_RATIO) / 2,
            2 * shares * ratios,
        ]
        for source, description in enumerate(self.descriptions):
            if description is not None:
                features.append(States(reports.by_source[source].values).looked_up(description) * presence[source, :])

        present = xp.sum(presence, axis=0)
        agreement = xp.exp((peak - xp.sum(xp.max(tempered, axis=1), axis=0)) / clipped(present - 1, 1.0))
        is_rule = self.expected == 0
        usual = clipped(self.expected @ presence + xp.astype(xp.all(is_rule), present.dtype), 0.0, 1.0)
        # The term needs two sources, or one source plus rules, whose abstention is informative.
        has_others = clipped(present - xp.astype(~xp.any(is_rule), present.dtype), 0.0, 1.0)
        exponent = has_others * usual**2 * (1 + agreement) / 2
        return InteractionInputs(xp.concat(features, axis=0), clipped(tempered, -8.0), exponent)

    @classmethod
    def fit(cls, held_out: HeldOut) -> Self | None:
        """Train one network for each fold, on the other folds. If they show a gain, distil them into one."""
        parameters, reports, sources, classes, settings, _ = held_out
        rows = len(reports.labels)
        folds = np.unique(reports.folds)
        enough = rows >= max(FEWEST_ROWS, AMPLE_ROWS * len(classes)) and len(folds) > 1
        # The network would learn to rule out any class that no row has.
        enough &= len(np.unique(reports.labels)) == len(classes)
        if not (settings.joint and enough and 2 <= len(sources) <= MOST_INPUTS / len(classes)):
            return None
        rules = np.array([source.silent_ for source in sources])
        described = [source.state_features(classes) for source in sources]
        usual = max(np.median(reports.present[~rules].sum(axis=0)), 1)
        term = cls(descriptions=tuple(d if d.shape[1] else None for d in described), expected=~rules / usual)

        rng = np.random.default_rng(settings.seed)
        copies, shares = _copies(reports, rules, settings, rng)
        # The networks are trained with the sources sorted by name, so that the order of declaration changes nothing.
        by_name = np.argsort(settings.order)
        columns = _columns_by_name(by_name, len(classes), [d.shape[1] for d in described])
        examples = term._examples(Messages(parameters, reports), copies, by_name, columns)
        networks = _trained(examples, shares, reports, parameters.trust.class_shares, rng)
        if not networks:
            return None
        _sharpen(networks, examples, reports)
        outputs = np.append(np.arange(len(classes)), len(classes) + settings.order)

        def of(networks: list[MLP], folds: Integers) -> Any:
            weights = [np.array(layer, float) for layer in zip(*(net.weights for net in networks), strict=True)]
            biases = [np.array(layer, float) for layer in zip(*(net.biases for net in networks), strict=True)]
            # The inputs and the outputs go back to the order of declaration.
            weights[0] = weights[0].take(np.argsort(columns), axis=1)
            weights[-1], biases[-1] = weights[-1].take(outputs, axis=2), biases[-1].take(outputs, axis=2)
            return replace(term, folds=folds, weights=tuple(weights), biases=tuple(biases))

        by_fold, distilled = of(networks[: len(folds)], folds), networks[len(folds) :]
        return replace(of(distilled, np.array([MISSING])), cross_validated=by_fold) if distilled else by_fold

    def _examples(self, messages: Messages, copies: list[Integers], by_name: Integers, columns: Integers) -> Examples:
        """Turn the `copies` of the rows into training examples, with the sources and features in the given orders."""
        parameters = messages.parameters
        shares = parameters.trust.class_shares
        targets = messages.reports.labels == np.arange(len(shares))[:, None]
        packed = []
        for donors in copies:
            copy = messages.from_donors(donors)
            logs, nu = copy.sent(copy.reports.present)
            inputs = TermInputs(copy.reports, nu[..., None] * logs, 1.0 * (nu > 0), shares)
            features, parts, exponent = self._prepared(inputs)
            logits = combine(parameters, copy.reports, logs, nu).T
            packed.append(Examples.of(features[columns], parts[by_name], exponent, logits, targets).packed)
        return Examples(np.concatenate(packed), len(by_name), len(shares))


def _trained(
    examples: Examples, shares: Floats, reports: Reports, class_shares: Floats, rng: np.random.Generator
) -> list[MLP]:
    """Return a network for each fold, followed by any distilled one. Return none if the gain is not significant.

    `shares` has the weight of each copy of the rows.
    """
    folds = np.unique(reports.folds)
    fold_of = np.tile(reports.folds, len(shares))
    weights = np.outer(shares, reports.weights).ravel()
    oversampling = np.tile(class_shares[reports.labels] ** -0.5, len(shares))
    margin = LEAST_GAIN * entr(class_shares).sum()
    networks = list[MLP]()
    gains = np.zeros(len(reports.labels))
    for done, fold in enumerate(folds, start=1):
        networks.append(
            network := train(examples, weights * (fold_of != fold), weights * (fold_of == fold), oversampling, rng)
        )
        held = np.flatnonzero(reports.folds == fold)
        real = examples.take(held)
        gains[held] = MLP(network.sizes).losses(real) - network.losses(real)
        # The threshold rises with each fold, so that a hopeless term is rejected early.
        bar = TERM_GAIN * (done - 1) / (len(folds) - 1)
        seen = reports.weights * (reports.folds <= fold)
        # A gain that is significantly below the margin also ends the trial.
        if not wins(gains, seen, bar, margin=margin * (done == len(folds))) or wins(margin - gains, seen, TERM_GAIN):
            return []
    distilled = distil(networks, examples, weights, oversampling, rng)
    return [*networks, distilled] if distilled else networks


def _sharpen(networks: list[MLP], examples: Examples, reports: Reports) -> None:
    """Raise all evidence to the power that fits the real rows, which simulated failures leave underconfident."""
    real = examples.take(np.arange(len(reports.labels)))
    evidence = real.parts.sum(axis=0, dtype=float)
    rest = real.logits - real.exponent * evidence
    for network, fold in zip(networks, np.unique(reports.folds), strict=False):
        held = np.flatnonzero(reports.folds == fold)
        evidence[:, held] += network.message(examples.take(held))
    evidence *= real.exponent

    def loss(log_power: float) -> float:
        fused = log_softmax((rest + np.exp(log_power) * evidence).T)[np.arange(len(reports.labels)), reports.labels]
        return float(-reports.weights @ fused / reports.weights.mean() + (log_power / RESCALING_SD) ** 2 / 2)

    power = np.exp(minimize_scalar(loss, bounds=(-1, 1)).x)
    for network in networks:
        network.weights[-1] *= power
        network.biases[-1] *= power
        network.biases[-1][:, examples.classes :] += power - 1


def _columns_by_name(by_name: Integers, classes: int, widths: list[int]) -> Integers:
    """Return the order of `InteractionInputs.features`, as they would be with the sources sorted by name."""
    blocks = np.split(
        np.arange((len(widths) + 2) * classes + sum(widths)), np.cumsum([classes] * (len(widths) + 2) + widths)
    )
    return np.concatenate([blocks[at] for at in [*by_name, len(widths), len(widths) + 1, *(len(widths) + 2 + by_name)]])


def _copies(
    reports: Reports, rules: Booleans, settings: Settings, rng: np.random.Generator
) -> tuple[list[Integers], Floats]:
    """Return copies of the rows as (sources, rows) donors, and each copy's weight. The first is real, for testing only.

    The network must not learn from which values are missing. So in the other copies, each missing report is filled from
    a row of the same class, and the row then takes the missingness pattern of a random row. One copy has further
    sources left out, and three have one failed source.
    """
    present_or_rule = reports.present | rules[:, None]
    real = np.indices(present_or_rule.shape)[1]
    filled = real.copy()
    for source in np.argsort(settings.order).tolist():
        anywhere = np.flatnonzero(present_or_rule[source] | ~present_or_rule[source].any())
        for label in np.unique(reports.labels[~present_or_rule[source]]):
            missing, known = ((reports.labels == label) & (present_or_rule[source] == side) for side in (False, True))
            filled[source, missing] = rng.choice(np.flatnonzero(known) if known.any() else anywhere, missing.sum())

    def clean() -> Integers:
        return np.where(present_or_rule[:, rng.permutation(present_or_rule.shape[1])], filled, MISSING)

    simulator = Simulator(replace(reports, present=present_or_rule), settings.order, rng)
    fewer = np.where(rules[:, None], filled, simulator.dropped(clean()))
    wrong = [simulator.failed(clean(), several=0) for _ in range(3)]
    failing = FAILURES_WEIGHT * settings.robustness / len(wrong)
    return [real, clean(), fewer, *wrong], np.array([0, 1, DROPOUT_SHARE, *[failing] * len(wrong)])
