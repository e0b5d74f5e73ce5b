"""A discrete Bayesian network as plain arrays."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from consilience.core.numerics import Floats

Scope = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Network:
    """A network whose nodes are numbered in topological order, so that parents come before their children.

    A node's table has one axis for each parent, in order, and a last axis for the node itself, over which it sums to 1.
    """

    names: tuple[Hashable, ...]
    states: tuple[tuple[Any, ...], ...]
    parents: tuple[Scope, ...]
    tables: tuple[Floats, ...]

    @cached_property
    def numbers(self) -> dict[Hashable, int]:
        return {name: node for node, name in enumerate(self.names)}

    @cached_property
    def leaves(self) -> frozenset[int]:
        return frozenset(range(len(self.names))).difference(*self.parents)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(len, self.states))

    def family(self, node: int) -> Scope:
        return (*self.parents[node], node)

    def shape(self, scope: Iterable[int]) -> tuple[int, ...]:
        return tuple(map(self.sizes.__getitem__, scope))

    def size(self, scope: Iterable[int]) -> int:
        return prod(map(self.sizes.__getitem__, scope))

    @cached_property
    def has_loops(self) -> bool:
        """Whether the factor graph has a cycle, once children with the same parents share one joint variable."""
        groups: dict[Hashable, Hashable] = {}

        def group(member: Hashable) -> Hashable:
            while member in groups:
                member = groups[member]
            return member

        edges = {(frozenset(own), node) for child, own in enumerate(self.parents) if own for node in (*own, child)}
        for a, b in (map(group, edge) for edge in edges):
            if a == b:
                return True
            groups[b] = a
        return False

    def ancestry(self, nodes: Iterable[int]) -> set[int]:
        """Return the nodes and all their ancestors."""
        found = set(nodes)
        for node in reversed(range(len(self.names))):
            if node in found:
                found.update(self.parents[node])
        return found
