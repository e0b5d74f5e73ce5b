"""One row of a fusion, from its readings to its answer. pgmpy does all the combining."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, softmax

from consilience.core.batch import Batch
from consilience.core.numerics import Floats
from consilience.inference.exchange import to_pgmpy
from consilience.inference.reference import UNDERFLOW, Reference, normalised_row
from consilience.inference.tempering import Normalisation
from consilience.models.reference.messages import SmallNetwork, classifier_message, state_likelihoods, state_message
from consilience.models.reference.terms import PLAIN_TERMS, SourceInRow

if TYPE_CHECKING:
    from consilience.models.model import FittedModel


def message_network(model: "FittedModel") -> Any:
    """Return the model's network in pgmpy, with each leaf a plain copy of its parent, so that it takes a message."""
    network = model.network
    states, tables = list(network.states), list(network.tables)
    for leaf in model.leaves:
        states[leaf] = states[network.parents[leaf][0]]
        tables[leaf] = np.eye(len(states[leaf]))
    return to_pgmpy(replace(network, states=tuple(states), tables=tuple(tables)))


class PlainRow:
    """The answers for one `row` of a `batch`, on the model's `message_network`.

    `given` has the user's exponents by source, or NaN. `weights` scale the exponents, and a source with 0 is missing.
    """

    def __init__(
        self,
        model: "FittedModel",
        network: Any,
        batch: Batch,
        row: int,
        given: Floats,
        normalise: Normalisation | None,
        weights: Floats,
    ) -> None:
        self._model = model
        self._leaves = [model.network.names[leaf] for leaf in model.leaves]
        self._sources = list(model.sources.values())
        self._given = given
        names = {at: name for at, name in enumerate(model.sources) if name in batch.columns}
        self._readings = {at: batch.readings(name, slice(row, row + 1)) for at, name in names.items()}
        reports = {at: self._report(at) for at in self._readings if weights[at]}
        self._reports = {at: report for at, report in reports.items() if report is not None}
        self._presence = [self._presence_of(at) for at in range(len(self._sources))]
        self._alone = sum(self._presence) - max(self._presence) <= 0.05 * max(self._presence)
        nu = normalised_row({at: self._exponent(at) for at in self._reports}, normalise)
        self._nu = {at: nu[at] * weights[at] for at in self._reports}
        self._messages = {at: self._message(at, alone=self._alone) for at in self._reports}

        messages = {self._leaves[at]: message for at, message in self._messages.items()}
        exponents = {self._leaves[at]: exponent for at, exponent in self._nu.items()}
        self._without_terms = self._whole = Reference(network, messages, exponents)
        for term in model.terms:
            shares = model.trust.class_shares
            message, exponent = PLAIN_TERMS[term.name](term, list(map(self._for_terms, range(len(given)))), shares)
            if exponent > 0:
                messages = messages | {f"({term.name})": softmax(message + np.log(shares)) / shares}
                exponents = exponents | {f"({term.name})": exponent}
                self._whole = Reference(network, messages, exponents)
        self._scale = sum(np.log(message.max() or 1) for message in messages.values())
        self._sharpest = max([1, *exponents.values()])

    def underflows(self, log_likelihood: float) -> bool:
        """Tell whether evidence with this log-likelihood is too improbable for pgmpy's floats."""
        return bool(-np.inf < (log_likelihood - self._scale) * self._sharpest < UNDERFLOW)

    def log_likelihood(self) -> float:
        return self._whole.log_likelihood()

    def posterior(self) -> Floats:
        """Return the class's posterior. A row that rules out every class gets the prior."""
        posterior = self._whole.posterior(self._model.network.names[0])
        return self._model.prior if np.isnan(posterior).any() else posterior

    def allowing_for_unknown(self, posterior: Floats) -> Floats:
        """Spread evenly the chance, 0.2 at first, that the row is of no known class."""
        network = SmallNetwork(2)
        most_say = 0.0
        for at, readings in self._readings.items():
            if self._sources[at].recognises and (odds := self._sources[at].recognition(readings)[0][0]):
                say = min(self._model.trust.nu_alone[at] if np.isnan(self._given[at]) else self._given[at], 1)
                most_say = max(most_say, say)
                network.add_child(np.eye(2))
                network.observe(expit([-say * odds, say * odds]))
        if not most_say:
            return posterior
        unknown, known = network.message() * [0.2, 0.8]
        unknown = most_say * min(unknown / (unknown + known), 1 - 1e-4)
        return (1 - unknown) * posterior + unknown / len(posterior)

    def forward_and_fault(self, source: int) -> tuple[Floats, float]:
        """Return what the other sources predict for a source's states, and its `fault`. Both may be NaN."""
        trust = self._model.trust
        table = self._model.network.tables[self._model.leaves[source]]
        others = self._without_terms.forward(self._leaves[source])
        if source not in self._messages:
            return others @ table, 0.0
        message, rate = self._messages[source], trust.fault_rate[source]
        if source in self._model.dependent:
            unrelated = self._likelihoods(source) @ table.min(axis=0) if len(table) > 1 else rate
        else:
            allowance = trust.allowance[source] * (np.count_nonzero(list(self._nu.values())) > 1)
            unrelated = message @ (rate * trust.class_shares + (1 - rate) * allowance * trust.failure_shares)
        expected = others @ message
        return others @ table, min(unrelated / expected, 1) if expected > 0 else np.nan

    def _report(self, at: int) -> Any:
        source, readings = self._sources[at], self._readings[at]
        is_plain = source.follows_report("reference_report")
        report = source.reference_report(readings) if is_plain else source.report(readings)[0]
        return None if np.isnan(report).any() or np.any(report < 0) else report

    def _presence_of(self, at: int) -> float:
        trust = self._model.trust
        if at not in self._reports or not trust.nu_alone[at]:
            return 0.0
        return 1.0 if np.isnan(self._given[at]) else min(self._given[at] / (min(trust.nu_all[at], 1) or 1), 1)

    def _exponent(self, at: int) -> float:
        trust, presence = self._model.trust, self._presence
        if not np.isnan(self._given[at]):
            return self._given[at]
        if self._alone or not trust.nu_alone[at]:
            return trust.nu_alone[at]
        overlap = trust.overlap_spread[at] * (sum(presence) - presence[at]) / (len(presence) - 1)
        for other, share in zip(trust.overlap_with[at], trust.overlap[at], strict=True):
            overlap += share * presence[other]
        return 1 / (overlap / trust.nu_all[at] + (1 - overlap) / trust.nu_few[at])

    def _likelihoods(self, at: int) -> Floats:
        source, report = self._sources[at], self._reports[at]
        return report if source.states_ is None else state_likelihoods(report, len(source.states_), source.smoothing)

    def _message(self, at: int, *, alone: bool) -> Floats:
        message = classifier_message if self._sources[at].states_ is None else state_message
        return message(self._model, at, self._likelihoods(at), alone=alone)

    def _for_terms(self, at: int) -> SourceInRow:
        shares = self._model.trust.class_shares
        if at not in self._reports:
            return SourceInRow(0, shares, np.zeros(len(shares)), 0.0)
        by_itself = self._reports[at] if self._sources[at].states_ is None else self._message(at, alone=True)
        tempered = self._nu[at] * np.log(np.maximum(self._messages[at] / (self._messages[at] @ shares), 1e-12))
        return SourceInRow(self._reports[at], shares * by_itself / (shares @ by_itself), tempered, self._presence[at])
