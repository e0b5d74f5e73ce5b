"""Run a plan on any number of rows, choosing the implementation that suits the amount of work."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from consilience.core.compiling import CALL_VALUES, Kernels
from consilience.core.numerics import MISSING, Booleans, Floats
from consilience.inference.logarithms import LogarithmRun
from consilience.inference.network import Network
from consilience.inference.plan import Observations, Plan
from consilience.inference.probabilities import ProbabilityRun
from consilience.inference.schedule import Output, Port, SumProduct

__all__ = ["Observations", "Program"]

_KERNELS = Kernels("consilience.inference.layout")
# If the cliques cost more additions than this per message, `ProbabilityRun` is faster than the log-space kernel.
_LARGE_STEP = 200


class Program(Plan):
    """A fixed schedule that computes the same `outputs` from the same `ports`. Tables need not be normalised."""

    def __init__(
        self, network: Network, ports: tuple[Port, ...], outputs: tuple[Output, ...], order: Sequence[int] = ()
    ) -> None:
        super().__init__(network, ports, outputs, order)
        self._untempered = np.ones((len(ports), 1))
        self._compiled: Any = None
        in_cliques = sum(self.cost_of(m) for m in self.messages if isinstance(m, SumProduct) and len(m.over) > 2)
        is_large = in_cliques > _LARGE_STEP * len(self.messages)
        self._for_large_cliques = (
            ProbabilityRun(self) if is_large and all(o.kind != "backward" for o in outputs) else None
        )

    def __getstate__(self) -> dict[str, Any]:
        """Drop the kernel, so that a copy in another process decides for itself whether to import Numba."""
        return vars(self) | {"_compiled": None}

    @property
    def row_cost(self) -> int:
        """The number of values that one row occupies outside the kernel."""
        return len(self.spans) + self.soft_width + self.width

    def blank(self, rows: int) -> Observations:
        """Return observations in which everything is missing, to be filled in."""
        return Observations(np.full((len(self.spans), rows), MISSING, np.int32), np.empty((rows, self.soft_width)))

    def run(self, observed: Observations, nu: Floats | None, out: Floats) -> Booleans:
        """Write the answers into `out`, of shape (rows, width), and mark the rows whose evidence is impossible.

        `nu` has the shape (ports, rows) or (ports, 1), and acts on leaves only. A distribution that impossible
        evidence leaves undefined is replaced by the one that holds without evidence.
        """
        impossible = self.run_leaving_nan(observed, nu, out)
        if impossible.any():
            np.copyto(out, self.unconditional, where=np.isnan(out))
        return impossible

    def run_leaving_nan(self, observed: Observations, nu: Floats | None, out: Floats) -> Booleans:
        """Like `run`, but an undefined distribution is left as NaN."""
        impossible = np.zeros(len(out), dtype=np.bool_)
        if len(out):
            self._runner(len(out)).run(observed, self._untempered if nu is None else nu, out, impossible)
        return impossible

    @cached_property
    def unconditional(self) -> Floats:
        """The answers that hold without evidence."""
        out = np.empty((1, self.width))
        self.run_leaving_nan(self.blank(1), None, out)
        return out

    def _runner(self, rows: int) -> Any:
        if self._for_large_cliques:
            return self._for_large_cliques
        if kernels := _KERNELS.for_work(rows * self.cost + CALL_VALUES * len(self.messages)):
            self._compiled = self._compiled or kernels.CompiledRun(self)
            return self._compiled
        return self._in_numpy

    @cached_property
    def _in_numpy(self) -> LogarithmRun:
        return LogarithmRun(self)
