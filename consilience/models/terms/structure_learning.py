"""Learn a fusion whose network was declared: its tables, and the trust in its dependent sources."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

from consilience.core.numerics import Array, Floats
from consilience.inference.network import Network
from consilience.models.constants import RARE_SHARE, USUAL_FAULT_RATE
from consilience.models.data.settings import Settings
from consilience.models.learning.fitting import learn, with_terms
from consilience.models.learning.state import TrainingState
from consilience.models.learning.trust import RESCALING_SD, learn_trust
from consilience.models.model import CLASS_NODE, FittedModel
from consilience.models.sources.base import Source
from consilience.models.sources.tables import with_faults
from consilience.models.terms.rooting import rooted
from consilience.models.terms.structure import Skeleton
from consilience.models.terms.structure_tables import NodeEvidence, Prior, learn_tables, towards, towards_faults
from consilience.models.trust.dependence import Subject
from consilience.models.trust.messages import LEAST_MESSAGE, Messages, evidence
from consilience.models.trust.parameters import HeldOut, Term, Trust
from consilience.models.trust.reports import Reports

# The tables and the calibration of classifiers of other nodes are learned in turn, this many times.
_ROUNDS = 3


def learn_structure(
    state: TrainingState,
    sources: Mapping[str, Source],
    classes: Array,
    prior: Floats | None,
    skeleton: Skeleton,
    terms: Sequence[type[Term]],
) -> tuple[FittedModel, TrainingState]:
    """Return the model, and the state with its new projections. Without a `prior`, the network has its own.

    First the sources are learned as in the naive model. The network's tables are learned from their calibrated
    reports. Then the trust in the dependent sources is refined on the labelled rows. Last, any of the `terms` may add
    what the network leaves out.
    """
    naive = learn(state, sources, classes, state.class_shares, may_fall_back=False)
    learner = _TableLearner(naive, state, skeleton)
    network = learner.tables(skeleton.network, first=True)
    for _ in range(_ROUNDS if learner.calibrations else 0):
        learner.calibrate(network)
        network = learner.tables(network, first=False)
    model = learner.model(naive, network, None)
    if state.projections:
        state = replace(state, projections={at: model.parameters.tables[at] for at in state.projections})
        naive = learn(state, sources, classes, state.class_shares, may_fall_back=False)
    as_trained = learner.model(naive, network, state.class_shares)
    reports = state.held_out(state.rows.bounded(state.settings.seed)).labelled()
    with threadpool_limits(1, "blas"):
        as_trained = replace(as_trained, trust=_refined(as_trained, state.settings, reports))
        held_out = HeldOut(
            as_trained.parameters,
            reports,
            list(sources.values()),
            classes.tolist(),
            state.settings,
            state.imputed and state.imputed.pool,
        )
        fitted_terms = with_terms(held_out, terms).terms
    model = replace(learner.model(naive, network, prior), trust=as_trained.trust)
    return reduce(FittedModel.with_term, fitted_terms, model), state


class _TableLearner:
    """Holds the evidence of the training rows, and the `calibrations` of the classifiers of other nodes."""

    def __init__(self, naive: FittedModel, state: TrainingState, skeleton: Skeleton) -> None:
        self._state, self._kept, self._trust = state, skeleton.kept, naive.trust
        self._sources = list(naive.sources.values())
        numbers = skeleton.network.numbers
        self._nodes = {at: numbers[name] for at, name in enumerate(naive.sources) if name in numbers}
        self._class = numbers[CLASS_NODE]
        # Where a row has no label, the sources outside the network give soft evidence on its class.
        self._label: Array = state.rows.labels
        if (self._label < 0).any() and len(self._nodes) < len(self._sources):
            reports = Reports.of(state.rows.reports, self._tables_of(naive), state.class_shares)
            apart = reports.present & ~np.isin(np.arange(len(self._sources)), list(self._nodes))[:, None]
            likelihoods = np.exp(Messages(naive.parameters, reports).log_posterior(apart)) / state.class_shares
            self._label = np.where(self._label[:, None] >= 0, np.eye(len(naive.classes))[self._label], likelihoods)
        self.calibrations = {at: self._plain(at) for at in state.projections}

    def _tables_of(self, naive: FittedModel) -> list[Any]:
        return [self._state.projections.get(at, table) for at, table in enumerate(naive.parameters.tables)]

    def _plain(self, source: int) -> Trust:
        shares = getattr(self._sources[source], "prior_", self._state.projections[source] @ self._state.class_shares)
        rate = np.nan_to_num(self._state.settings.fault_rate[[source]], nan=USUAL_FAULT_RATE)
        return Trust.plain(np.maximum(shares, LEAST_MESSAGE), np.ones(1, dtype=bool), np.ones(1), rate)

    def _own_trust(self, source: int) -> Trust:
        return self.calibrations[source] if source in self.calibrations else self._trust.take([source])

    def _reports(self, source: int) -> Reports:
        return Reports.of([self._state.rows.reports[source]], [None], self._own_trust(source).class_shares)

    def _evidence(self, network: Network) -> NodeEvidence:
        rows = self._state.rows
        by_node = {self._class: self._label}
        for source, node in self._nodes.items():
            by_node[node] = rows.reports[source].values
            if self._trust.is_classifier[source]:
                trust, reports = self._own_trust(source), self._reports(source)
                ratios = evidence(trust, reports.probabilities, np.ones(len(rows.labels), dtype=bool))[0]
                # A learned table holds the source's faults. A declared one has them in its report's leaf.
                rate = trust.fault_rate[0] * (network.names[node] in self._kept)
                by_node[node] = np.where(reports.present[0, :, None], (1 - rate) * ratios + rate, np.nan)
        return NodeEvidence(by_node, rows.stands_for)

    def tables(self, network: Network, *, first: bool) -> Network:
        """Learn the tables that are not kept. The `first` time, a source's starts from its naive one."""
        tables, priors = list(network.tables), dict[int, Prior]()
        sources = {node: source for source, node in self._nodes.items()}
        for node, name in enumerate(network.names):
            if name in self._kept:
                continue
            start, prior = tables[node], lambda _: 1.0
            if node in sources:
                start, prior = self._source_table(network, node, sources[node])
            elif node == self._class:
                start = self._state.class_shares
            is_fixed = prior is None or (node == self._class and not network.parents[node])
            if first or is_fixed:
                tables[node] = np.broadcast_to(start, tables[node].shape)
            if not is_fixed:
                priors[node] = prior
        network = replace(network, tables=tuple(tables))
        return learn_tables(network, self._evidence(network), priors, self._state.settings.seed if first else None)

    def _source_table(self, network: Network, node: int, source: int) -> tuple[Floats, Any]:
        """Return where a source's table starts, and its prior, or None if its fault rate settles it."""
        state, parents = self._state, network.parents[node]
        along_subject = (-1, *[1] * (len(parents) - 1), network.sizes[node])
        if self._trust.is_classifier[source]:
            trust = self._own_trust(source)
            table = with_faults(np.eye(len(trust.class_shares)), trust.fault_rate[0], trust.class_shares)
            return table.reshape(along_subject), towards_faults(trust.class_shares) if len(parents) > 1 else None
        pattern = state.frequencies(source)
        start = pattern = (
            pattern.reshape(along_subject) if parents[:1] == (self._class,) else state.class_shares @ pattern
        )
        if parents and parents[0] != self._class:
            # A source that names the states of its parent is taken to be right more often than not.
            names = np.array([[own == other for own in network.states[node]] for other in network.states[parents[0]]])
            if names.any(axis=0).all():
                start = pattern = ((names + pattern) / (names.sum(axis=1, keepdims=True) + 1)).reshape(along_subject)
        given = state.priors[source].pseudo_count
        return start, towards(pattern) if given is None else lambda _: given

    def calibrate(self, network: Network) -> None:
        """Calibrate each classifier of another node, on a copy of each row for each state that the node may have."""
        rows, settings = self._state.rows, self._state.settings
        node_evidence = self._evidence(network)
        for source in self.calibrations:
            node = self._nodes[source]
            subject = node if network.names[node] in self._kept else network.parents[node][0]
            weights = node_evidence.posterior(network, subject) * (rows.stands_for * (rows.labels >= 0))[:, None]
            row, labels = np.nonzero(weights > RARE_SHARE * weights.sum(axis=1, keepdims=True))
            reports = replace(self._reports(source).take(row), labels=labels, weights=weights[row, labels])
            own = replace(
                settings, nu=np.ones(1), fault_rate=settings.fault_rate[[source]], order=np.zeros(1, dtype=int)
            )
            no_shift: dict[str, Any] = dict.fromkeys(("class_shift", "class_shift_alone"), np.zeros((1, 0, 0)))
            self.calibrations[source] = replace(learn_trust(reports, own, self._plain(source)), **no_shift)

    def model(self, naive: FittedModel, network: Network, prior: Floats | None) -> FittedModel:
        """Put the learned `network` and the other sources of the `naive` model together."""
        settings, trust, subjects = self._state.settings, naive.trust, {}
        arrays = {name: getattr(trust, name).copy() for name in ("floor", "sharpness", "sharpness_alone", "fault_rate")}
        nodes = [
            (network.names[n], network.states[n], network.parents[n], network.tables[n])
            for n in range(len(network.names))
        ]
        for source, name in enumerate(naive.sources):
            node = self._nodes.get(source)
            if node is None:
                nodes.append((name, naive.network.states[1 + source], (self._class,), naive.network.tables[1 + source]))
                continue
            subjects[source] = subject = self._subject(naive, source)
            if source in self.calibrations:
                own = self.calibrations[source]
                arrays["sharpness"][source] *= own.sharpness[0] / arrays["sharpness_alone"][source]
                for part in ("floor", "sharpness_alone", "fault_rate"):
                    arrays[part][source] = getattr(own, part)[0]
            is_kept, given = name in self._kept, settings.fault_rate[source]
            rate = np.nan_to_num(given, nan=USUAL_FAULT_RATE)
            if trust.is_classifier[source]:
                rate = arrays["fault_rate"][source] if is_kept else 0.0
            if (
                node not in network.leaves
                or not network.parents[node]
                or (is_kept and (trust.is_classifier[source] or given > 0))
            ):
                # The source's own node holds its fault-free report, and a child of it adds the faults.
                arrays["fault_rate"][source] = arrays["fault_rate"][source] if trust.is_classifier[source] else rate
                table = with_faults(np.eye(len(subject.shares)), rate, subject.shares)
                nodes.append((f"{name}_report", network.states[node], (node,), table))
            elif given > 0 and not trust.is_classifier[source]:
                nodes[node] = (*nodes[node][:3], (1 - given) * network.tables[node] + given * subject.shares)
        names, states, parents, tables = zip(*nodes, strict=True)
        declared = Network(names, states, parents, tuple(map(np.ascontiguousarray, tables)))
        compiled = rooted(declared, CLASS_NODE)
        if prior is not None:
            compiled = replace(compiled, tables=(prior, *compiled.tables[1:]))
        return replace(
            naive,
            network=compiled,
            trust=replace(trust, **arrays),
            subjects=subjects,
            kept=self._kept,
            declared=declared if network.parents[self._class] and prior is None else None,
        )

    def _subject(self, naive: FittedModel, source: int) -> Subject:
        if self._trust.is_classifier[source]:
            own = self._own_trust(source)
            return Subject(shares=own.class_shares, failure_shares=own.failure_shares, bias=own.bias[0])
        table = self._state.frequencies(source)
        shares = self._state.class_shares @ table
        return Subject(shares=shares, failure_shares=naive.trust.failure_shares @ table, bias=np.zeros(len(shares)))


def _refined(model: FittedModel, settings: Settings, reports: Reports) -> Trust:
    """Fit how far the dependent sources keep their naive trust, which corrected for what the network now explains.

    The unknowns are that fraction, a factor on all learned exponents, and one on each dependent source's.
    """
    naive = model.trust
    dependent = np.isin(np.arange(len(model.sources)), model.dependent)
    free = np.isnan(settings.nu)
    reports = reports.take(reports.present.sum(axis=0) > 1)

    def trust_at(x: Floats) -> Trust:
        kept = np.where(dependent, x[0], 1)
        factors = np.zeros(len(kept))
        factors[dependent] = x[2:]
        scale = np.exp(RESCALING_SD * (x[1] + factors))
        nu = {name: np.where(free, getattr(naive, name) ** kept * scale, settings.nu) for name in ("nu_all", "nu_few")}
        return replace(
            naive,
            sharpness=naive.sharpness_alone * (naive.sharpness / naive.sharpness_alone) ** kept,
            class_shift=naive.class_shift_alone + kept[:, None, None] * (naive.class_shift - naive.class_shift_alone),
            allowance=np.minimum(naive.allowance, kept * naive.allowance + USUAL_FAULT_RATE),
            **nu,
        )

    def loss(x: Floats) -> float:
        losses = Messages(replace(model, trust=trust_at(x)).parameters, reports).losses(reports.present)
        return float(reports.weights @ losses / reports.weights.mean() + x[1:] @ x[1:] / 2 + 2 * (x[0] - 0.5) ** 2)

    x = np.zeros(2 + dependent.sum())
    if len(reports.labels) and free.any() and dependent.any():
        bounds = [(0, 1)] + [(-3, 3)] * (len(x) - 1)
        x = minimize(loss, x, method="L-BFGS-B", bounds=bounds, options={"ftol": 1e-4, "eps": 1e-5}).x
    return trust_at(x)
