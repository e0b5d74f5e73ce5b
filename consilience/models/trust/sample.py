"""Held-out reports of every kind in one form, and the fusion's formula on them, for learning and for diagnosis."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.special import log_softmax

from consilience.core.kernels import kernel, log, total_of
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
    probabilities, present = (
        np.empty((len(soft), len(labels), len(mix))),
        np.empty((len(soft), len(labels)), dtype=bool),
    )
    for source, own in enumerate(likelihoods):
        _posteriors(np.ascontiguousarray(own), mix, probabilities[source], present[source])
    return Sample(probabilities, present, soft, mix, labels, weights)


@kernel
def _posteriors(likelihoods: Floats, mix: Floats, out: Floats, present: Booleans) -> None:
    for row in range(len(out)):
        for label in range(len(mix)):
            out[row, label] = likelihoods[row, label] * mix[label]
        total = total_of(out[row])
        present[row], scale = not np.isnan(total), 1 / total
        for label in range(len(mix)):
            out[row, label] = out[row, label] * scale if total > 0 else mix[label]


@kernel
def _faulty_logs(evidence: Floats, fault_rate: float) -> None:
    for at in range(len(evidence)):
        evidence[at] = log(max(evidence[at] + fault_rate * (1 - evidence[at]), LEAST_MESSAGE))


class Replay:
    """The messages that a `Trust` makes of a sample, to be fused with any choice of sources."""

    def __init__(self, sample: Sample, trust: Trust) -> None:
        self.sample, self.trust = sample, trust
        self._together: Sequence[Floats] = ()

    @cached_property
    def _alone(self) -> Floats:
        return self._log_messages(alone=True)[0]

    def _log_messages(self, *, alone: bool, versions: int = 1) -> Floats:
        """Return the messages with the allowance and, if two `versions` are asked for, without it."""
        sample, trust = self.sample, self.trust
        messages = np.empty((versions, *sample.probabilities.shape))
        np.multiply(sample.probabilities, 1 / sample.mix, out=messages[0])
        for source, own in enumerate(messages.swapaxes(0, 1)):
            trust.calibrate(source, own[0], 0, np.full(own.shape[1], alone), *own[1:])
            for version in own:
                _faulty_logs(version.ravel(), trust.fault_rate[source] * sample.soft[source])
        return messages

    def exponents(self, present: Booleans) -> tuple[Floats, Booleans]:
        """Return the exponents, which are 0 where not `present`, and the rows in which at most one source is heard."""
        heard = present & (self.trust.nu_alone > 0)[:, None]
        alone = are_alone(heard)
        return self.trust.exponents(heard, alone) * heard, alone

    def sent(self, present: Booleans, *, allowance: bool = True) -> tuple[Floats, Floats]:
        """Return the (sources, rows, classes) log messages, and the exponents."""
        nu, alone = self.exponents(present)
        versions = 1 if allowance else 2
        if len(self._together) < versions:
            self._together = list(self._log_messages(alone=False, versions=versions))
        messages = self._together[versions - 1]
        return np.where(alone[:, None], self._alone, messages) if alone.any() else messages, nu

    def log_posterior(self, present: Booleans, prior: Floats) -> Floats:
        messages, nu = self.sent(present)
        log_prior = np.log(np.maximum(prior, LEAST_MESSAGE))
        return log_softmax(log_prior + np.einsum("sr,srk->rk", nu, messages), axis=1)
