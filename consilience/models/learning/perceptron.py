"""Train one network of the joint term, by Adam with a running mean of the weights, until held-out rows stop gaining."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from consilience.core.numerics import Array, Floats, Integers
from consilience.models.constants import CONSTANTS

_BATCH, _STEPS_A_CHECK, _PATIENCE = 192, 50, 4
_MOST_JUDGED = 3000


class Examples(NamedTuple):
    """`JointInputs`, the logits without the joint term, and the labels."""

    features: Array
    parts: Array
    exponent: Array
    logits: Array
    labels: Integers

    def take(self, rows: Integers) -> "Examples":
        return Examples(*(values[rows] for values in self))


class Perceptron:
    """All numbers are in one flat array, of which the `layers` are views."""

    def __init__(self, sizes: list[int]) -> None:
        shapes = [shape for before, after in pairwise(sizes) for shape in [(before, after), (1, after)]]
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self.sizes, self.flat = sizes, np.zeros(ends[-1], np.float32)
        parts = [part.reshape(shape) for part, shape in zip(np.split(self.flat, ends[:-1]), shapes, strict=True)]
        self.layers = list(zip(parts[::2], parts[1::2], strict=True))

    def message(self, examples: Examples) -> tuple[list[Array], Array]:
        """Return the input of each layer, and the log message."""
        inputs, classes = [examples.features], examples.logits.shape[1]
        for weights, biases in self.layers[:-1]:
            inputs.append(np.maximum(inputs[-1] @ weights + biases, 0))
        out = inputs[-1] @ self.layers[-1][0] + self.layers[-1][1]
        return inputs, out[:, :classes] + np.einsum("rs,rsk->rk", out[:, classes:], examples.parts)

    def forward(self, examples: Examples) -> tuple[list[Array], Array]:
        """Return the input of each layer, and the log posterior."""
        inputs, message = self.message(examples)
        logits = examples.logits + examples.exponent[:, None] * message
        logits -= logits.max(axis=1, keepdims=True)
        return inputs, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    def losses(self, examples: Examples) -> Floats:
        return -self.forward(examples)[1][np.arange(len(examples.labels)), examples.labels]

    def gradient(self, examples: Examples, weights: Array, out: "Perceptron") -> None:
        """Write the gradient of the weighted sum of the losses into `out`."""
        inputs, log_posterior = self.forward(examples)
        pull = np.exp(log_posterior)
        pull[np.arange(len(pull)), examples.labels] -= 1
        pull *= (weights * examples.exponent)[:, None]
        pull = np.hstack([pull, np.einsum("rk,rsk->rs", pull, examples.parts)])
        for depth in reversed(range(len(inputs))):
            np.matmul(inputs[depth].T, pull, out=out.layers[depth][0])
            out.layers[depth][1][0] = pull.sum(axis=0)
            if depth:
                pull = (pull @ self.layers[depth][0].T) * (inputs[depth] > 0)


def train(examples: Examples, taught: Floats, judged: Floats, favour: Floats, rng: np.random.Generator) -> Perceptron:
    """Learn from the rows that have a weight in `taught`, and stop by those that have one in `judged`.

    Rows are drawn by their weight times their `favour`, so that every batch holds some of a rare class.
    """
    sizes = [examples.features.shape[1], *CONSTANTS.joint_widths, sum(examples.parts.shape[1:])]
    net, gradient, mean, best = (Perceptron(sizes) for _ in range(4))
    # The last layer starts at 0, so that the network starts by changing nothing.
    for weights, _ in net.layers[:-1]:
        weights[:] = rng.normal(scale=np.sqrt(1 / len(weights)), size=weights.shape)
    mean.flat[:] = net.flat
    chances, undo = np.cumsum(taught * favour), (taught @ favour / taught.sum() / favour / _BATCH).astype(np.float32)
    judges = np.flatnonzero(judged)
    kept = np.minimum(judged[judges] * favour[judges] * _MOST_JUDGED / (judged @ favour), 1)
    chosen = rng.random(len(judges)) < kept
    held_out, held_weights = examples.take(judges[chosen]), (judged[judges] / kept)[chosen]
    first, second = np.zeros((2, len(net.flat)), np.float32)
    least, waited, rate = held_weights @ best.losses(held_out), 0, CONSTANTS.joint_rate
    for step in range(1, CONSTANTS.joint_steps + 1):
        drawn = chances.searchsorted(rng.uniform(0, chances[-1], _BATCH), side="right")
        net.gradient(examples.take(drawn), undo[drawn], gradient)
        first += 0.1 * (gradient.flat - first)
        second += 0.01 * (gradient.flat**2 - second)
        net.flat *= 1 - rate * CONSTANTS.joint_decay
        net.flat -= (rate * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)) * first / (np.sqrt(second) + 1e-6)
        mean.flat += max(CONSTANTS.joint_averaging, 3 / (step + 2)) * (net.flat - mean.flat)
        if step % _STEPS_A_CHECK == 0:
            loss, waited = held_weights @ mean.losses(held_out), waited + 1
            if loss < least:
                if loss <= 0.999 * least:
                    waited = 0
                best.flat[:], least = mean.flat, loss
            if waited >= max(_PATIENCE, step / _STEPS_A_CHECK / 4):
                break
    return best
