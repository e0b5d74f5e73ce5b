"""The one message that dependent sources send together: the compiled graph's own schedule, run in the array API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import safe_log
from consilience.inference.network import Network, Scope
from consilience.inference.plan import Plan
from consilience.inference.schedule import Output, Port, SoftEntry, SumProduct


@dataclass(frozen=True)
class Step:
    """A sum over the first axis of a product, in logarithms.

    The product is `log_table`, whose axes are the rows and then the `nodes`, times the `inputs`. Each of those is the
    position of an earlier message, with its scope. The result has the `shape`, after the rows.
    """

    log_table: Any
    nodes: Scope
    inputs: tuple[tuple[int, Scope], ...]
    shape: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class DependentSources:
    """The `sources` whose leaves hang below further nodes, and the `steps` from those leaves to the class.

    Each of the `leaves` is a table of a source's states by those of its parent.
    """

    sources: tuple[int, ...]
    leaves: tuple[Any, ...]
    steps: tuple[Step, ...]

    @classmethod
    def of(cls, network: Network, nodes: Mapping[int, int], tables: Sequence[Any]) -> Self:
        """`nodes` has the leaf of each dependent source, and `tables` each source's table."""
        network = replace(network, tables=(np.ones_like(network.tables[0]), *network.tables[1:]))
        plan = Plan(network, tuple(Port(leaf, soft=True) for leaf in nodes.values()), (Output("posterior", 0),))
        positions: dict[Any, int] = {
            message: message.port for message in plan.messages if isinstance(message, SoftEntry)
        }
        steps = list[Step]()
        for message in plan.messages:
            if isinstance(message, SumProduct):
                order = (*(node for node in message.over if node not in message.scope), *message.scope)
                logs = [_spread(safe_log(network.tables[n])[None], network.family(n), order) for n in message.tables]
                inputs = tuple((positions[given], given.scope) for given in message.inputs)
                positions[message] = len(nodes) + len(steps)
                steps.append(
                    Step(sum(logs, np.zeros((1, *network.shape(order)))), order, inputs, network.shape(message.scope))
                )
        return cls(sources=tuple(nodes), leaves=tuple(tables[source] for source in nodes), steps=tuple(steps))

    def evidence(self, reports: Sequence[Any], nu: Any) -> list[Any]:
        """Return each leaf's tempered log message, from all sources' reports and exponents."""
        leaves = zip(self.sources, self.leaves, strict=True)
        return [nu[source, :, None] * safe_log(reports[source].likelihoods(leaf)) for source, leaf in leaves]

    def log_message(self, evidence: Sequence[Any]) -> Any:
        """Return the (rows, classes) log-likelihood of the leaves' (rows, states of the parent) log messages."""
        xp = array_namespace(evidence[0])
        sent = list(evidence)
        for step in self.steps:
            product = sum((_spread(sent[at], scope, step.nodes) for at, scope in step.inputs), step.log_table)
            product = xp.reshape(product, (-1, prod(step.log_table.shape) // prod(step.shape), *step.shape))
            peak = xp.max(product, axis=1)
            sent.append(peak + xp.log(xp.sum(xp.exp(product - peak[:, None, ...]), axis=1)))
        return sent[-1]


def _spread(values: Any, scope: Scope, order: Scope) -> Any:
    """Give an array over the rows and `scope` one axis for each node of `order`."""
    axes = (0, *(1 + scope.index(node) for node in order if node in scope))
    values = array_namespace(values).permute_dims(values, axes)
    return values[(slice(None), *(slice(None) if node in scope else None for node in order))]
