"""Held-out reports of every kind in one form, and the fusion's formula on them, for learning and for diagnosis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax

from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.models.trust.model import Trust, are_alone

# Learning needs finite logarithms, so a message that rules a class out is raised to this.
LEAST_MESSAGE = 1e-12


@dataclass(frozen=True)
class Sample:
    """Rows of reports, as each source's own posterior under `mix`.

    Attributes
    ----------
    probabilities : (sources, rows, classes) array
        `mix` where the source is missing.
    present : (sources, rows) boolean array
    soft : (sources,) boolean array
        Whether the source is a classifier. The probabilities of any other come from its table, faults included.
    labels, weights : (rows,) arrays
    """

    probabilities: Floats
    present: Booleans
    soft: Booleans
    mix: Floats
    labels: Integers
    weights: Floats

    def take(self, rows: Array) -> Self:
        probabilities, present = self.probabilities[:, rows], self.present[:, rows]
        return type(self)(probabilities, present, self.soft, self.mix, self.labels[rows], self.weights[rows])


def sample_of(likelihoods: Sequence[Floats], soft: Booleans, mix: Floats, labels: Integers, weights: Floats) -> Sample:
    """Make a sample from each source's (rows, classes) likelihoods, which are NaN where it is missing."""
    joint = np.array(likelihoods) * mix
    totals = joint.sum(axis=2, keepdims=True)
    probabilities = np.divide(joint, totals, out=np.broadcast_to(mix, joint.shape).copy(), where=totals > 0)
    return Sample(probabilities, ~np.isnan(totals[..., 0]), soft, mix, labels, weights)


class Replay:
    """The messages that a `Trust` makes of a sample, to be fused with any choice of sources."""

    def __init__(self, sample: Sample, trust: Trust) -> None:
        self.trust = trust
        self._alone, self._together = (self._log_messages(sample, alone=alone) for alone in (True, False))

    def _log_messages(self, sample: Sample, *, alone: bool) -> Floats:
        trust, messages = self.trust, sample.probabilities / sample.mix
        for source, message in enumerate(messages):
            trust.calibrate(source, message, 0, np.full(len(message), alone))
            if sample.soft[source]:
                message += trust.fault_rate[source] * (1 - message)
        return np.log(np.maximum(messages, LEAST_MESSAGE))

    def sent(self, present: Booleans) -> tuple[Floats, Floats]:
        """Return the (sources, rows, classes) log messages, and the exponents, which are 0 where not `present`."""
        heard = present & (self.trust.nu_alone > 0)[:, None]
        alone = are_alone(heard)
        messages = np.where(alone[:, None], self._alone, self._together) if alone.any() else self._together
        return messages, self.trust.exponents(heard, alone) * heard

    def log_posterior(self, present: Booleans, prior: Floats) -> Floats:
        messages, nu = self.sent(present)
        log_prior = np.log(np.maximum(prior, LEAST_MESSAGE))
        return log_softmax(log_prior + np.einsum("sr,srk->rk", nu, messages), axis=1)
