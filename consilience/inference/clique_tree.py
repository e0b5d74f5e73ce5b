"""Arrange a network as a tree of blocks, on which two sweeps of messages are exact.

Eliminating a node makes a clique of it and its neighbours. Everything that meets a clique on the same nodes first
meets at a diverter. If the network is itself a tree, the result is its reduced normal form: the clique of the root is
a source block, every other clique is a SISO block, and each inner node has one diverter.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations
from math import inf

from consilience.core.wording import listing
from consilience.inference.network import Network, Scope


@dataclass(eq=False)
class Terminal:
    """The open end at which a node's evidence enters and its forward message leaves.

    That of a leaf includes the leaf's SISO block, and so has the leaf's parents as its scope.
    """

    scope: Scope
    node: int


@dataclass(eq=False)
class Diverter:
    """Equal copies of the nodes in `scope`. Each port sends out the product of what enters at the others."""

    scope: Scope
    children: list["Clique | Terminal"] = field(default_factory=list)


@dataclass(eq=False)
class Clique:
    """The product of the tables of some nodes, between a diverter above and those below."""

    scope: Scope
    tables: list[int] = field(default_factory=list)
    children: list[Diverter] = field(default_factory=list)


def build_tree(network: Network, nodes: Iterable[int], max_states: float = inf) -> Diverter:
    """Return the root of a tree over `nodes` and their ancestors; the other nodes sum to 1 and are left out.

    The root has an empty scope, and joins the disconnected parts of the network. If the cliques together would have
    more than `max_states` states, the search stops with an error.
    """
    kept = sorted(network.ancestry(nodes))
    inner = [node for node in kept if node not in network.leaves]
    ends = [Terminal(network.parents[node] if node in network.leaves else (node,), node) for node in kept]
    cliques = _eliminate(network, inner, [*map(network.family, inner), *(end.scope for end in ends)], max_states)
    turn = {node: position for position, node in enumerate(cliques)}
    diverters = {frozenset[int](): Diverter(())}

    def home(scope: Scope) -> Clique:
        """The clique of the first node to be eliminated holds the whole scope."""
        return cliques[min(scope, key=turn.__getitem__)]

    def diverter(scope: Scope) -> Diverter:
        if frozenset(scope) not in diverters:
            diverters[frozenset(scope)] = Diverter(scope)
            home(scope).children.append(diverters[frozenset(scope)])
        return diverters[frozenset(scope)]

    for node, clique in cliques.items():
        home(network.family(node)).tables.append(node)
        diverter(clique.scope[:-1]).children.append(clique)
    for end in ends:
        diverter(end.scope).children.append(end)
    return diverter(())


def _eliminate(network: Network, nodes: list[int], scopes: list[Scope], max_states: float) -> dict[int, Clique]:
    """Eliminate greedily: fewest new edges, then smallest table, then children before parents."""
    neighbours: dict[int, set[int]] = {node: set() for node in nodes}
    for scope in scopes:
        for node in scope:
            neighbours[node].update(other for other in scope if other != node)

    def cost(node: int) -> tuple[int, int, int]:
        new_edges = sum(b not in neighbours[a] for a, b in combinations(neighbours[node], 2))
        return new_edges, network.size([node, *neighbours[node]]) if new_edges else 0, -node

    costs = {node: cost(node) for node in nodes}
    cliques, states = {}, 0
    while costs:
        node = min(costs, key=costs.__getitem__)
        adds_edges = costs.pop(node)[0] > 0
        around = neighbours.pop(node)
        cliques[node] = Clique((*sorted(around), node))
        states += network.size(cliques[node].scope)
        if states > max_states:
            raise ValueError(_too_wide(network, cliques.values(), max_states))
        for other in around:
            neighbours[other] = (neighbours[other] | around) - {other, node}
        changed = around.union(*(neighbours[other] for other in around)) if adds_edges else around
        costs.update({other: cost(other) for other in changed})
    return cliques


def _too_wide(network: Network, cliques: Iterable[Clique], max_states: float) -> str:
    scope = max((clique.scope for clique in cliques), key=network.size)
    return (
        f"Exact inference needs a clique of {network.size(scope):,} states over the nodes "
        f"{listing((network.names[node] for node in scope), most=30)}, and the budget for all cliques is "
        f"{max_states:,}. Remove edges among these nodes, give them fewer states, or raise max_states."
    )


def blocks_of(root: Diverter) -> list[Diverter | Clique | Terminal]:
    """List the blocks of a tree, each after the one above it."""
    blocks: list[Diverter | Clique | Terminal] = [root]
    for block in blocks:
        blocks.extend(() if isinstance(block, Terminal) else block.children)
    return blocks
