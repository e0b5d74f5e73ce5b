"""Add xarray labels to a graph's results. The coordinates are cached, as they can cost more than the inference."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import xarray as xr
from xarray.indexes import PandasIndex

from consilience.core.numerics import Floats
from consilience.core.states import state_array
from consilience.inference.network import Network


class Labels:
    """The coordinate `<node>_state` of each node."""

    def __init__(self, network: Network) -> None:
        self._names, self._states = network.names, network.states
        self._coordinates: dict[int, tuple[str, PandasIndex, xr.Variable]] = {}
        self._indexes: dict[str, PandasIndex] = {}

    def prepare(self, nodes: Iterable[int]) -> None:
        """Build and cache the coordinates of these nodes."""
        for node in nodes:
            if node not in self._coordinates:
                # The cache key is the repr, because the states (0, 1) and (False, True) compare equal.
                name, spelling = f"{self._names[node]}_state", repr(self._states[node])
                if spelling not in self._indexes:
                    self._indexes[spelling] = PandasIndex(state_array(self._states[node]), "state")
                index = self._indexes[spelling].rename({"state": name}, {"state": name})
                self._coordinates[node] = name, index, index.create_variables()[name]

    def dataset(
        self,
        nodes: Sequence[int],
        values: Sequence[Floats],
        leading: tuple[str, ...],
        rows: xr.Coordinates,
        others: Mapping[str, Floats],
    ) -> xr.Dataset:
        """Label each node's `values`, whose last axis runs over its states, and `others` that lack that axis."""
        self.prepare(nodes)
        variables: dict[Hashable, Any] = {}
        coordinates, indexes = dict(rows.variables), dict(rows.xindexes)
        for node, array in zip(nodes, values, strict=True):
            name, index, coordinate = self._coordinates[node]
            indexes[name], coordinates[name] = index, coordinate
            variables[self._names[node]] = xr.Variable((*leading, name), array)
        variables |= {name: (leading, array) for name, array in others.items()}
        return xr.Dataset(variables, xr.Coordinates(coordinates, indexes))
