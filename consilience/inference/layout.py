"""Flatten a plan into the arrays that the kernel runs. Importing this module imports Numba."""

from typing import Any

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers, log_of
from consilience.inference import kernel
from consilience.inference.network import Scope
from consilience.inference.plan import Observations, Plan
from consilience.inference.schedule import Lookup, Message, SoftEntry, SumProduct

# The kernel processes as many rows at once as keep all messages in the processor's cache. It takes at least enough to
# fill the vector registers, unless that would exceed _MAX_VALUES.
_CACHED_VALUES, _MAX_VALUES = 2**15, 2**21
_MIN_LANES, _MAX_LANES = 32, 256
# Entries within this relative distance are taken to have been equal before their rows were normalised.
_ROUNDING = 8 * np.finfo(np.float64).eps


class CompiledRun:
    """Runs a plan in one call of the kernel."""

    def __init__(self, plan: Plan) -> None:
        layout = _Layout(plan)
        for message in plan.messages:
            layout.compute(message)
        for answer in plan.answers:
            layout.read(answer.message, answer.columns.start, normalised=answer.normalised)
        self._steps = np.array(layout.steps, dtype=np.int64).reshape(-1, kernel.STEP_FIELDS)
        self._indices = np.concatenate([[], *layout.indices]).astype(np.int32)
        self._constants = np.concatenate([[], *layout.constants])
        self._scratch = layout.slots
        self._slots = layout.slots + layout.scratch + kernel.SPARE_SLOTS
        lanes = np.clip(_CACHED_VALUES // self._slots // _MIN_LANES * _MIN_LANES, _MIN_LANES, _MAX_LANES)
        self._lanes = max(1, min(int(lanes), _MAX_VALUES // self._slots))

    def run(self, observed: Observations, nu: Floats, out: Floats, impossible: Booleans) -> None:
        """Fill `out`, and mark the `impossible` rows. An undefined distribution is left as NaN."""
        lanes = min(self._lanes, len(out))
        # The padding keeps a stride of a power of two from mapping every slot to the same cache set.
        work = np.empty((self._slots, lanes + 4 * (lanes >= _MIN_LANES)))
        code = self._steps, self._indices, self._constants
        kernel.run(*code, observed.codes, observed.likelihoods, nu, work, self._scratch, lanes, out, impossible)


class _Layout:
    """Assigns a slot to each entry of each message, and lists the steps that fill them. `kernel` gives the format."""

    def __init__(self, plan: Plan) -> None:
        self.network, self.spans = plan.network, plan.spans
        self.steps: list[tuple[int, ...]] = []
        self.indices: list[Integers] = []
        self.constants: list[Floats] = []
        self.slot_of: dict[Message, int] = {}
        self.slots = self.scratch = self._index_count = self._constant_count = 0

    def compute(self, message: Message) -> None:
        self.slot_of[message] = self.slots
        self.slots += self.network.size(message.scope)
        if isinstance(message, SumProduct):
            self._sum_product(message)
        elif isinstance(message, Lookup):
            self._lookup(message)
        else:
            self._soft_entry(message)

    def read(self, message: Message, column: int, *, normalised: bool) -> None:
        size = self.network.size(message.scope)
        self._add(kernel.READ_DISTRIBUTION if normalised else kernel.READ_LOGS, message, (column, 0, 0), scratch=size)

    def _sum_product(self, message: SumProduct) -> None:
        network = self.network
        order = (*message.scope, *(node for node in message.over if node not in message.scope))
        log_table = np.zeros(network.size(order))
        for node in message.tables:
            log_table += log_of(network.tables[node]).ravel()[self._entries(network.family(node), order)]
        slots = np.array([self.slot_of[given] + self._entries(given.scope, order) for given in message.inputs]).T
        terms = network.size(order) // network.size(message.scope)
        self._add(kernel.SUM_PRODUCT, message, (terms, len(message.inputs), 0), slots, log_table, scratch=2 * terms)

    def _entries(self, scope: Scope, order: Scope) -> Integers:
        """For each joint state of the nodes in `order`, its position in a table over `scope`."""
        positions = np.arange(self.network.size(scope)).reshape(self.network.shape(scope))
        positions = positions.transpose([scope.index(node) for node in order if node in scope])
        shape = self.network.shape(order)
        spread = [count if node in scope else 1 for node, count in zip(order, shape, strict=True)]
        return np.broadcast_to(positions.reshape(spread), shape).ravel()

    def _lookup(self, message: Lookup) -> None:
        table, starts = message.stacked
        arguments = len(starts), int(message.tempered), 0
        self._add(kernel.LOOKUP, message, arguments, np.column_stack([message.ports, starts * table.shape[1]]), table)

    def _soft_entry(self, message: SoftEntry) -> None:
        # A classifier's table is a row common to all rows plus a diagonal. Splitting it so costs K and not K * K.
        floor = message.table.min(axis=0)
        excess = message.table - floor
        rows, states = np.nonzero(excess > _ROUNDING * floor)
        bounds = np.searchsorted(rows, np.arange(len(excess) + 1))
        indices = np.concatenate([[self.spans[message.port].start], bounds, states])
        constants = np.concatenate([floor, excess[rows, states]])
        arguments = message.port, int(message.tempered), len(floor)
        self._add(kernel.SOFT_ENTRY, message, arguments, indices, constants, scratch=len(floor))

    def _add(
        self,
        kind: int,
        message: Message,
        arguments: tuple[int, int, int],
        indices: Any = (),
        constants: Any = (),
        scratch: int = 0,
    ) -> None:
        place = self.slot_of[message], self.network.size(message.scope), self._index_count, self._constant_count
        self.steps.append((kind, *place, *arguments))
        self.indices.append(np.ravel(indices))
        self.constants.append(np.ravel(constants))
        self._index_count += self.indices[-1].size
        self._constant_count += self.constants[-1].size
        self.scratch = max(self.scratch, scratch)
