"""The one message that sources joined by extra edges send together, by variable elimination in the array API."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from array_api_compat import array_namespace

from consilience.inference.network import Scope

# A factor is an array with one axis for the rows and one for each node of its scope, which is in rising order.
Factor = tuple[Scope, Any]


@dataclass(frozen=True, kw_only=True)
class JoinedSources:
    """The nodes between the class, which is node 0, and the leaves of the joined `sources`.

    Each source hangs from one of the `nodes`, by a (states, states of the node) table among the `leaves`.
    `families` gives the nodes of the axes of each of the `tables`.
    """

    sources: tuple[int, ...]
    nodes: tuple[int, ...]
    leaves: tuple[Any, ...]
    families: tuple[Scope, ...]
    tables: tuple[Any, ...]

    def evidence(self, reports: Sequence[Any], nu: Any) -> list[tuple[int, Any]]:
        """Return each joined source's node and tempered likelihoods, from all sources' reports and exponents."""
        return [
            (node, array_namespace(nu).exp(nu[source, :, None] * safe_log(reports[source].likelihoods(leaf))))
            for source, node, leaf in zip(self.sources, self.nodes, self.leaves, strict=True)
        ]

    def log_message(self, evidence: Sequence[tuple[int, Any]]) -> Any:
        """Return the (rows, classes) log-likelihood of some (node, (rows, states) likelihoods) pairs."""
        return self.log_marginal([((node,), likelihoods) for node, likelihoods in evidence], (0,))

    def log_marginal(self, factors: list[Factor], keep: Scope) -> Any:
        """Multiply the `factors` into the tables, and sum out all nodes but those to `keep`."""
        xp, sizes = array_namespace(self.tables[0]), dict[int, int]()
        for family, table in zip(self.families, self.tables, strict=True):
            sizes.update(zip(family, table.shape, strict=True))
            order = tuple(family.index(node) for node in sorted(family))
            factors = [*factors, (tuple(sorted(family)), xp.permute_dims(table, order)[None, ...])]

        def around(node: int) -> Scope:
            return tuple(sorted({other for scope, _ in factors if node in scope for other in scope}))

        log_scale, left = 0.0, sorted(set(sizes) - set(keep))
        while left:
            node = min(left, key=lambda candidate: prod(sizes[other] for other in around(candidate)))
            scope = around(node)
            summed = xp.sum(prod(_spread(f, scope) for f in factors if node in f[0]), axis=1 + scope.index(node))
            # Scaling each step keeps a long chain from underflowing.
            peak = xp.max(summed, axis=tuple(range(1, len(scope))), keepdims=True) if len(scope) > 1 else summed
            peak = xp.where(peak > 0, peak, 1.0)
            log_scale = log_scale + xp.reshape(xp.log(peak), (-1,) + (1,) * len(keep))
            factors = [f for f in factors if node not in f[0]] + [(tuple(n for n in scope if n != node), summed / peak)]
            left.remove(node)
        return log_scale + sum(safe_log(_spread(factor, keep)) for factor in factors)


def _spread(factor: Factor, scope: Scope) -> Any:
    return factor[1][(slice(None), *(slice(None) if node in factor[0] else None for node in scope))]


def safe_log(values: Any, least: float = 0.0) -> Any:
    """A logarithm whose value and gradient stay finite at 0."""
    xp = array_namespace(values)
    least = max(least, float(xp.finfo(values.dtype).smallest_normal))
    return xp.log(xp.where(values > least, values, least))
