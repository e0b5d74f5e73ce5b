"""Break a plan's messages into pairwise tensor contractions, so that a whole clique is seldom held in memory."""

from collections import Counter
from itertools import combinations
from typing import NamedTuple

from consilience.core.numerics import Floats
from consilience.inference.network import Scope
from consilience.inference.plan import Plan
from consilience.inference.schedule import Lookup, Message, SoftEntry, SumProduct

# The table with this index is the scalar 1.
ONE = 0
# The search for the cheapest pair considers only this many of the smallest factors.
_SEARCHED = 6


class Step(NamedTuple):
    """The table `out` is the product of `left` and `right`, summed over the nodes that are not in its scope."""

    out: int
    left: int
    right: int


class Contraction:
    """Numbered tables, and the steps that compute them.

    Attributes
    ----------
    scopes : list of frozenset
        The nodes of each table. A message's table omits any node along which the message is constant.
    constants, entries : dict
        The network's own tables, each with the order of its axes; and the tables through which evidence enters.
    steps : list of Step
    answers : list of int
        The table of each of the plan's answers.
    last_use : dict
        For each intermediate table, the step after which it can be freed.
    """

    def __init__(self, plan: Plan) -> None:
        self._network = plan.network
        self.scopes: list[frozenset[int]] = [frozenset()]
        self.constants: dict[int, tuple[Scope, Floats]] = {}
        self.entries: dict[int, Lookup | SoftEntry] = {}
        self.steps: list[Step] = []
        self._made: dict[tuple[int, int, frozenset[int]], int] = {}
        self._of_node: dict[int, int] = {}
        tables: dict[Message, int] = {}
        for message in plan.messages:
            if isinstance(message, SumProduct):
                factors = [*map(self._table_of, message.tables), *(tables[given] for given in message.inputs)]
                tables[message] = self._contract(factors, frozenset(message.scope))
            else:
                tables[message] = self._new(frozenset(message.scope))
                self.entries[tables[message]] = message
        self.answers = [tables[answer.message] for answer in plan.answers]
        self.last_use = {table: at for at, step in enumerate(self.steps) for table in (step.left, step.right)}
        for table in (ONE, *self.answers):
            self.last_use.pop(table, None)

    def _new(self, scope: frozenset[int]) -> int:
        self.scopes.append(scope)
        return len(self.scopes) - 1

    def _table_of(self, node: int) -> int:
        if node not in self._of_node:
            family = self._network.family(node)
            self._of_node[node] = self._new(frozenset(family))
            self.constants[self._of_node[node]] = family, self._network.tables[node]
        return self._of_node[node]

    def _contract(self, factors: list[int], wanted: frozenset[int]) -> int:
        """Multiply the cheapest pair until one table is left, summing each node out as soon as no other has it."""
        scopes, size = self.scopes, self._network.size
        if len(factors) > 2:
            factors.sort(key=lambda table: size(scopes[table]))
            holders = Counter(node for table in factors for node in scopes[table])
        while len(factors) > 2:
            a, b = min(combinations(factors[:_SEARCHED], 2), key=lambda pair: size(scopes[pair[0]] | scopes[pair[1]]))
            factors.remove(a)
            factors.remove(b)
            holders.subtract([*scopes[a], *scopes[b]])
            kept = frozenset(node for node in scopes[a] | scopes[b] if holders[node] or node in wanted)
            holders.update(kept)
            factors.insert(0, self._product(a, b, kept))
        a, b = [*factors, ONE, ONE][:2]
        return self._product(a, b, wanted & (scopes[a] | scopes[b]))

    def _product(self, a: int, b: int, kept: frozenset[int]) -> int:
        scopes = self.scopes
        if b == ONE:
            return a if kept == scopes[a] else self._step(a, ONE, kept)
        # A node that only one of the two tables has is summed out first, which is cheaper.
        left = self._product(a, ONE, scopes[a] & (kept | scopes[b]))
        right = self._product(b, ONE, scopes[b] & (kept | scopes[a]))
        return self._step(max(left, right), min(left, right), kept)

    def _step(self, left: int, right: int, kept: frozenset[int]) -> int:
        if (left, right, kept) not in self._made:
            self._made[left, right, kept] = self._new(kept)
            self.steps.append(Step(self._made[left, right, kept], left, right))
        return self._made[left, right, kept]
