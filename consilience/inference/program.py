"""Lay a schedule of messages out as the flat arrays that the kernel runs."""

from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import accumulate
from typing import Any

import numpy as np

from consilience.core.numerics import MISSING, Booleans, Floats, Integers, log_of
from consilience.inference import kernel
from consilience.inference.network import Network, Scope
from consilience.inference.schedule import Lookup, Message, Output, Port, SoftEntry, SumProduct, schedule

# The kernel takes as many rows at a time as keep all messages in the processor's cache, but enough to fill its
# vector registers, unless even that would pass the larger bound.
_CACHED_VALUES, _MAX_VALUES = 2**15, 2**21
_MIN_LANES, _MAX_LANES = 32, 256
# Entries that differ by no more than this share were equal before their rows were normalised.
_ROUNDING = 8 * np.finfo(np.float64).eps


@dataclass(slots=True)
class Observations:
    """The evidence of a chunk of rows.

    Attributes
    ----------
    codes : (ports, rows) int32 array
        The state of a hard port, 0 for a soft one, and MISSING where there is no evidence.
    likelihoods : (rows, states of all soft ports) array
        The vectors of the soft ports, side by side. Missing ones may hold anything.
    """

    codes: Integers
    likelihoods: Floats


class Program:
    """A fixed schedule that answers the same `outputs` from the same `ports` for any number of rows.

    Attributes
    ----------
    columns : list of slice
        Where each output lies in a row of the answer, which is `width` wide.
    spans : list of slice
        Where each port lies in a row of `Observations.likelihoods`, which is `soft_width` wide.
    """

    def __init__(self, network: Network, ports: tuple[Port, ...], outputs: tuple[Output, ...]) -> None:
        answers = schedule(network, ports, outputs)
        self.spans, self.soft_width = _side_by_side([network.size([port.node]) * port.soft for port in ports])
        self.columns, self.width = _side_by_side([network.size(answer.scope) for answer in answers])
        layout = _Layout(network, self.spans)
        for message in _in_order(answers):
            layout.compute(message)
        for output, answer, columns in zip(outputs, answers, self.columns, strict=True):
            layout.read(answer, columns.start, normalised=output.kind in ("posterior", "forward", "cavity"))
        self._steps = np.array(layout.steps, dtype=np.int64).reshape(-1, kernel.STEP_FIELDS)
        self._indices = np.concatenate([[], *layout.indices]).astype(np.int32)
        self._constants = np.concatenate([[], *layout.constants])
        self._scratch = layout.slots
        self._slots = layout.slots + layout.scratch + kernel.SPARE_SLOTS
        lanes = np.clip(_CACHED_VALUES // self._slots // _MIN_LANES * _MIN_LANES, _MIN_LANES, _MAX_LANES)
        self._lanes = max(1, min(int(lanes), _MAX_VALUES // self._slots))
        self._untempered = np.ones((len(ports), 1))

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
        rows = len(out)
        lanes = min(self._lanes, rows)
        impossible = np.zeros(rows, dtype=np.bool_)
        # The padding keeps a stride of a power of two from mapping every slot to the same cache set.
        work = np.empty((self._slots, lanes + 4 * (lanes >= _MIN_LANES)))
        nu = self._untempered if nu is None else nu
        evidence = observed.codes, observed.likelihoods, nu
        if kernel.run(
            self._steps, self._indices, self._constants, *evidence, work, self._scratch, lanes, out, impossible
        ):
            unconditional = np.empty((1, self.width))
            self.run(self.blank(1), None, unconditional)
            np.copyto(out, unconditional, where=np.isnan(out))
        return impossible


def cost(network: Network, ports: tuple[Port, ...], outputs: tuple[Output, ...]) -> int:
    """Count the additions that one row needs, without laying the program out."""
    messages = _in_order(schedule(network, ports, outputs))
    return sum(
        network.size(m.over) * (1 + len(m.inputs))
        if isinstance(m, SumProduct)
        else network.size(m.scope) * (len(m.ports) if isinstance(m, Lookup) else 1)
        for m in messages
    )


def _side_by_side(widths: list[int]) -> tuple[list[slice], int]:
    return [slice(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)], sum(widths)


def _in_order(answers: list[Message]) -> list[Message]:
    """List the messages that the answers depend on, each after its inputs."""
    inputs: dict[Message, tuple[Message, ...]] = {}
    pending = list(answers)
    while pending:
        message = pending.pop()
        if message not in inputs:
            inputs[message] = message.inputs if isinstance(message, SumProduct) else ()
            pending.extend(inputs[message])
    return list(TopologicalSorter(inputs).static_order())


class _Layout:
    """Gives each entry of each message a slot, and writes the steps that fill them; `kernel` has the format."""

    def __init__(self, network: Network, spans: list[slice]) -> None:
        self.network, self.spans = network, spans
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
        # A row of zeros goes before each table, which is where the code of a missing state points.
        tables = [np.vstack([np.zeros(table.shape[1]), table]) for table in message.log_tables]
        starts = [span.start for span in _side_by_side([table.size for table in tables])[0]]
        arguments = len(tables), int(message.tempered), 0
        self._add(kernel.LOOKUP, message, arguments, np.column_stack([message.ports, starts]), np.vstack(tables))

    def _soft_entry(self, message: SoftEntry) -> None:
        # The table of a classifier is a diagonal on a floor that all rows share. Split so, it costs K and not K * K.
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
