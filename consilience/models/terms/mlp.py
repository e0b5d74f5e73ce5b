"""The multilayer perceptron of the interaction term, trained by Adam with weight averaging and early stopping."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Final, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import log_softmax
from consilience.core.numerics import Array, Floats, Integers

#: The hidden layers; Adam's learning rate, weight decay and most steps; and each step's share in the weights' average.
HIDDEN_WIDTHS: Final = 48, 32
LEARNING_RATE: Final = 0.015
WEIGHT_DECAY: Final = 0.4
MOST_STEPS: Final = 3000
AVERAGING: Final = 0.02

_BATCH, _STEPS_A_CHECK, _PATIENCE = 192, 50, 4
_VALIDATION_ROWS = 3000


class Examples(NamedTuple):
    """The term's `InteractionInputs`, the logits without the term, and the labels."""

    features: Array
    parts: Array
    exponent: Array
    logits: Array
    labels: Integers

    def take(self, rows: Integers) -> "Examples":
        return Examples(*(values[rows] for values in self))


def forward(weights: Sequence[Any], biases: Sequence[Any], features: Any, parts: Any) -> tuple[list[Any], Any]:
    """Return the input of each layer, and the log message: a shift for each class, plus the reweighted `parts`.

    This is in the array API. If the layers have a first axis of several networks, their outputs are averaged.
    """
    xp = array_namespace(features)
    inputs = [features]
    for matrix, bias in zip(weights[:-1], biases[:-1], strict=True):
        inputs.append(xp.maximum(inputs[-1] @ matrix + bias, xp.zeros_like(features[:1, :1])))
    outputs = inputs[-1] @ weights[-1] + biases[-1]
    outputs = xp.mean(outputs, axis=0) if outputs.ndim == 3 else outputs
    classes = parts.shape[2]
    return inputs, outputs[:, :classes] + (outputs[:, None, classes:] @ parts)[:, 0, :]


class MLP:
    """All numbers are in one flat array, of which the `weights` and `biases` are views."""

    def __init__(self, sizes: list[int]) -> None:
        shapes = [shape for before, after in pairwise(sizes) for shape in [(before, after), (1, after)]]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self.sizes = sizes
        self.flat = np.zeros(ends[-1], np.float32)
        parts = [part.reshape(shape) for part, shape in zip(np.split(self.flat, ends[:-1]), shapes, strict=True)]
        self.weights, self.biases = parts[::2], parts[1::2]

    def log_posterior(self, examples: Examples) -> tuple[list[Array], Array]:
        """Return the input of each layer, and the log posterior."""
        inputs, message = forward(self.weights, self.biases, examples.features, examples.parts)
        return inputs, log_softmax(examples.logits + examples.exponent[:, None] * message)

    def losses(self, examples: Examples) -> Floats:
        return -self.log_posterior(examples)[1][np.arange(len(examples.labels)), examples.labels]

    def gradient(self, examples: Examples, weights: Array, out: "MLP") -> None:
        """Write the gradient of the weighted sum of the losses into `out`."""
        inputs, log_posterior = self.log_posterior(examples)
        pull = np.exp(log_posterior)
        pull[np.arange(len(pull)), examples.labels] -= 1
        pull *= (weights * examples.exponent)[:, None]
        pull = np.hstack([pull, np.einsum("rk,rsk->rs", pull, examples.parts)])
        for depth in reversed(range(len(inputs))):
            np.matmul(inputs[depth].T, pull, out=out.weights[depth])
            out.biases[depth][0] = pull.sum(axis=0)
            if depth:
                pull = (pull @ self.weights[depth].T) * (inputs[depth] > 0)


def train(examples: Examples, training: Floats, validation: Floats, favour: Floats, rng: np.random.Generator) -> MLP:
    """Learn from the rows that have a weight in `training`, and stop by those that have one in `validation`.

    Rows are drawn by their weight times their `favour`, so that every batch holds some of a rare class.
    """
    sizes = [examples.features.shape[1], *HIDDEN_WIDTHS, sum(examples.parts.shape[1:])]
    net, gradient, mean, best = (MLP(sizes) for _ in range(4))
    # The last layer starts at 0, so that the network starts by changing nothing.
    for weights in net.weights[:-1]:
        weights[:] = rng.normal(scale=np.sqrt(1 / len(weights)), size=weights.shape)
    mean.flat[:] = net.flat
    chances = np.cumsum(training * favour)
    undo = (training @ favour / training.sum() / favour / _BATCH).astype(np.float32)
    validating = np.flatnonzero(validation)
    kept = np.minimum(validation[validating] * favour[validating] * _VALIDATION_ROWS / (validation @ favour), 1)
    chosen = rng.random(len(validating)) < kept
    held_out = examples.take(validating[chosen])
    held_weights = (validation[validating] / kept)[chosen]
    first, second = np.zeros((2, len(net.flat)), np.float32)
    least = held_weights @ best.losses(held_out)
    waited = 0
    rate = LEARNING_RATE
    for step in range(1, MOST_STEPS + 1):
        drawn = chances.searchsorted(rng.uniform(0, chances[-1], _BATCH), side="right")
        net.gradient(examples.take(drawn), undo[drawn], gradient)
        first += 0.1 * (gradient.flat - first)
        second += 0.01 * (gradient.flat**2 - second)
        net.flat *= 1 - rate * WEIGHT_DECAY
        net.flat -= (rate * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)) * first / (np.sqrt(second) + 1e-6)
        mean.flat += max(AVERAGING, 3 / (step + 2)) * (net.flat - mean.flat)
        if step % _STEPS_A_CHECK == 0:
            loss, waited = held_weights @ mean.losses(held_out), waited + 1
            if loss < least:
                if loss <= 0.999 * least:
                    waited = 0
                best.flat[:] = mean.flat
                least = loss
            if waited >= max(_PATIENCE, step / _STEPS_A_CHECK / 4):
                break
    return best
