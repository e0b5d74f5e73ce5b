"""Run a plan with large cliques on plain probabilities, which avoids every exp and log.

Each value is a sum of products of probabilities, so underflow changes a result by no more than about 1e-300, and a
result whose total is far above that is exact. The rare row with a smaller total is recomputed in log space.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from consilience.core.compiling import CALL_VALUES, Kernels
from consilience.core.numerics import Booleans, Floats, log_of
from consilience.inference.contraction import ONE, Contraction
from consilience.inference.logarithms import Entries, LogarithmRun
from consilience.inference.network import Network, Scope
from consilience.inference.plan import Observations, Plan, exponents_of
from consilience.inference.schedule import SoftEntry

_KERNELS = Kernels("consilience.inference.contraction_kernel")
_LEAST_TOTAL = 1e-250
# Rows are processed in blocks, limited by the number of entries in their evidence and by the cost of NumPy's tables.
_BLOCK_ENTRIES, _BLOCK_COST = 2**21, 2**23
# Matrix products do this much of a plan's cost per unit of work of `Kernels.for_work`.
_COST_OF_A_VALUE = 8


class _Table(NamedTuple):
    """A factor. The first axis of `values` is for the rows, and has length 1 if they are all the same."""

    scope: Scope
    values: Floats


class ProbabilityRun:
    """Runs a plan as a `Contraction`."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._entries, self._contraction = plan, Entries(plan), Contraction(plan)
        self._starts = np.array([columns.start for columns in plan.columns])
        self._widths = np.diff(self._starts, append=plan.width)
        self._normalised = np.array([answer.normalised for answer in plan.answers])
        self._compiled: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """Drop the kernel, so that a copy in another process decides for itself whether to import Numba."""
        return vars(self) | {"_compiled": None}

    def run(self, observed: Observations, nu: Floats, out: Floats, impossible: Booleans) -> None:
        """Fill `out`, and mark the `impossible` rows. An undefined distribution is left as NaN."""
        # The kernel saves little on a single row, however large the network.
        work = (len(out) - 1) * self._plan.cost // _COST_OF_A_VALUE + CALL_VALUES * len(self._contraction.steps)
        if kernels := _KERNELS.for_work(work):
            self._compiled = self._compiled or kernels.CompiledContraction(self._plan, self._contraction)
        block = max(1, _BLOCK_ENTRIES // (1 + sum(map(self._plan.cost_of, self._contraction.entries.values()))))
        for start in range(0, len(out), block):
            rows = slice(start, start + block)
            self._run_block(
                observed.take(rows), exponents_of(nu, rows), out[rows], impossible[rows], compiled=bool(kernels)
            )

    def _run_block(
        self, observed: Observations, nu: Floats, out: Floats, impossible: Booleans, *, compiled: bool
    ) -> None:
        entries, log_scale = self._enter(observed, nu)
        with np.errstate(all="ignore"):
            if compiled:
                self._compiled.run(entries, observed.codes, out)
            else:
                self._contract_in_numpy(entries, out)
            totals = np.add.reduceat(out, self._starts, axis=1)
            out /= np.repeat(np.where(self._normalised, totals, 1), self._widths, axis=1)
        at = self._starts[~self._normalised]
        out[:, at] = log_of(out[:, at]) + log_scale[:, None]
        impossible[:] = ((totals == 0) & self._normalised).any(axis=1)
        unreliable = ~((totals > _LEAST_TOTAL) & (totals < np.inf))
        rows = np.flatnonzero(unreliable.any(axis=1))
        if len(rows):
            underflowed = unreliable[rows] & self._may_be_positive(observed.take(rows), exponents_of(nu, rows))
            rows = rows[underflowed.any(axis=1)]
            exact, ruled_out = np.empty((len(rows), out.shape[1])), np.zeros(len(rows), dtype=bool)
            self._in_logarithms.run(observed.take(rows), exponents_of(nu, rows), exact, ruled_out)
            out[rows], impossible[rows] = exact, ruled_out

    @cached_property
    def _in_logarithms(self) -> LogarithmRun:
        return LogarithmRun(self._plan)

    def _enter(self, observed: Observations, nu: Floats) -> tuple[dict[int, Floats], Floats]:
        """Return the (rows, entries) messages of the evidence, and the logarithm of what was divided out of them."""
        entries, log_scale = {}, np.zeros(len(observed.likelihoods))
        for table, message in self._contraction.entries.items():
            logs = self._entries.logs(message, observed, nu)
            if isinstance(message, SoftEntry):
                # Likelihoods have arbitrary scale. A leaf may enter twice, but only one entry affects the normaliser.
                peak = logs.max(axis=1)
                peak[peak == -np.inf] = 0
                logs -= peak[:, None]
                if message.tempered or message.scope[0] not in self._plan.network.leaves:
                    log_scale += peak
            entries[table] = np.exp(logs, out=logs)
        return entries, log_scale

    def _may_be_positive(self, observed: Observations, nu: Floats) -> Booleans:
        """Mark the (rows, answers) that have a nonzero term, which distinguishes underflow from a true 0."""
        entries = {
            table: (self._entries.logs(message, observed, nu) > -np.inf).astype(float)
            for table, message in self._contraction.entries.items()
        }
        signs = np.empty((len(observed.likelihoods), self._plan.width))
        self._contract_in_numpy(entries, signs, signs_only=True)
        return np.add.reduceat(signs, self._starts, axis=1) > 0

    def _contract_in_numpy(self, entries: dict[int, Floats], out: Floats, *, signs_only: bool = False) -> None:
        network, contraction = self._plan.network, self._contraction
        constants = {ONE: _Table((), np.ones(1))} | {
            table: _Table(scope, (np.sign(values) if signs_only else values)[None])
            for table, (scope, values) in contraction.constants.items()
        }
        block = max(1, _BLOCK_COST // self._plan.cost)
        for start in range(0, len(out), block):
            rows, tables = slice(start, start + block), dict(constants)
            for table, message in contraction.entries.items():
                tables[table] = _Table(message.scope, entries[table][rows].reshape(-1, *network.shape(message.scope)))
            for position, (made, left, right) in enumerate(contraction.steps):
                tables[made] = _product(network, tables[left], tables[right], contraction.scopes[made])
                if signs_only:
                    np.sign(tables[made].values, out=tables[made].values)
                for table in (left, right):
                    if contraction.last_use.get(table) == position:
                        tables.pop(table, None)
            for table, answer in zip(contraction.answers, self._plan.answers, strict=True):
                scope = answer.message.scope
                values = _aligned(tables[table], scope)
                if tables[table].scope != scope:
                    values = np.broadcast_to(values, (len(values), *network.shape(scope)))
                out[rows, answer.columns] = values.reshape(len(values), -1)


def _product(network: Network, a: _Table, b: _Table, kept: frozenset[int]) -> _Table:
    """Multiply two tables, and sum over the nodes that are not `kept`."""
    if a.values.size < b.values.size:
        a, b = b, a
    only_b = tuple(node for node in b.scope if node not in a.scope)
    summed = tuple(node for node in a.scope if node not in kept)
    if not summed and kept.issuperset(b.scope):
        scope = only_b + a.scope
        return _Table(scope, _aligned(a, scope) * _aligned(b, scope))
    if not b.scope:
        b = _Table(summed, np.ones((1, *network.shape(summed))))
    shared = tuple(node for node in a.scope if node in kept and node in b.scope)
    only_a = tuple(node for node in a.scope if node not in b.scope)
    values = _matrices(network, b, shared, only_b, summed) @ _matrices(network, a, shared, summed, only_a)
    scope = shared + only_b + only_a
    return _Table(scope, values.reshape(-1, *network.shape(scope)))


def _matrices(network: Network, table: _Table, stack: Scope, rows: Scope, columns: Scope) -> Floats:
    values = table.values.transpose(0, *(1 + table.scope.index(node) for node in stack + rows + columns))
    return values.reshape(-1, network.size(stack), network.size(rows), network.size(columns))


def _aligned(table: _Table, order: Scope) -> Floats:
    """Transpose and expand a table so that it has one axis for each node of `order`."""
    if table.scope == order:
        return table.values
    values = table.values.transpose(0, *(1 + table.scope.index(node) for node in order if node in table.scope))
    return values[(slice(None), *(slice(None) if node in table.scope else None for node in order))]
