"""One source's message to its parent in one row. Faults are nodes of a small network, which pgmpy sums out."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

from consilience.core.numerics import Floats
from consilience.inference.exchange import to_pgmpy
from consilience.inference.network import Network
from consilience.inference.reference import Reference

if TYPE_CHECKING:
    from consilience.models.model import FittedModel


class SmallNetwork:
    """A chain of nodes below a root with a uniform prior. Any node can be given soft evidence."""

    def __init__(self, states: int) -> None:
        self._parents: list[tuple[int, ...]] = [()]
        self._tables = [np.full(states, 1 / states)]
        self._likelihoods: dict[Hashable, Floats] = {}

    def add_child(self, table: Floats) -> None:
        self._parents.append((len(self._tables) - 1,))
        self._tables.append(table)

    def add_fault(self, rate: float, shares: Floats) -> None:
        """Add a fault indicator, and a node that copies the last node or, under a fault, is drawn from `shares`."""
        last = len(self._tables) - 1
        self._parents += [(), (last, last + 1)]
        copied = np.eye(len(shares))
        unrelated = np.tile(shares, (len(shares), 1))
        self._tables += [np.array([1 - rate, rate]), np.stack([copied, unrelated], axis=1)]

    def observe(self, likelihoods: Floats) -> None:
        self._likelihoods[len(self._tables) - 1] = likelihoods

    def message(self) -> Floats:
        """Return the probability of the evidence given each state of the root."""
        states = tuple(tuple(range(table.shape[-1])) for table in self._tables)
        network = Network(tuple(range(len(states))), states, tuple(self._parents), tuple(self._tables))
        reference = Reference(to_pgmpy(network), self._likelihoods, {})
        return np.nan_to_num(reference.posterior(0) / self._tables[0] * np.exp(reference.log_likelihood()))


def state_likelihoods(state: int, states: int, smoothing: float) -> Floats:
    """Return soft evidence that puts `1 - smoothing` on the reported state, and spreads the rest evenly."""
    if states == 1:
        return np.ones(1)
    return np.where(np.arange(states) == state, 1 - smoothing, smoothing / (states - 1))


def state_message(model: "FittedModel", source: int, likelihoods: Floats, *, alone: bool) -> Floats:
    """Return the message of a source that reports states.

    Its table already includes the faults seen in training. Unless it is the only source present, it may also be
    contaminated, and then reports on an unrelated row.
    """
    table = model.network.tables[model.leaves[source]]
    network = SmallNetwork(len(table))
    if model.trust.allowance[source] and not alone:
        network.add_fault(model.trust.allowance[source], model.trust.failure_shares)
    network.add_child(table)
    network.observe(likelihoods)
    return network.message()


def classifier_message(model: "FittedModel", source: int, likelihoods: Floats, *, alone: bool) -> Floats:
    trust = model.trust
    message = calibrated(model, source, likelihoods, trust.fault_rate[source], alone=alone)
    # Calibration scales the message to a mean of 1. The scale matters only to the log-likelihood.
    return message if trust.floor[source] + trust.allowance[source] else message * (likelihoods @ trust.class_shares)


def dependent_evidence(model: "FittedModel", source: int, likelihoods: Floats, *, alone: bool) -> Floats:
    """Return the evidence on a dependent source's own states. Faults seen in training are in its leaf's table."""
    if model.trust.is_classifier[source]:
        return calibrated(model, source, likelihoods, 0, alone=alone, own_states=not model.speaks_of_class(source))
    network = SmallNetwork(len(likelihoods))
    if model.trust.allowance[source] and not alone:
        network.add_fault(model.trust.allowance[source], model.subjects[source].failure_shares)
    network.observe(likelihoods)
    return network.message()


def calibrated(
    model: "FittedModel", source: int, likelihoods: Floats, fault_rate: float, *, alone: bool, own_states: bool = False
) -> Floats:
    """Return a classifier's message: the class passes through a fault node, the class shift, and contamination."""
    trust = model.trust
    shares, failure_shares, bias = trust.class_shares, trust.failure_shares, trust.bias[source]
    shift = (trust.class_shift_alone if alone else trust.class_shift)[source]
    if own_states:
        subject = model.subjects[source]
        shares, failure_shares, bias, shift = subject.shares, subject.failure_shares, subject.bias, shift[:0]
    posterior = likelihoods * shares / (likelihoods @ shares)
    sharpness = (trust.sharpness_alone if alone else trust.sharpness)[source]
    floored = posterior + trust.floor[source]
    sharpened = (floored / floored.max()) ** sharpness * np.exp(bias)
    network = SmallNetwork(len(shares))
    network.add_fault(fault_rate, shares)
    if shift.size:
        network.observe(np.exp((posterior - shares) @ shift))
    network.add_fault(0 if alone else trust.allowance[source], failure_shares)
    network.observe(sharpened / shares)
    message = network.message()
    return message / (message @ shares)
