"""Choose the order in which nodes are eliminated. Each makes a clique of itself and its neighbours at that time.

The best order is hard to find, and no greedy rule wins on all networks. So several are tried, for as long as smaller
cliques would repay the search.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import cycle, islice
from math import inf, prod
from random import Random
from typing import NamedTuple

from consilience.core.wording import listing
from consilience.inference.network import Network, Scope

# One more try takes about as long as passing messages through this many clique states for each node.
_STATES_OF_A_TRY = 20_000
_MOST_TRIES, _SWEEPS = 26, 2
# After each rule has had a try, their scores are shaken by this log-normal noise.
_NOISE = 0.3
# The most that another rule, and that noise, has a chance to save. A budget missed by more is given up at once.
_GAIN_BY_RULE, _GAIN_BY_NOISE = 1000, 4
# No memory holds so many states, so counting stops here.
_COUNTED_STATES = 10**15

Neighbours = dict[int, set[int]]


class Elimination(NamedTuple):
    """The `cliques` in order, each with its eliminated node last, and their `states` in all."""

    cliques: list[Scope]
    states: int

    @property
    def order(self) -> list[int]:
        return [clique[-1] for clique in self.cliques]


def eliminate(
    network: Network, nodes: Iterable[int], max_states: float = inf, known: Sequence[int] = ()
) -> Elimination:
    """Eliminate the `nodes` that are no leaves; they must include all their ancestors.

    The result is no worse than a `known` order, which may list more nodes. More than `max_states` are refused.
    """
    nodes, sizes = list(nodes), network.sizes
    neighbours: Neighbours = {node: set() for node in nodes if node not in network.leaves}
    for node in nodes:
        scope = network.parents[node] if node in network.leaves else network.family(node)
        for member in scope:
            neighbours[member].update(scope)
            neighbours[member].remove(member)
    free = list(_free_cliques(neighbours))
    free_states = sum(map(network.size, free))
    best = _search(neighbours, sizes, max_states - free_states, known)
    best = Elimination(free + best.cliques, free_states + best.states)
    if best.states > min(max_states, _COUNTED_STATES):
        raise ValueError(_too_wide(network, best, max_states))
    return best


def _search(neighbours: Neighbours, sizes: Sequence[int], max_states: float, known: Sequence[int]) -> Elimination:
    tries = _tries(neighbours, sizes, known)
    best = _counted(next(tries), sizes, _COUNTED_STATES)
    for tried, cliques in enumerate(islice(tries, _MOST_TRIES if neighbours else 0)):
        search_cost = max(tried + 1 - _SWEEPS, 1) * _STATES_OF_A_TRY * len(neighbours)
        repays = best.states > min(search_cost, max_states)
        gain = _GAIN_BY_RULE if tried < _SWEEPS + len(_RULES) else _GAIN_BY_NOISE
        is_hopeless = tried >= _SWEEPS and best.states > min(gain * max_states, _COUNTED_STATES)
        if is_hopeless or not repays:
            break
        best = min(best, _counted(cliques, sizes, min(best.states, _COUNTED_STATES)), key=lambda found: found.states)
    return best


def _tries(neighbours: Neighbours, sizes: Sequence[int], known: Sequence[int]) -> Iterator[Iterator[Scope]]:
    """Yield the cliques of one order after another, the most promising first. Each is worked out only when read."""
    is_known = neighbours.keys() <= set(known)
    yield _in_order(neighbours, known) if is_known else _greedy(neighbours, sizes, _new_edges, None)
    # A sweep from the leaves or from the roots suits grids, and networks that repeat over time.
    yield _in_order(neighbours, sorted(neighbours, reverse=True))
    yield _in_order(neighbours, sorted(neighbours))
    for tried, rule in enumerate(cycle(_RULES)):
        yield _greedy(neighbours, sizes, rule, Random(tried) if tried >= len(_RULES) else None)


def _in_order(neighbours: Neighbours, order: Sequence[int]) -> Iterator[Scope]:
    neighbours = {node: set(around) for node, around in neighbours.items()}
    yield from (_remove(neighbours, node) for node in order if node in neighbours)


def _counted(cliques: Iterator[Scope], sizes: Sequence[int], most: float) -> Elimination:
    """Take the cliques until they end, or have more than `most` states."""
    taken, states = [], 0
    for clique in cliques:
        taken.append(clique)
        states += prod(sizes[node] for node in clique)
        if states > most:
            break
    return Elimination(taken, states)


def _remove(neighbours: Neighbours, node: int) -> Scope:
    """Join a node's neighbours to each other, take it out, and return its clique."""
    around = neighbours.pop(node)
    for other in around:
        neighbours[other] |= around
        neighbours[other] -= {other, node}
    return (*sorted(around), node)


def _free_cliques(neighbours: Neighbours) -> Iterator[Scope]:
    """Remove the nodes that add no edge, children before parents. That is never a mistake, and finishes a tree."""
    pending = sorted(-node for node in neighbours)
    while pending:
        node = -heapq.heappop(pending)
        around = neighbours.get(node)
        if around is not None and all(len(around & neighbours[other]) == len(around) - 1 for other in around):
            yield _remove(neighbours, node)
            for other in around:
                heapq.heappush(pending, -other)


def _new_edges(neighbours: Neighbours, sizes: Sequence[int], node: int) -> float:
    around = neighbours[node]
    return sum(len(around - neighbours[other]) - 1 for other in around)


def _new_states(neighbours: Neighbours, sizes: Sequence[int], node: int) -> float:
    """Weigh each new edge by its joint states."""
    around = neighbours[node]
    return sum(sizes[a] * sizes[b] for a in around for b in around - neighbours[a] if a < b)


def _new_states_for_each_removed(neighbours: Neighbours, sizes: Sequence[int], node: int) -> float:
    return _new_states(neighbours, sizes, node) / sizes[node]


def _clique_states(neighbours: Neighbours, sizes: Sequence[int], node: int) -> float:
    """A node that adds no edge still goes first."""
    states = sizes[node] * prod(sizes[other] for other in neighbours[node])
    return states if _new_edges(neighbours, sizes, node) else 0


_Rule = Callable[[Neighbours, Sequence[int], int], float]
_RULES: list[_Rule] = [_new_states_for_each_removed, _clique_states, _new_states, _new_edges]


def _greedy(neighbours: Neighbours, sizes: Sequence[int], rule: _Rule, noise: Random | None) -> Iterator[Scope]:
    """Always remove the node that `rule` scores lowest, and of those the one with the smallest clique."""

    def rank(node: int) -> tuple[float, int, int]:
        states = sizes[node] * prod(sizes[other] for other in neighbours[node])
        # A hub is slow to score, and cannot be removed yet.
        score = rule(neighbours, sizes, node) if states <= _COUNTED_STATES else inf
        return score * (noise.lognormvariate(0, _NOISE) if noise else 1), states, -node

    neighbours = {node: set(around) for node, around in neighbours.items()}
    ranks = {node: rank(node) for node in neighbours}
    pending = sorted(ranks.values())
    while ranks:
        lowest = heapq.heappop(pending)
        node = -lowest[-1]
        if ranks.get(node) == lowest:
            around = neighbours[node]
            # A score changes for the neighbours, and for any node that lies beside both ends of a new edge.
            beside = (neighbours[a] & neighbours[b] for a in around for b in around - neighbours[a] if a < b)
            changed = around.union(*beside) - {node}
            del ranks[node]
            yield _remove(neighbours, node)
            for other in sorted(changed):
                ranks[other] = rank(other)
                heapq.heappush(pending, ranks[other])


def _too_wide(network: Network, found: Elimination, max_states: float) -> str:
    largest = max(found.cliques, key=network.size)
    clique = f"The largest clique joins {listing((network.names[node] for node in largest), most=30)}."
    mend = "Remove edges among these nodes, or give them fewer states"
    if found.states > _COUNTED_STATES:
        return f"Exact inference needs cliques of over 10^15 states in all, which no memory holds. {clique} {mend}."
    return (
        f"Exact inference needs cliques of {found.states:,} states in all, or {8e-9 * found.states:,.2f} GB of "
        f"tables, and the budget is {max_states:,}. {clique} {mend}, or if you have the memory, give "
        f"cs.compile max_states={found.states:_} or more."
    )
