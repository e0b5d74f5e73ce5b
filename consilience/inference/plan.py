"""The plan of a query: its messages in order, and the layout of its evidence and results within a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from consilience.core.numerics import Floats, Integers
from consilience.inference.network import Network
from consilience.inference.schedule import Lookup, Message, Output, Port, SumProduct, schedule


@dataclass(slots=True)
class Observations:
    """The evidence of a chunk of rows.

    Attributes
    ----------
    codes : (ports, rows) int32 array
        The observed state for hard evidence, 0 for soft evidence (likelihoods), and MISSING where there is none.
    likelihoods : (rows, states of all soft ports) array
        The vectors of the soft ports, side by side. Missing ones may hold anything.
    """

    codes: Integers
    likelihoods: Floats

    def take(self, rows: slice | Integers) -> "Observations":
        return Observations(np.ascontiguousarray(self.codes[:, rows]), self.likelihoods[rows])


class Answer(NamedTuple):
    """A message, and the columns that it is written to: as a distribution if `normalised`, or else as logarithms."""

    message: Message
    columns: slice
    normalised: bool


class Plan:
    """The messages that compute the `outputs` from the `ports`. `order` is an elimination order to try first.

    Attributes
    ----------
    messages : list
        In topological order: each comes after its inputs.
    columns : list of slice
        Where each output lies in a row of the answer, which is `width` wide.
    spans : list of slice
        Where each port lies in a row of `Observations.likelihoods`, which is `soft_width` wide.
    cost : int
        The number of additions that one row needs.
    """

    def __init__(
        self, network: Network, ports: tuple[Port, ...], outputs: tuple[Output, ...], order: Sequence[int] = ()
    ) -> None:
        last = schedule(network, ports, outputs, order)
        self.network, self.ports, self.outputs, self.messages = network, ports, outputs, _in_order(last)
        self.spans, self.soft_width = side_by_side([network.size([port.node]) * port.soft for port in ports])
        self.columns, self.width = side_by_side([network.size(message.scope) for message in last])
        self.answers = [
            Answer(message, columns, output.kind in ("posterior", "forward", "cavity"))
            for message, columns, output in zip(last, self.columns, outputs, strict=True)
        ]
        self.cost = sum(map(self.cost_of, self.messages))

    def cost_of(self, message: Message) -> int:
        if isinstance(message, SumProduct):
            return self.network.size(message.over) * (1 + len(message.inputs))
        return self.network.size(message.scope) * (len(message.ports) if isinstance(message, Lookup) else 1)


def exponents_of(nu: Floats, rows: slice | Integers) -> Floats:
    """Select rows of the (ports, rows) exponents. A single column applies to all rows."""
    return nu if nu.shape[1] == 1 else nu[:, rows]


def side_by_side(widths: list[int]) -> tuple[list[slice], int]:
    """Return consecutive slices of these widths, and where the last one ends."""
    return [slice(end - width, end) for width, end in zip(widths, accumulate(widths), strict=True)], sum(widths)


def _in_order(answers: list[Message]) -> list[Message]:
    """List the messages that the answers depend on, each after its inputs."""
    listed: dict[Message, None] = {}
    pending = answers[::-1]
    while pending:
        message = pending[-1]
        needed = [given for given in message.inputs if given not in listed] if isinstance(message, SumProduct) else []
        if needed:
            pending.extend(needed)
        else:
            listed[pending.pop()] = None
    return list(listed)
