"""Answer one kind of query for any number of rows, by whichever means suits the work."""

from functools import cached_property
from typing import Any

import numpy as np

from consilience.core.compiling import CALL_VALUES, Kernels
from consilience.core.numerics import MISSING, Booleans, Floats
from consilience.inference.logarithms import LogarithmRun
from consilience.inference.network import Network
from consilience.inference.plan import Observations, Plan
from consilience.inference.schedule import Output, Port

__all__ = ["Observations", "Program"]

_KERNELS = Kernels("consilience.inference.layout")


class Program(Plan):
    """A fixed schedule that answers the same `outputs` from the same `ports`. The tables need not be normalised."""

    def __init__(self, network: Network, ports: tuple[Port, ...], outputs: tuple[Output, ...]) -> None:
        super().__init__(network, ports, outputs)
        self._untempered = np.ones((len(ports), 1))
        self._compiled: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy in another process decides afresh whether to import Numba."""
        return vars(self) | {"_compiled": None}

    @property
    def row_cost(self) -> int:
        """The numbers that one row needs outside the kernel."""
        return len(self.spans) + self.soft_width + self.width

    def blank(self, rows: int) -> Observations:
        """Return observations in which everything is missing, to be filled in."""
        return Observations(np.full((len(self.spans), rows), MISSING, np.int32), np.empty((rows, self.soft_width)))

    def run(self, observed: Observations, nu: Floats | None, out: Floats) -> Booleans:
        """Write the answers into `out`, of shape (rows, width), and mark the rows whose evidence is impossible.

        `nu` has the shape (ports, rows) or (ports, 1), and acts on leaves only. A distribution that impossible
        evidence leaves undefined is replaced by the one that holds without evidence.
        """
        impossible = np.zeros(len(out), dtype=np.bool_)
        nu = self._untempered if nu is None else nu
        if len(out) and self._runner(len(out)).run(observed, nu, out, impossible):
            unconditional = np.empty((1, self.width))
            self._runner(1).run(self.blank(1), self._untempered, unconditional, np.zeros(1, dtype=np.bool_))
            np.copyto(out, unconditional, where=np.isnan(out))
        return impossible

    def _runner(self, rows: int) -> Any:
        if kernels := _KERNELS.for_work(rows * self.cost + CALL_VALUES * len(self.messages)):
            self._compiled = self._compiled or kernels.CompiledRun(self)
            return self._compiled
        return self._in_numpy

    @cached_property
    def _in_numpy(self) -> LogarithmRun:
        return LogarithmRun(self)
