"""One row of a fusion, from its readings to its answer. pgmpy does all the combining."""

from collections.abc import Hashable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, softmax

from consilience.core.batch import Batch
from consilience.core.numerics import Floats
from consilience.inference.exchange import to_pgmpy
from consilience.inference.network import Network
from consilience.inference.reference import UNDERFLOW, Reference, normalised_row
from consilience.inference.tempering import Normalisation
from consilience.models.reference.messages import (
    SmallNetwork,
    calibrated,
    classifier_message,
    dependent_evidence,
    state_likelihoods,
    state_message,
)
from consilience.models.reference.terms import PLAIN_TERMS, SourceInRow, covariance_hypotheses

if TYPE_CHECKING:
    from consilience.models.model import FittedModel


def message_network(model: "FittedModel", network: Network | None = None) -> Any:
    """Return the declared network in pgmpy. Each leaf copies its parents, so that a message can be its evidence."""
    network = network or model.declared or model.network
    states, tables = list(network.states), list(network.tables)
    for leaf in (network.numbers[model.network.names[leaf]] for leaf in model.leaves):
        states[leaf] = tuple(range(network.size(network.parents[leaf])))
        tables[leaf] = np.eye(len(states[leaf])).reshape(*network.shape(network.parents[leaf]), -1)
    return to_pgmpy(replace(network, states=tuple(states), tables=tuple(tables)))


class PlainRow:
    """The reference answers for one `row` of a `batch`, on the model's `message_network`.

    `given` has the user's exponent for each source, or NaN. `weights` scale the exponents, and a weight of 0 makes a
    source missing.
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
        shares = model.trust.class_shares
        earlier = np.zeros(len(shares))
        self._fault_free = np.ones(len(given))
        if model.dependent and model.terms:
            product = np.sum([self._for_terms(at).tempered for at in range(len(given))], axis=0)
            earlier = np.log(self.posterior() / model.prior + 1e-300) - product
        for term in model.terms:
            in_row = list(map(self._for_terms, range(len(given))))
            message, exponent = PLAIN_TERMS[term.name](term, in_row, shares, earlier)
            earlier = earlier + exponent * message
            self._fault_free *= 1 - covariance_hypotheses(term, in_row).faults if term.name == "covariance" else 1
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

    def marginal(self, node: Hashable) -> Floats:
        return self._whole.posterior(node)

    def allowing_for_unknown(self, posterior: Floats) -> Floats:
        """Spread the probability of an unknown class, whose prior is 0.2, evenly over the classes."""
        network = SmallNetwork(2)
        largest = 0.0
        for at, readings in self._readings.items():
            if self._sources[at].recognises and (odds := self._sources[at].recognition(readings)[0][0]):
                exponent = min(self._model.trust.nu_alone[at] if np.isnan(self._given[at]) else self._given[at], 1)
                largest = max(largest, exponent)
                network.add_child(np.eye(2))
                network.observe(expit([-exponent * odds, exponent * odds]))
        if not largest:
            return posterior
        unknown, known = network.message() * [0.2, 0.8]
        unknown = largest * min(unknown / (unknown + known), 1 - 1e-4)
        return (1 - unknown) * posterior + unknown / len(posterior)

    def forward_and_fault(self, source: int) -> tuple[Floats, float]:
        """Return what the other sources predict for a source's states, and its `fault`. Both may be NaN."""
        trust = self._model.trust
        table = self._model.network.tables[self._model.leaves[source]]
        others = self._without_terms.forward(self._leaves[source])
        forward = others @ table.reshape(len(others), -1)
        if source not in self._messages:
            return forward, 0.0
        message, rate = self._messages[source], trust.fault_rate[source]
        allowance = trust.allowance[source] * (np.count_nonzero(list(self._nu.values())) > 1)
        if source in self._model.dependent:
            # The faults are the part of the table that does not depend on the parents.
            floor = table.reshape(len(others), -1).min(axis=0) * (rate if len(others) == 1 else 1)
            evidence = dependent_evidence(self._model, source, self._likelihoods(source), alone=self._alone)
            failing = allowance and allowance * evidence @ self._model.subjects[source].failure_shares
            unrelated = floor @ evidence + (1 - floor.sum()) * failing
        else:
            unrelated = message @ (rate * trust.class_shares + (1 - rate) * allowance * trust.failure_shares)
        expected = others @ message
        return forward, 1 - (1 - min(unrelated / expected, 1)) * self._fault_free[source] if expected > 0 else np.nan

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
        if at in self._model.dependent:
            table = self._model.network.tables[self._model.leaves[at]]
            return (table @ dependent_evidence(self._model, at, self._likelihoods(at), alone=alone)).ravel()
        message = classifier_message if self._sources[at].states_ is None else state_message
        return message(self._model, at, self._likelihoods(at), alone=alone)

    def _for_terms(self, at: int) -> SourceInRow:
        """Describe a source as the terms see it: by its own message about the class, ignoring the other sources."""
        model, shares = self._model, self._model.trust.class_shares
        if at not in self._reports:
            return SourceInRow(0, shares, np.zeros(len(shares)), 0.0)
        numbers = self._sources[at].numbers(self._readings[at]) if at in model.numeric else None
        if self._sources[at].states_ is None and model.speaks_of_class(at):
            likelihoods = self._reports[at]
        else:
            message = (model.network.tables[model.leaves[at]] @ self._likelihoods(at)).ravel()
            flat = replace(model.network, tables=(np.full(len(shares), 1 / len(shares)), *model.network.tables[1:]))
            likelihoods = Reference(message_network(model, flat), {self._leaves[at]: message}, {}).posterior(
                flat.names[0]
            )
        rate = model.trust.fault_rate[at] * model.trust.is_classifier[at]
        message = calibrated(model, at, likelihoods, rate, alone=self._alone)
        tempered = self._nu[at] * np.log(np.maximum(message, 1e-12))
        posterior = shares * likelihoods / (shares @ likelihoods)
        return SourceInRow(self._reports[at], posterior, tempered, self._presence[at], numbers)
