"""One kind of query on a graph, with a specialised program for each set of nodes that is observed in every row."""

from functools import cached_property

import numpy as np

from consilience.core.numerics import Booleans, Floats
from consilience.inference.elimination import Elimination
from consilience.inference.network import Network
from consilience.inference.plan import Observations, side_by_side
from consilience.inference.program import Program
from consilience.inference.schedule import Output, Port
from consilience.inference.slicing import SlicedProgram, sliceable

# Slicing saves more than it costs from this many rows on, or if the rows would visit this many clique states.
_ROWS_WORTH_SLICING, _STATES_WORTH_SLICING = 2000, 2**17
_KEPT_SLICES = 8


class Query:
    """Computes some nodes' `marginals`, then the normaliser. Only the `tempered` leaves may have exponents.

    Attributes
    ----------
    columns : list of slice
        Where each answer lies in a row, which is `width` wide.
    """

    def __init__(
        self,
        network: Network,
        elimination: Elimination,
        ports: tuple[Port, ...],
        marginals: tuple[Output, ...],
        tempered: frozenset[int],
    ) -> None:
        self._network, self._elimination, self._ports = network, elimination, ports
        self._outputs = (*marginals, Output("log_normaliser"))
        self.columns, self.width = side_by_side([*(network.sizes[output.node] for output in marginals), 1])
        self._may_cut = sliceable(network, ports, self._outputs, tempered)
        self._sliced: dict[bytes, SlicedProgram] = {}

    def run(self, observed: Observations, nu: Floats | None, out: Floats, batch_rows: int) -> Booleans:
        """Like `Program.run`, for one chunk of a batch."""
        impossible = self._program_for(observed, batch_rows).run_leaving_nan(observed, nu, out)
        if impossible.any():
            np.copyto(out, self._whole.unconditional, where=np.isnan(out))
        return impossible

    @cached_property
    def _whole(self) -> Program:
        return Program(self._network, self._ports, self._outputs, self._elimination.order)

    def _program_for(self, observed: Observations, rows: int) -> Program | SlicedProgram:
        if rows < _ROWS_WORTH_SLICING and rows * self._elimination.states < _STATES_WORTH_SLICING:
            return self._whole
        cut = self._may_cut & (observed.codes >= 0).all(axis=1)
        if cut.any() and cut.tobytes() not in self._sliced and len(self._sliced) < _KEPT_SLICES:
            program = SlicedProgram(self._network, self._ports, self._outputs, self._elimination.order, cut)
            self._sliced[cut.tobytes()] = program
        return self._sliced.get(cut.tobytes()) or self._whole
