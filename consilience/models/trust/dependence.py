"""The combined message of the dependent sources, computed by running the compiled graph's schedule in the array API.

A source is dependent if the declared network gives it a table, a child, or a parent other than the class.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import like, safe_log
from consilience.core.numerics import Floats
from consilience.core.records import stored
from consilience.inference.network import Network, Scope
from consilience.inference.plan import Plan
from consilience.inference.schedule import Output, Port, SoftEntry, SumProduct
from consilience.models.trust.messages import allowed, evidence, log_sum_exp
from consilience.models.trust.parameters import Trust
from consilience.models.trust.reports import Report, Reports


@dataclass(frozen=True)
class Step:
    """One step of variable elimination, in log space: multiply some factors, and sum out the leading nodes.

    The factors are `log_table`, whose axes are the rows and then the `nodes`, and the `inputs`. Each input is the
    position of an earlier message, with its scope. The result has an axis for the rows, followed by `shape`.
    """

    log_table: Any
    nodes: Scope
    inputs: tuple[tuple[int, Scope], ...]
    shape: tuple[int, ...]


@stored(shares="own", failure_shares="own", bias="own")
@dataclass(frozen=True, kw_only=True)
class Subject:
    """The counterparts of `class_shares`, `failure_shares` and `bias`, over the states that a source reports on."""

    shares: Floats
    failure_shares: Floats
    bias: Floats


@dataclass(frozen=True, kw_only=True)
class Leaf:
    """How a dependent source reports.

    Attributes
    ----------
    table : (states, states of the parents) array
    parents : tuple
        The number of states of each parent. The first is the node that the source reports on.
    unrelated : (states,) array
        The part of the table that is the same whatever the parents are, and is therefore attributed to faults.
    trust
        The trust in this one source, with its own states in place of the classes.
    scored, smoothing
        Whether it is a classifier, and if not, the chance that a reported state is really any other.
    """

    table: Any
    parents: tuple[int, ...]
    unrelated: Any
    trust: Trust
    scored: bool
    smoothing: float

    @classmethod
    def of(cls, table: Floats, trust: Trust, smoothing: float) -> Self:
        states = table.shape[-1]
        rows = table.reshape(-1, states)
        # If the parents have only one state, the table cannot show faults, so the usual fault rate is assumed.
        unrelated = rows.min(axis=0) if len(rows) > 1 else rows[0] * trust.fault_rate[0]
        return cls(
            table=np.ascontiguousarray(rows.T),
            parents=table.shape[:-1],
            unrelated=unrelated,
            trust=trust,
            scored=bool(trust.is_classifier[0]),
            smoothing=smoothing if states > 1 else 0.0,
        )

    def evidence(self, report: Report, alone: Any) -> Any:
        """Return the calibrated (rows, states) likelihoods. The contamination rate applies unless `alone`."""
        xp, trust = array_namespace(self.table), self.trust
        if self.scored:
            return evidence(trust, Reports.of([report], [None], trust.class_shares).probabilities, alone)[0, ...]
        states = self.table.shape[0]
        shown = xp.astype(report.values[:, None] == like(self.table, np.arange(states)), self.table.dtype)
        shown = (1 - self.smoothing) * shown + self.smoothing / max(states - 1, 1) * (1 - shown)
        return allowed(shown, xp.where(alone, 0.0, trust.allowance)[:, None], trust.failure_shares)

    def at_fault(self, evidence: Any, has_others: Any) -> Any:
        """Return the part of the message `evidence @ table` that is due to observed faults or to contamination."""
        xp = array_namespace(evidence)
        failing = xp.where(has_others, self.trust.allowance * (evidence @ self.trust.failure_shares), 0.0)
        part = evidence @ self.unrelated + failing * (1 - xp.sum(self.unrelated))
        return part[:, None] * xp.ones_like(self.table[0, :])


@dataclass(frozen=True, kw_only=True)
class DependentSources:
    """The positions of the dependent `sources`, their `leaves`, and the `steps` from those leaves to the class."""

    sources: tuple[int, ...]
    leaves: tuple[Leaf, ...]
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, network: Network, nodes: Mapping[int, int], leaves: Sequence[Leaf]) -> Self:
        """Plan the elimination. `nodes` maps each dependent source's position to the node of its leaf."""
        network = replace(network, tables=(np.ones_like(network.tables[0]), *network.tables[1:]))
        plan = Plan(network, tuple(Port(leaf, soft=True) for leaf in nodes.values()), (Output("posterior", 0),))
        positions: dict[Any, int] = {m: m.port for m in plan.messages if isinstance(m, SoftEntry)}
        steps = list[Step]()
        for message in plan.messages:
            if isinstance(message, SumProduct):
                order = (*(node for node in message.over if node not in message.scope), *message.scope)
                logs = [_spread(safe_log(network.tables[n])[None], network.family(n), order) for n in message.tables]
                log_table = sum(logs, np.zeros((1, *network.shape(order))))
                inputs = tuple((positions[given], given.scope) for given in message.inputs)
                positions[message] = len(nodes) + len(steps)
                steps.append(Step(log_table, order, inputs, network.shape(message.scope)))
        return cls(sources=tuple(nodes), leaves=tuple(leaves), steps=tuple(steps))

    def evidence(self, reports: Sequence[Report], nu: Any) -> list[Any]:
        """Return each leaf's evidence, from all sources' reports and (sources, rows) exponents."""
        xp = array_namespace(nu)
        alone = xp.sum(xp.astype(nu > 0, nu.dtype), axis=0) <= 1
        return [leaf.evidence(reports[source], alone) for source, leaf in zip(self.sources, self.leaves, strict=True)]

    def tempered(self, evidence: Sequence[Any], nu: Any) -> list[Any]:
        """Return each leaf's (rows, states of the parents) log message, times its exponent."""
        leaves = zip(self.sources, self.leaves, evidence, strict=True)
        return [nu[source, :, None] * safe_log(likelihoods @ leaf.table) for source, leaf, likelihoods in leaves]

    def log_message(self, tempered: Sequence[Any]) -> Any:
        """Return the (rows, classes) log-likelihood of the leaves' log messages."""
        xp = array_namespace(tempered[0])
        sent = [xp.reshape(logs, (-1, *leaf.parents)) for logs, leaf in zip(tempered, self.leaves, strict=True)]
        for step in self.steps:
            product = sum((_spread(sent[at], scope, step.nodes) for at, scope in step.inputs), step.log_table)
            product = xp.reshape(product, (-1, prod(step.log_table.shape) // prod(step.shape), *step.shape))
            sent.append(log_sum_exp(product, axis=1))
        return sent[-1]

    def beyond_product(self, evidence: Sequence[Any], nu: Any, tempered: Any) -> Any:
        """Return these sources' joint (rows, classes) log message, minus their separate `tempered` messages."""
        return self.log_message(self.tempered(evidence, nu)) - sum(tempered[source, ...] for source in self.sources)

    def by_itself(self, at: int, logs: Floats) -> Floats:
        """Return the (rows, classes) likelihood of one leaf's log messages, with all other sources missing."""
        flat = [np.zeros((1, leaf.table.shape[1])) for leaf in self.leaves]
        return np.exp(self.log_message([*flat[:at], logs, *flat[at + 1 :]]))


def _spread(values: Any, scope: Scope, order: Scope) -> Any:
    """Give an array over the rows and `scope` one axis for each node of `order`."""
    axes = (0, *(1 + scope.index(node) for node in order if node in scope))
    values = array_namespace(values).permute_dims(values, axes)
    return values[(slice(None), *(slice(None) if node in scope else None for node in order))]
