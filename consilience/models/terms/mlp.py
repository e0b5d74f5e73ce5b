"""The multilayer perceptron of the interaction term, trained by Adam with weight averaging and early stopping.

Rows are the last axis of every array. The other axes are short, and NumPy is fast only along a long one.
"""

from collections.abc import Iterator, Sequence
from itertools import count, islice, pairwise
from typing import Any, Final, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import clipped
from consilience.core.numerics import Array, Floats, Integers

#: The widths of the hidden layers; Adam's learning rate, weight decay and step limit; and the rate of the exponential
#: moving average of the weights.
HIDDEN_WIDTHS: Final = 48, 32
LEARNING_RATE: Final = 0.015
WEIGHT_DECAY: Final = 0.4
MOST_STEPS: Final = 3000
AVERAGING: Final = 0.02
#: The widths of the hidden layers of the distilled network, its number of steps and its learning rate.
DISTILLED_WIDTHS: Final = 24, 16
DISTILLATION_STEPS: Final = 600
DISTILLATION_RATE: Final = 0.006
#: The distilled network is rejected if its Kullback-Leibler divergence from the ensemble exceeds this, in nats.
MOST_DIVERGENCE: Final = 0.002

_BATCH, _STEPS_PER_CHECK, _PATIENCE = 192, 50, 4
_VALIDATION_ROWS, _DISTILLATION_ROWS = 3000, 16_000


class Examples(NamedTuple):
    """The term's `InteractionInputs`, the logits without the term, and the target probabilities.

    Each row's values are contiguous in the (rows, values) array `packed`, so that a minibatch is gathered in one step.
    """

    packed: Array
    sources: int
    classes: int

    @classmethod
    def of(cls, features: Array, parts: Array, exponent: Array, logits: Array, targets: Array) -> "Examples":
        numbers = [features, parts.reshape(-1, len(exponent)), exponent[None], logits, targets]
        return cls(np.concatenate(numbers, dtype=np.float32).T.copy(), *parts.shape[:2])

    def take(self, rows: Integers) -> "Minibatch":
        numbers = self.packed.take(rows, axis=0).T
        # Only the features go to BLAS, which reads them in either order.
        rest = numbers[-(self.sources + 2) * self.classes - 1 :].copy()
        parts = rest[: self.sources * self.classes].reshape(self.sources, self.classes, -1)
        last = rest[-2 * self.classes - 1 :]
        return Minibatch(numbers[: -len(rest)], parts, last[0], last[1 : -self.classes], last[-self.classes :])


class Minibatch(NamedTuple):
    """Some of the `Examples`, unpacked."""

    features: Array
    parts: Array
    exponent: Array
    logits: Array
    targets: Array


def forward(weights: Sequence[Any], biases: Sequence[Any], features: Any, parts: Any) -> tuple[list[Any], Any]:
    """Return the input of each layer, and the log message: a shift for each class, plus the reweighted `parts`.

    This is in the array API. If the layers have a first axis of several networks, their outputs are averaged.
    """
    xp = array_namespace(features)
    inputs = list[Any]()
    outputs = features
    for matrix, bias in zip(weights, biases, strict=True):
        inputs.append(clipped(outputs, 0.0) if inputs else outputs)
        outputs = matrix.mT @ inputs[-1]
        outputs += bias.mT
    if outputs.ndim == 3:
        outputs = xp.mean(outputs, axis=0) if weights[0].shape[0] > 1 else outputs[0, ...]
    classes = parts.shape[1]
    return inputs, outputs[:classes, :] + xp.sum(outputs[classes:, None, :] * parts, axis=0)


class MLP:
    """A network whose parameters lie in one `flat` array, of which the `weights` and `biases` are views."""

    def __init__(self, sizes: list[int]) -> None:
        shapes = [shape for before, after in pairwise(sizes) for shape in [(before, after), (1, after)]]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self.sizes = sizes
        self.flat = np.zeros(ends[-1], np.float32)
        parts = [part.reshape(shape) for part, shape in zip(np.split(self.flat, ends[:-1]), shapes, strict=True)]
        self.weights, self.biases = parts[::2], parts[1::2]

    def message(self, batch: Minibatch) -> Array:
        return forward(self.weights, self.biases, batch.features, batch.parts)[1]

    def losses(self, batch: Minibatch) -> Floats:
        return -(_log_posterior(batch, self.message(batch)) * batch.targets).sum(axis=0)

    def gradient(self, batch: Minibatch, weights: Array, out: "MLP") -> None:
        """Write the gradient of the weighted sum of the losses into `out`."""
        inputs, message = forward(self.weights, self.biases, batch.features, batch.parts)
        delta = (np.exp(_log_posterior(batch, message)) - batch.targets) * (weights * batch.exponent)
        delta = np.concatenate([delta, np.einsum("kr,skr->sr", delta, batch.parts)])
        ones = np.ones(len(weights), np.float32)
        for depth in reversed(range(len(inputs))):
            np.matmul(inputs[depth], delta.T, out=out.weights[depth])
            np.matmul(delta, ones, out=out.biases[depth][0])
            if depth:
                delta = self.weights[depth] @ delta
                delta *= inputs[depth] > 0


def _log_posterior(batch: Minibatch, message: Array) -> Array:
    logits = batch.logits + batch.exponent * message
    logits -= logits.max(axis=0)
    return logits - np.log(np.exp(logits).sum(axis=0))


def train(
    examples: Examples, training: Floats, validation: Floats, oversampling: Floats, rng: np.random.Generator
) -> MLP:
    """Train on the rows with a weight in `training`, and stop early by the loss on those with one in `validation`.

    Rows are sampled in proportion to their weight times `oversampling`, so that rare classes appear in every minibatch.
    """
    rows, held_weights = _sample(validation, oversampling, _VALIDATION_ROWS, rng)
    held_out = examples.take(rows)
    sizes = [len(held_out.features), *HIDDEN_WIDTHS, examples.sources + examples.classes]
    net, best = MLP(sizes), MLP(sizes)
    # The last layer starts at 0, so that the network starts by changing nothing.
    for weights in net.weights[:-1]:
        weights[:] = rng.normal(scale=np.sqrt(1 / len(weights)), size=weights.shape)
    least = held_weights @ best.losses(held_out)
    waited = 0
    descent = _descent(net, examples, training, oversampling, LEARNING_RATE, WEIGHT_DECAY, rng)
    for check, mean in enumerate(islice(descent, MOST_STEPS // _STEPS_PER_CHECK), start=1):
        loss, waited = held_weights @ mean.losses(held_out), waited + 1
        if loss < least:
            if loss <= 0.999 * least:
                waited = 0
            best.flat[:] = mean.flat
            least = loss
        if waited >= max(_PATIENCE, check / 4):
            break
    return best


def distil(
    networks: list[MLP], examples: Examples, weights: Floats, oversampling: Floats, rng: np.random.Generator
) -> MLP | None:
    """Train a pruned copy of one network to give the mean message of all (Hinton, Vinyals and Dean 2015).

    Return None if the small network cannot match them closely.
    """
    rows, weights = _sample(weights, oversampling, _DISTILLATION_ROWS, rng)
    batch = examples.take(rows)
    messages = np.array([network.message(batch) for network in networks])
    mean = messages.mean(axis=0)
    student = _pruned(networks[((messages - mean) ** 2).sum(axis=(1, 2)).argmin()], batch)
    log_targets = _log_posterior(batch, mean)
    batch = batch._replace(targets=np.exp(log_targets))
    descent = _descent(student, Examples.of(*batch), weights, oversampling[rows], DISTILLATION_RATE, 0.0, rng)
    student = next(islice(descent, DISTILLATION_STEPS // _STEPS_PER_CHECK, None))
    divergences = student.losses(batch) + (batch.targets * log_targets).sum(axis=0)
    return student if np.average(divergences, weights=weights) <= MOST_DIVERGENCE else None


def _pruned(network: MLP, batch: Minibatch) -> MLP:
    """Keep the hidden units that affect the next layer most. The mean output of the others is added to its biases."""
    inputs = forward(network.weights, network.biases, batch.features, batch.parts)[0]
    kept = [np.arange(network.sizes[0])]
    for values, weights, width in zip(inputs[1:], network.weights[1:], DISTILLED_WIDTHS, strict=True):
        kept.append(np.argsort(-values.std(axis=1) * np.linalg.norm(weights, axis=1))[:width])
    kept.append(np.arange(network.sizes[-1]))
    pruned = MLP(list(map(len, kept)))
    for depth, (before, after) in enumerate(pairwise(kept)):
        weights, dropped = network.weights[depth][:, after], inputs[depth].mean(axis=1)
        dropped[before] = 0
        pruned.weights[depth][:] = weights[before]
        pruned.biases[depth][:] = network.biases[depth][:, after] + dropped @ weights
    return pruned


def _sample(weights: Floats, oversampling: Floats, size: int, rng: np.random.Generator) -> tuple[Integers, Floats]:
    """Sample about `size` rows by their weight times `oversampling`. Return them with their importance weights."""
    kept = np.minimum(weights * oversampling * size / (weights @ oversampling), 1)
    rows = np.flatnonzero(rng.random(len(kept)) < kept)
    return rows, weights[rows] / kept[rows]


def _descent(
    net: MLP,
    examples: Examples,
    weights: Floats,
    oversampling: Floats,
    rate: float,
    decay: float,
    rng: np.random.Generator,
) -> Iterator[MLP]:
    """Train `net` indefinitely with Adam, and yield the moving average of its parameters at every check."""
    gradient, mean = MLP(net.sizes), MLP(net.sizes)
    chances = np.cumsum(weights * oversampling)
    importance_weights = (chances[-1] / weights.sum() / oversampling / _BATCH).astype(np.float32)
    first, second = np.zeros((2, len(net.flat)), np.float32)
    draws = _STEPS_PER_CHECK * _BATCH
    for done in count(0, _STEPS_PER_CHECK):
        # Systematic sampling gives sorted points, which are found much more quickly.
        drawn = chances[:-1].searchsorted((np.arange(draws) + rng.random()) * (chances[-1] / draws), side="right")
        for step, rows in enumerate(rng.permutation(drawn).reshape(-1, _BATCH), start=done + 1):
            net.gradient(examples.take(rows), importance_weights[rows], gradient)
            first += 0.1 * (gradient.flat - first)
            second += 0.01 * (gradient.flat**2 - second)
            net.flat *= 1 - rate * decay
            net.flat -= (rate * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)) * first / (np.sqrt(second) + 1e-6)
            mean.flat += max(AVERAGING, 3 / (step + 2)) * (net.flat - mean.flat)
        yield mean
