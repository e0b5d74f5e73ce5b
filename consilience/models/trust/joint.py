"""The joint term: what sources say only together, such as torque with speed, or a camera with the light.

It is one more leaf. A few small networks look at all reports of a row. Each returns a shift for each class and a
change to each source's weight; their mean is the leaf's log message. Its exponent fades as sources go missing or
contradict each other, because the networks learned mostly from complete, sound rows.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from array_api_compat import array_namespace

from consilience.models.trust.reports import Reports

# Ratios are raised by this before their logarithm is taken, which keeps the inputs of about unit size.
_LEAST_RATIO = 0.02


class JointInputs(NamedTuple):
    """(rows, features), each source's (rows, sources, classes) part in the posterior, and the (rows,) exponent."""

    features: Any
    parts: Any
    exponent: Any


@dataclass(frozen=True, kw_only=True)
class JointTerm:
    """The `weights` and `biases` of each layer have the networks as their first axis.

    Attributes
    ----------
    descriptions
        For each source, the (states, features) description of its states, or None.
    expected
        What each source's presence counts for, so that the usual rows come to 1. A rule, which is silent by design,
        counts for nothing.
    folds
        The fold of the training rows that each network never saw.
    """

    descriptions: tuple[Any, ...]
    expected: Any
    folds: Any = None
    weights: tuple[Any, ...] = ()
    biases: tuple[Any, ...] = ()

    def inputs(self, reports: Reports, tempered: Any, heard: Any, class_shares: Any) -> JointInputs:
        """`tempered` has the (sources, rows, classes) log messages times their exponents."""
        xp = array_namespace(tempered)
        (sources, _, classes), counted = tempered.shape, xp.astype(heard, tempered.dtype)
        logits = xp.sum(tempered, axis=0)
        ratios = xp.exp(logits - xp.max(logits, axis=1, keepdims=True))
        ratios = ratios / xp.sum(ratios * class_shares, axis=1, keepdims=True)
        alone = xp.log(reports.probabilities / class_shares + _LEAST_RATIO) * (counted[..., None] / 2)
        features = [xp.reshape(xp.permute_dims(alone, (1, 0, 2)), (-1, sources * classes))]
        features += [xp.log(ratios + _LEAST_RATIO) / 2, 2 * ratios * class_shares]
        for source, description in enumerate(self.descriptions):
            if description is not None:
                features.append(reports.by_source[source].likelihoods(description) * counted[source, :, None])

        voices = xp.sum(counted, axis=0)
        disagreement = xp.max(logits, axis=1) - xp.sum(xp.max(tempered, axis=2), axis=0)
        agreement = xp.exp(disagreement / xp.where(voices > 1, voices - 1, 1.0))
        usual = xp.sum(self.expected[:, None] * counted, axis=0) + xp.astype(xp.all(self.expected == 0), voices.dtype)
        # A source by itself needs no joint term, unless the others are rules that saw the row and kept silent.
        company = voices + xp.astype(xp.any(self.expected == 0), voices.dtype)
        exponent = xp.where(company > 1, xp.where(usual < 1, usual**2, 1.0) * (1 + agreement) / 2, 0.0)
        parts = xp.permute_dims(xp.where(tempered > -8, tempered, -8.0), (1, 0, 2))
        return JointInputs(xp.concat(features, axis=1), parts, exponent)

    def log_message(self, inputs: JointInputs, folds: Any = None) -> Any:
        """Return the (rows, classes) message. A row with a fold meets only the network that never saw it."""
        xp, classes = array_namespace(inputs.features), inputs.parts.shape[2]
        if folds is None:
            values = xp.mean(self._outputs(inputs.features, slice(None)), axis=0)
        else:
            values = xp.zeros_like(inputs.features[:, :1] * self.biases[-1][0])
            for network, fold in enumerate(self.folds):
                values[folds == fold] = self._outputs(inputs.features[folds == fold], network)
        return values[:, :classes] + (values[:, None, classes:] @ inputs.parts)[:, 0, :]

    def _outputs(self, values: Any, networks: slice | int) -> Any:
        xp = array_namespace(values)
        for depth, (weights, biases) in enumerate(zip(self.weights, self.biases, strict=True)):
            inputs = xp.maximum(values, xp.zeros_like(self.expected[0])) if depth else values
            values = inputs @ weights[networks, ...] + biases[networks, ...]
        return values
