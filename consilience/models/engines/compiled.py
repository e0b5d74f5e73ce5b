"""A fitted model's compiled network, and the conversion of reports into its evidence."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from consilience.core.batch import Batch
from consilience.core.exponents import Exponents
from consilience.core.numerics import MISSING, Array, Booleans, Floats, Integers, log_of
from consilience.inference.program import Observations, Program
from consilience.inference.schedule import Output, Port, smoothed
from consilience.inference.tempering import normalised
from consilience.models.engines.overrides import Overrides
from consilience.models.model import FittedModel
from consilience.models.trust.explanation import Sent, with_dependent
from consilience.models.trust.messages import LEAST_MESSAGE, allowed, evidence, exponents, log_messages, with_faults
from consilience.models.trust.parameters import TermInputs, is_revision
from consilience.models.trust.reports import KERNELS, MANY_CLASSES, Likelihoods, Report, Reports, States


class CompiledModel:
    """The compiled programs of a model. Port i of each program belongs to source i, and the last ports to the terms.

    The evidence of a classifier or a dependent source is computed row by row. For any other source it is computed once,
    here. The table of its leaf gets one column for each state with the contamination rate applied, for rows with other
    sources present. Those are followed by one column for each state without it, for rows with only that source.
    """

    def __init__(self, model: FittedModel) -> None:
        self.model = model
        trust = model.trust
        tables = list(model.network.tables)
        states = list(model.network.states)
        ports = []
        self._alone_offsets = np.zeros(len(model.leaves), dtype=np.int64)
        for at, (leaf, source) in enumerate(zip(model.leaves, model.sources.values(), strict=True)):
            is_soft = bool(trust.is_classifier[at]) or at in model.dependent
            if is_soft or not trust.allowance[at]:
                ports.append(Port(leaf, is_soft, source.smoothing))
                continue
            alone = smoothed(tables[leaf], source.smoothing)
            self._alone_offsets[at] = len(states[leaf])
            # The last columns are the declared table, from which a forward message is read.
            blocks = [
                allowed(alone.T, trust.allowance[at], trust.failure_shares).T,
                alone,
                *([tables[leaf]] if source.smoothing else []),
            ]
            tables[leaf] = np.hstack(blocks)
            states[leaf] = tuple(range(tables[leaf].shape[1]))
            ports.append(Port(leaf))
        ports += [Port(model.network.numbers[f"({term.name})"], soft=True) for term in model.terms]
        # The terms run one after another, so only the widest counts. They have high fixed costs, so their width is
        # halved to make the chunks longer.
        self.terms_width = max((term.width for term in model.terms), default=0) // 2
        self._network = replace(model.network, states=tuple(states), tables=tuple(tables))
        self.ports = tuple(ports)
        self._programs: dict[tuple[Output, ...], Program] = {}
        self.posterior = self.program([Output("posterior", 0)])
        self._scored = [at for at in np.flatnonzero(trust.is_classifier).tolist() if at not in model.dependent]
        self._calibrated = [at for at in self._scored if trust.floor[at] + trust.allowance[at] > 0]
        self._soft = [at for at in range(len(model.sources)) if ports[at].soft]
        self._calibration = trust.take(self._calibrated)
        self._depends_on_presence = bool(
            self._calibrated or trust.allowance.any() or (trust.nu_all != trust.nu_alone).any()
        )

    def program(self, outputs: list[Output], prior: Floats | None = None) -> Program:
        """Return the program for these `outputs`. It is cached, unless a `prior` replaces the fitted one."""
        if prior is not None:
            network = replace(self._network, tables=(prior, *self._network.tables[1:]))
            return Program(network, self.ports, tuple(outputs))
        if tuple(outputs) not in self._programs:
            self._programs[tuple(outputs)] = Program(self._network, self.ports, tuple(outputs))
        return self._programs[tuple(outputs)]

    def forwards(self, prior: Floats | None = None) -> Program:
        """Return the program that gives the forward message into each source's leaf."""
        return self.program([Output("forward", leaf) for leaf in self.model.leaves], prior)

    @cached_property
    def _state_messages(self) -> tuple[Floats, Integers]:
        """One table of the log messages of all discrete sources, by code, and the row at which each source starts."""
        tables = [
            np.empty((0, len(self.model.classes)))
            if port.soft
            else smoothed(self._network.tables[port.node], port.smoothing).T
            for port in self.ports[: len(self.model.sources)]
        ]
        return log_of(np.vstack(tables)), np.cumsum([0, *map(len, tables[:-1])], dtype=np.int32)

    def sent(self, observed: Observations, nu: Floats, log_prior: Floats) -> Sent:
        """Return the sources' messages about the class. The entries of dependent sources are meaningless."""
        table, starts = self._state_messages
        rows = observed.codes.shape[1]
        chosen = observed.codes[: len(starts)] + starts[:, None]
        if scored := self._scored:
            messages = np.empty((len(table) + rows * len(scored), len(log_prior)))
            messages[: len(table)] = table
            backwards = self.program([Output("backward", self.ports[position].node) for position in scored])
            backwards.run(observed, None, messages[len(table) :].reshape(rows, -1))
            table, chosen[scored] = messages, np.arange(len(table), len(messages)).reshape(rows, -1).T
        return Sent(table, observed.codes[: len(starts)].T >= 0, nu[: len(starts)].T, log_prior, chosen.T)

    def sent_with_dependent(self, observed: Observations, nu: Floats, log_prior: Floats) -> tuple[Sent, dict[int, Any]]:
        """Return all sources' messages about the class, and the fault probability of each dependent source."""
        sent, dependent = self.sent(observed, nu, log_prior), self.model.parameters.dependent
        if dependent is None or sent.chosen is None:
            return sent, {}
        # The last message is flat, and stands in for a missing one.
        table = np.vstack([sent.messages, np.zeros(len(log_prior))])
        messages = table[np.where(sent.present, sent.chosen, -1).clip(max=len(table) - 1)]
        evidence = [observed.likelihoods[:, self.posterior.spans[port]] for port in dependent.sources]
        return with_dependent(Sent(messages, sent.present, sent.nu, log_prior), dependent, evidence)

    def predicted(self, forwards: Program, out: Floats) -> list[Floats]:
        """Split the answer of `forwards` into what the other sources predict for each source."""
        states = self.model.network.shape(self.model.leaves)
        parts = [out[:, columns][:, -count:] for columns, count in zip(forwards.columns, states, strict=True)]
        return [part / part.sum(axis=1, keepdims=True) for part in parts]

    def observe(
        self, batch: Batch, rows: slice, overrides: Overrides, given: Exponents | None
    ) -> tuple[Observations, Floats]:
        """Return the evidence and the exponents of one chunk. `given` has the parsed exponents of the `overrides`."""
        model = self.model
        weighted = overrides.weighted
        names = list(model.sources)
        observed = self.posterior.blank(rows.stop - rows.start)
        reports = weighted.kept(rows) if weighted else [model.report(at, n, batch, rows) for at, n in enumerate(names)]
        for port, report in enumerate(reports):
            if port in model.dependent:
                observed.codes[port] = np.where(report.present, 0, MISSING)
            elif isinstance(report, Likelihoods):
                observed.likelihoods[:, self.posterior.spans[port]] = report.values
                observed.codes[port] = MISSING * np.isnan(report.values[:, 0])
            else:
                observed.codes[port] = report.values
        present = observed.codes[: len(names)] >= 0
        nu = model.trust.nu_alone[:, None].copy()
        presence = present if nu.all() else present & (nu > 0)
        if given is not None:
            # A down-weighted source counts as partly present, both for the other sources' exponents and for the terms.
            usual = np.where(model.trust.nu_all > 0, np.minimum(model.trust.nu_all, 1), 1)[:, None]
            presence = presence * np.minimum(given.over(usual, names, rows) / usual, 1)
        if self._depends_on_presence or model.terms or model.dependent:
            nu, alone = self._calibrate(Observations(observed.codes[: len(names)], observed.likelihoods), presence)
        nu = nu if given is None else given.over(nu, names, rows)
        nu = nu if overrides.normalise is None else normalised(nu, present, overrides.normalise)
        nu = nu if weighted is None else nu * weighted.weights[:, rows]
        if dependent := model.parameters.dependent:
            for port, leaf in zip(dependent.sources, dependent.leaves, strict=True):
                observed.likelihoods[:, self.posterior.spans[port]] = leaf.evidence(reports[port], alone)
        if not model.terms:
            return observed, nu
        nu = np.concatenate([nu * present, np.zeros((len(model.terms), len(alone)))])
        if overrides.terms:
            self._observe_terms(observed, nu, reports, presence, alone, model.numbers(batch, rows))
        return observed, nu

    def _observe_terms(
        self,
        observed: Observations,
        nu: Floats,
        by_source: list[Report],
        presence: Array,
        alone: Booleans,
        numbers: Any,
    ) -> None:
        """Write the evidence and the exponent of each term's leaf, from the sources' reports and exponents."""
        shares = self.model.trust.class_shares
        posteriors, tempered = self._sent_to_terms(observed, by_source, nu[: len(by_source)], alone)
        present = observed.codes[: len(by_source)] >= 0
        reports = Reports(by_source=tuple(by_source), probabilities=posteriors, present=present, numbers=numbers)
        inputs = TermInputs(reports, tempered, presence.astype(float), shares)
        if (dependent := self.model.parameters.dependent) and any(map(is_revision, self.model.terms)):
            own = [observed.likelihoods[:, self.posterior.spans[port]] for port in dependent.sources]
            inputs = inputs._replace(earlier=dependent.beyond_product(own, nu, inputs.tempered))
        for port, term in enumerate(self.model.terms, start=len(by_source)):
            message, nu[port] = term.message(inputs)
            inputs = inputs._replace(earlier=inputs.earlier + nu[port, :, None] * message)
            ratios = np.exp(message.T - message.T.max(axis=0))
            observed.likelihoods[:, self.posterior.spans[port]] = (ratios / (shares @ ratios)).T
            observed.codes[port] = np.where(nu[port] > 0, 0, MISSING)

    @cached_property
    def _exponents_with_all(self) -> tuple[Floats, Booleans]:
        """The exponents of a row in which every source is present, and whether that is only one source."""
        return exponents(self.model.trust, np.ones((len(self.model.sources), 1), bool))

    @cached_property
    def _by_state(self) -> tuple[Floats, Floats, Integers]:
        """The posterior and the log message for each code of each discrete source, and where each source starts.

        The first two are (classes, codes). The column just before a source's start is that of a missing report.
        """
        trust, tables = self.model.trust, self.model.parameters.tables
        posteriors, messages = [], []
        for at, (table, offset) in enumerate(zip(tables, self._alone_offsets, strict=True)):
            table = trust.class_shares[None] if self.ports[at].soft else table
            codes = np.arange(-1, len(table) + offset)
            each = Reports.of([States(np.where(codes < 0, codes, codes % len(table)))], [table], trust.class_shares)
            posteriors.append(each.probabilities[0])
            messages.append(log_messages(trust.take([at]), each.probabilities, codes >= len(table))[0])
        starts = np.cumsum([1, *map(len, posteriors[:-1])])
        return np.concatenate(posteriors).T.copy(), np.concatenate(messages).T.copy(), starts[:, None]

    def _sent_to_terms(
        self, observed: Observations, by_source: list[Report], nu: Floats, alone: Booleans
    ) -> tuple[Floats, Floats]:
        """Return each source's own posterior and its tempered log message, reusing the calibrated evidence."""
        trust, tables, spans = self.model.trust, self.model.parameters.tables, self.posterior.spans
        classes = len(trust.class_shares)
        suits_kernel = classes >= MANY_CLASSES and len(self._calibrated) == len(by_source)
        if suits_kernel and (kernels := KERNELS.for_work(nu.size * classes)):
            tempered = kernels.tempered_messages(observed.likelihoods, classes, nu, trust.fault_rate, LEAST_MESSAGE)
            return Reports.of(by_source, tables, trust.class_shares).probabilities, tempered
        *by_state, starts = self._by_state
        chosen = observed.codes[: len(by_source)] + starts
        posteriors, messages = (table.take(chosen, axis=1, mode="clip").transpose(1, 2, 0) for table in by_state)
        if soft := self._soft:
            own = Reports.of([by_source[at] for at in soft], [tables[at] for at in soft], trust.class_shares)
            posteriors[soft] = own.probabilities
        if soft and soft == self._calibrated:
            calibrated = np.array([observed.likelihoods[:, spans[port]].T for port in soft])
            calibrated = np.where(own.present[:, None], calibrated, 1.0).mT
            messages[soft] = with_faults(calibrated, trust.fault_rate[soft], LEAST_MESSAGE)
        elif soft:
            messages[soft] = log_messages(trust.take(soft), own.probabilities, alone)
        return posteriors, nu[..., None] * messages

    def _calibrate(self, observed: Observations, presence: Array) -> tuple[Floats, Booleans]:
        """Turn reports into evidence, in place. Return the exponents, and mark the rows that have only one source."""
        trust, spans = self.model.trust, self.posterior.spans
        is_boolean = presence.dtype == bool
        # The factors are the numbers of passes that NumPy would make over each array.
        kernels = KERNELS.for_work(8 * observed.codes.size + 4 * observed.likelihoods.size)
        if is_boolean and presence.all():
            nu, alone = self._exponents_with_all[0], self._exponents_with_all[1].repeat(presence.shape[1])
        else:
            nu, alone = (kernels.exponents if kernels and is_boolean else exponents)(trust, presence)
        if alone.any():
            observed.codes[:, alone] += self._alone_offsets[:, None] * (observed.codes[:, alone] >= 0)
        if kernels:
            for port in self._calibrated:
                kernels.calibrate(trust, port, observed.likelihoods, spans[port].start, alone)
        elif ports := self._calibrated:
            given = Likelihoods(np.concatenate([observed.likelihoods[:, spans[port]] for port in ports]))
            posteriors = Reports.of([given], [None], trust.class_shares).probabilities
            posteriors = posteriors.reshape(len(ports), len(alone), len(trust.class_shares))
            for port, own in zip(ports, evidence(self._calibration, posteriors, alone), strict=True):
                observed.likelihoods[:, spans[port]] = own
        return nu, alone

    def vectors(self, observed: Observations, position: int) -> Floats:
        """Write out the evidence of one source as a likelihood for each state of its declared leaf, or NaN."""
        model = self.model
        codes = observed.codes[position]
        if self.ports[position].soft:
            vectors = observed.likelihoods[:, self.posterior.spans[position]]
        else:
            table, source = model.network.tables[model.leaves[position]], [*model.sources.values()][position]
            states = table.shape[1]
            vectors = smoothed((codes[:, None] % states == np.arange(states)).astype(float), source.smoothing)
            if self._alone_offsets[position]:
                allowance = np.where(codes < states, model.trust.allowance[position], 0)[:, None]
                unrelated = vectors @ (model.trust.failure_shares @ table)
                vectors = (1 - allowance) * vectors + allowance * unrelated[:, None]
        return np.where(codes[:, None] >= 0, vectors, np.nan)
