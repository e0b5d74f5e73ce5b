"""Cut out of a network the nodes whose state is known in every row, which leaves far smaller cliques.

A table that involves such nodes becomes a new leaf. Its state is their joint state, and its parents are the rest of
the table's nodes, so it sends them just the slice that each row selects.
"""

from dataclasses import replace

import numpy as np

from consilience.core.numerics import Booleans, Floats
from consilience.inference.network import Network
from consilience.inference.program import Observations, Program
from consilience.inference.schedule import Output, Port


def sliceable(network: Network, ports: tuple[Port, ...], outputs: tuple[Output, ...], tempered: set[int]) -> Booleans:
    """Mark the ports that may be cut out. Targets must stay, and so must a tempered leaf with its parents."""
    needed = {output.node for output in outputs}.union(*map(network.family, tempered))
    return np.array([not (port.soft or port.smoothing or port.node in needed) for port in ports], dtype=bool)


class SlicedProgram:
    """Gives the answers of `Program(network, ports, outputs)` for rows in which the `cut` ports are all observed."""

    def __init__(self, network: Network, ports: tuple[Port, ...], outputs: tuple[Output, ...], cut: Booleans) -> None:
        fixed = {ports[position].node: position for position in np.flatnonzero(cut).tolist()}
        self._kept, self._joint = np.flatnonzero(~cut), []
        parents, tables, states, added = list(network.parents), list(network.tables), list(network.states), []
        for node in sorted(
            network.ancestry({port.node for port in ports} | {out.node for out in outputs if out.node >= 0})
        ):
            family = network.family(node)
            known, free = ([member for member in family if (member in fixed) == wanted] for wanted in (True, False))
            if known:
                table = network.tables[node].transpose([family.index(member) for member in (*free, *known)])
                added.append(Port(len(tables)))
                self._joint.append([(fixed[member], len(network.states[member])) for member in known])
                parents.append(tuple(free))
                tables.append(table.reshape(*network.shape(free), -1))
                states.append(tuple(range(network.size(known))))
                parents[node], tables[node] = (), np.ones(len(states[node]))
        sliced = replace(
            network, names=tuple(range(len(tables))), states=tuple(states), parents=tuple(parents), tables=tuple(tables)
        )
        self._program = Program(sliced, (*(ports[position] for position in self._kept), *added), outputs)

    def run(self, observed: Observations, nu: Floats, out: Floats) -> bool:
        """Fill `out`, and return whether that worked. It does not if some row's evidence is impossible."""
        codes = np.zeros((len(self._kept) + len(self._joint), len(out)), dtype=np.int32)
        codes[: len(self._kept)] = observed.codes[self._kept]
        for joint, members in zip(codes[len(self._kept) :], self._joint, strict=True):
            for position, count in members:
                joint *= count
                joint += observed.codes[position]
        nu = np.vstack([nu[self._kept], np.ones((len(self._joint), nu.shape[1]))])
        return not self._program.run(Observations(codes, observed.likelihoods), nu, out).any()
