"""Condition a network on the nodes that are observed in every row, which leaves far smaller cliques.

Each table that involves such nodes becomes a new observed leaf. Its state is their joint state, and its parents are the
table's other nodes, so its message is the slice of the table that each row selects.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from consilience.core.numerics import Booleans, Floats
from consilience.inference.network import Network
from consilience.inference.plan import Observations, side_by_side
from consilience.inference.program import Program
from consilience.inference.schedule import Output, Port


def sliceable(
    network: Network, ports: tuple[Port, ...], outputs: tuple[Output, ...], tempered: frozenset[int]
) -> Booleans:
    """Mark the ports that may be cut out. A forward message needs its node, and a tempered leaf its parents too."""
    needed = {output.node for output in outputs if output.kind != "posterior"}.union(*map(network.family, tempered))
    return np.array([not (port.soft or port.smoothing or port.node in needed) for port in ports], dtype=bool)


class SlicedProgram:
    """Gives the answers of `Program(network, ports, outputs)` for rows in which the `cut` ports are all observed.

    The last output must be the normaliser.
    """

    def __init__(
        self,
        network: Network,
        ports: tuple[Port, ...],
        outputs: tuple[Output, ...],
        order: Sequence[int],
        cut: Booleans,
    ) -> None:
        fixed = {ports[position].node: position for position in np.flatnonzero(cut).tolist()}
        self._kept, self._joint = np.flatnonzero(~cut), []
        parents, tables, states, added = list(network.parents), list(network.tables), list(network.states), []
        for node in sorted(network.ancestry({port.node for port in ports} | {out.node for out in outputs[:-1]})):
            family = network.family(node)
            if known := [member for member in family if member in fixed]:
                free = [member for member in family if member not in fixed]
                table = network.tables[node].transpose([family.index(member) for member in (*free, *known)])
                added.append(Port(len(tables)))
                self._joint.append([(fixed[member], network.sizes[member]) for member in known])
                parents.append(tuple(free))
                tables.append(table.reshape(*network.shape(free), -1))
                states.append(tuple(range(network.size(known))))
                parents[node], tables[node] = (), np.ones(len(states[node]))
        sliced = replace(
            network, names=tuple(range(len(tables))), states=tuple(states), parents=tuple(parents), tables=tuple(tables)
        )
        asked = tuple(output for output in outputs if output.node not in fixed)
        self._program = Program(sliced, (*(ports[position] for position in self._kept), *added), asked, order)

        widths = [*(network.sizes[output.node] for output in outputs[:-1]), 1]
        self._computed = np.repeat([output.node not in fixed for output in outputs], widths)
        columns = zip(outputs, side_by_side(widths)[0], strict=True)
        certain = [(fixed[output.node], span.start) for output, span in columns if output.node in fixed]
        self._certain_ports, self._certain_starts = np.array(certain, dtype=int).reshape(-1, 2).T

    def run_leaving_nan(self, observed: Observations, nu: Floats | None, out: Floats) -> Booleans:
        """Do the same as `Program.run_leaving_nan`."""
        codes = np.zeros((len(self._kept) + len(self._joint), len(out)), dtype=np.int32)
        codes[: len(self._kept)] = observed.codes[self._kept]
        for joint, members in zip(codes[len(self._kept) :], self._joint, strict=True):
            for position, count in members:
                joint *= count
                joint += observed.codes[position]
        if nu is not None:
            nu = np.vstack([nu[self._kept], np.ones((len(self._joint), nu.shape[1]))])
        if self._computed.all():
            return self._program.run_leaving_nan(Observations(codes, observed.likelihoods), nu, out)
        computed = np.empty((len(out), self._program.width))
        impossible = self._program.run_leaving_nan(Observations(codes, observed.likelihoods), nu, computed)
        # The posterior of a node that was cut out is one-hot on its observed state.
        out[:] = 0
        out[np.arange(len(out)), self._certain_starts[:, None] + observed.codes[self._certain_ports]] = 1
        undefined = computed[:, -1] == -np.inf
        out[undefined] = np.nan
        out[:, self._computed] = computed
        return impossible | undefined
