"""Decide which messages a query needs, and from which inputs each is computed.

A message is a table of logarithms over a scope of nodes, with one table for each row of a batch. None stands for a
uniform message.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from consilience.core.numerics import Floats, Integers, log_of
from consilience.inference.clique_tree import Clique, Diverter, Terminal, blocks_of, build_tree
from consilience.inference.network import Network, Scope


class Port(NamedTuple):
    """An observed node. Its evidence is a state (hard evidence), or a vector of likelihoods if `soft`.

    `smoothing` is the fraction of an observed state's weight that is spread over the other states.
    """

    node: int
    soft: bool = False
    smoothing: float = 0.0


class Output(NamedTuple):
    """Something to read from the graph.

    posterior: the distribution of the node given all evidence.
    forward: its distribution given all evidence but its own.
    backward: the logarithm of the message that an observed leaf sends to its parents.
    cavity: the product of all but the node's own table, as a distribution over its parents and itself.
    log_normaliser: the logarithm of the sum over all states; without tempering, the log-likelihood.
    """

    kind: Literal["posterior", "forward", "backward", "cavity", "log_normaliser"]
    node: int = -1


@dataclass(frozen=True, eq=False)
class SumProduct:
    """The product of some nodes' `tables` and the `inputs`, summed over the nodes of `over` that are not in `scope`.

    With no inputs this is a source block, with no tables and no sum a diverter, and otherwise a SISO block.
    """

    scope: Scope
    over: Scope
    tables: tuple[int, ...]
    inputs: tuple["Message", ...]


@dataclass(frozen=True, eq=False)
class Lookup:
    """The product of the messages of hard ports. Each is one row of a (state, scope) table."""

    scope: Scope
    ports: tuple[int, ...]
    tables: tuple[Floats, ...]
    tempered: bool

    @cached_property
    def stacked(self) -> tuple[Floats, Integers]:
        """The log tables stacked into one, and each one's first row, which is all zeros and serves missing evidence."""
        ones = np.ones((1, self.tables[0].shape[1]))
        starts = np.cumsum([0, *(len(table) + 1 for table in self.tables[:-1])])
        return log_of(np.vstack([part for table in self.tables for part in (ones, table)])), starts


@dataclass(frozen=True, eq=False)
class SoftEntry:
    """The message `table @ likelihoods` of one soft port."""

    scope: Scope
    port: int
    table: Floats
    tempered: bool


Message = SumProduct | Lookup | SoftEntry


def schedule(
    network: Network, ports: tuple[Port, ...], outputs: tuple[Output, ...], order: Sequence[int] = ()
) -> list[Message]:
    """Return the message that gives each output. The messages that it depends on are reached through its `inputs`."""
    targets = {output.node for output in outputs if output.kind in ("posterior", "forward", "cavity")}
    sweeps = _Sweeps(network, ports, build_tree(network, targets | {port.node for port in ports}, order=order))
    sweeps.inward()
    sweeps.outward({block for output in outputs if (block := sweeps.read_at(output))})
    return [sweeps.answer(output) for output in outputs]


class _Sweeps:
    """The messages up and down a junction tree, each keyed by the lower of the two blocks that it joins."""

    def __init__(self, network: Network, ports: tuple[Port, ...], root: Diverter) -> None:
        self.network, self.ports = network, ports
        self.port_of = {port.node: position for position, port in enumerate(ports)}
        self.root = root
        self.blocks = blocks_of(root)
        self.above: dict[Diverter | Clique | Terminal, Diverter | Clique] = {
            child: block for block in self.blocks if not isinstance(block, Terminal) for child in block.children
        }
        self.terminals = {block.node: block for block in self.blocks if isinstance(block, Terminal)}
        self.homes = {node: block for block in self.blocks if isinstance(block, Clique) for node in block.tables}
        self.up: dict[Diverter | Clique | Terminal, Message | None] = {}
        self.down: dict[Diverter | Clique | Terminal, Message | None] = {root: None}

    def read_at(self, output: Output) -> Diverter | Clique | Terminal | None:
        """Return the block whose message from above an output needs."""
        if output.kind in ("backward", "log_normaliser"):
            return None
        end = self.terminals[output.node]
        if output.kind == "forward" or output.node in self.network.leaves:
            return end
        return self.homes[output.node] if output.kind == "cavity" else self.above[end]

    def inward(self) -> None:
        for block in reversed(self.blocks):
            if isinstance(block, Terminal):
                self.up[block] = self._evidence(block.node, through_table=block.node in self.network.leaves)
            elif isinstance(block, Diverter):
                self.up[block] = _product(block.scope, [self.up[child] for child in block.children])
            else:
                self.up[block] = _through(block, self.above[block].scope, [self.up[c] for c in block.children])

    def outward(self, wanted: set[Diverter | Clique | Terminal]) -> None:
        for block in reversed(self.blocks[1:]):
            if block in wanted:
                wanted.add(self.above[block])
        for block in self.blocks:
            if block not in wanted or isinstance(block, Terminal):
                continue
            asking = [child for child in block.children if child in wanted]
            if isinstance(block, Diverter):
                self._divert(block, asking, [child for child in block.children if child not in wanted])
            else:
                for child in asking:
                    others = [self.up[other] for other in block.children if other is not child]
                    self.down[child] = _through(block, child.scope, [self.down[block], *others])

    def _divert(
        self, block: Diverter, asking: list[Diverter | Clique | Terminal], rest: list[Clique | Terminal]
    ) -> None:
        """Compute all outgoing messages in linear time from prefix and suffix products, as division fails at zeros."""
        prefixes = [_product(block.scope, [self.down[block], *(self.up[child] for child in rest)])]
        for child in asking[:-1]:
            prefixes.append(_product(block.scope, [prefixes[-1], self.up[child]]))
        suffix = None
        for child, prefix in zip(reversed(asking), reversed(prefixes), strict=False):
            self.down[child] = _product(block.scope, [prefix, suffix])
            suffix = _product(block.scope, [suffix, self.up[child]])

    def answer(self, output: Output) -> Message:
        node = output.node
        message: Message | None
        if output.kind == "log_normaliser":
            return self.up[self.root] or SumProduct((), (), (), ())
        end = self.terminals[node]
        if output.kind == "backward":
            message = self.up[end]
        elif output.kind == "cavity":
            message = self._cavity(node)
        elif node in self.network.leaves:
            message = SumProduct((node,), self.network.family(node), (node,), _given([self.down[end]]))
            if output.kind == "posterior":
                message = _product((node,), [message, self._evidence(node, through_table=False)])
        elif output.kind == "forward":
            message = self.down[end]
        else:
            message = _product((node,), [self.down[self.above[end]], self.up[self.above[end]]])
        assert message is not None
        return message

    def _cavity(self, node: int) -> Message:
        family = self.network.family(node)
        if node in self.network.leaves:
            inputs = [self.down[self.terminals[node]], self._evidence(node, through_table=False)]
            return SumProduct(family, family, (), _given(inputs))
        home = self.homes[node]
        inputs = [self.down[home], *(self.up[child] for child in home.children)]
        return SumProduct(family, home.scope, tuple(other for other in home.tables if other != node), _given(inputs))

    def _evidence(self, node: int, *, through_table: bool) -> Message | None:
        """A node's evidence, as a message on the node itself or, through its table and tempered, on its parents."""
        if node not in self.port_of:
            return None
        position = self.port_of[node]
        port, count = self.ports[position], len(self.network.states[node])
        scope = self.network.parents[node] if through_table else (node,)
        table = self.network.tables[node].reshape(-1, count) if through_table else np.eye(count)
        if port.soft:
            return SoftEntry(scope, position, table, through_table)
        table = smoothed(table, port.smoothing)
        return Lookup(scope, (position,), (table.T,), through_table)


def smoothed(table: Floats, smoothing: float) -> Floats:
    """Fold the smoothing of one-hot evidence into a table whose rows sum to 1."""
    others = table.shape[1] - 1
    return (1 - smoothing) * table + smoothing * (1 - table) / others if others and smoothing else table


def _given(messages: Iterable[Message | None]) -> tuple[Message, ...]:
    return tuple(message for message in messages if message is not None)


def _through(clique: Clique, scope: Scope, messages: list[Message | None]) -> Message | None:
    inputs = _given(messages)
    return SumProduct(scope, clique.scope, tuple(clique.tables), inputs) if inputs or clique.tables else None


def _product(scope: Scope, messages: list[Message | None]) -> Message | None:
    """Multiply messages at a diverter. Leaves with hard evidence merge into one step, which saves storing each."""
    inputs = _given(messages)
    leaves = [m for m in inputs if isinstance(m, Lookup) and m.tempered and m.scope == scope and len(m.ports) == 1]
    if len(leaves) > 1:
        merged = Lookup(scope, tuple(m.ports[0] for m in leaves), tuple(m.tables[0] for m in leaves), True)
        absorbed = set(leaves)
        inputs = (merged, *(message for message in inputs if message not in absorbed))
    if len(inputs) > 1:
        return SumProduct(scope, scope, (), inputs)
    return inputs[0] if inputs else None
