"""Reference results from pgmpy's VariableElimination, row by row. This shares no code with the compiled graph.

Each piece of evidence becomes virtual evidence: a binary witness node, whose probability of being 0 is proportional to
the evidence's factor. Observing 0 then makes pgmpy do all the combining, and an unobserved witness has no effect. One
more node is a switch. When it is off, every witness is 0 for certain, so its posterior odds are the probability of the
evidence.
"""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
#: pgmpy multiplies plain floats, which lose precision below about e**-708.
UNDERFLOW = -650.0


class Reference:
    """A pgmpy network with one row of evidence.

    `likelihoods` gives a vector over the states of each observed node, and `nu` the exponent of some leaves.
    An answer is NaN where pgmpy has none: if the evidence is impossible, or its probability underflows.
    """

    def __init__(self, model: Any, likelihoods: Mapping[Hashable, Vector], nu: Mapping[Hashable, float]) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            from pgmpy.inference import VariableElimination
        from pgmpy.models import DiscreteBayesianNetwork

        self._model = DiscreteBayesianNetwork()
        self._fresh = count()
        cpds = {cpd.variable: cpd for cpd in model.get_cpds()}
        self._names = {name: f"node{position}" for position, name in enumerate(cpds)}
        self._sizes = {self._names[name]: cpd.variable_card for name, cpd in cpds.items()} | {"switch": 2}
        values = {name: _in_numpy(cpd.get_values()) for name, cpd in cpds.items()}
        tables = {name: table / table.sum(axis=0) for name, table in values.items()}
        parents = {name: [self._names[parent] for parent in cpd.variables[1:]] for name, cpd in cpds.items()}
        for name in cpds:
            self._add(self._names[name], parents[name], tables[name])
        self._add("switch", [], np.full((2, 1), 0.5))

        self._plain = {name: self._witness([self._names[name]], vector) for name, vector in likelihoods.items()}
        self._tempered = dict(self._plain)
        for name, vector in likelihoods.items():
            if nu.get(name, 1) != 1:
                message = vector @ tables[name]
                self._tempered[name] = self._witness(parents[name], (message / (message.max() or 1)) ** nu[name])
        self._likelihoods = likelihoods
        self._inference = VariableElimination(self._model)

    def posterior(self, name: Hashable) -> Vector:
        own = {name: self._plain[name]} if name in self._plain else {}
        return self._query(self._names[name], list((self._tempered | own).values()))

    def forward(self, name: Hashable) -> Vector:
        return self._query(self._names[name], [witness for other, witness in self._tempered.items() if other != name])

    def log_likelihood(self) -> float:
        """Return log P(evidence), untempered."""
        off, on = self._ask(["switch"], list(self._plain.values()))
        with np.errstate(divide="ignore"):
            return float(np.log(on / off) + sum(np.log(vector.max()) for vector in self._likelihoods.values()))

    def _witness(self, parents: Sequence[str], factor: Vector) -> str:
        name = f"witness{next(self._fresh)}"
        chance = np.append(np.ones(len(factor)), factor / (factor.max() or 1))
        self._add(name, ["switch", *parents], np.array([chance, 1 - chance]))
        return name

    def _add(self, name: str, parents: Sequence[str], values: Vector) -> None:
        from pgmpy.factors.discrete import TabularCPD

        self._model.add_node(name)
        self._model.add_edges_from([(parent, name) for parent in parents])
        sizes = [self._sizes[parent] for parent in parents]
        self._model.cpds.append(TabularCPD(name, len(values), values, list(parents) or None, sizes or None))

    def _query(self, name: str, witnesses: list[str]) -> Vector:
        # Querying the switch too stops pgmpy from pruning evidence that is independent of the node, but impossible.
        _, on = self._ask(["switch", name], witnesses)
        return on / on.sum() if on.any() else on * np.nan

    def _ask(self, names: list[str], witnesses: list[str]) -> Vector:
        factor = self._inference.query(names, dict.fromkeys(witnesses, 0), show_progress=False)
        return _in_numpy(factor.values).transpose([factor.variables.index(name) for name in names])


def _in_numpy(values: Any) -> Vector:
    """Under its torch backend, pgmpy holds tensors, which may be on another device."""
    return np.array(values.tolist(), dtype=np.float64)


def normalised_row(nu: dict[Hashable, float], normalise: str | None) -> dict[Hashable, float]:
    """Normalise one row's exponents. This repeats `tempering.normalised` plainly, so that it is checked too."""
    if normalise == "all" and sum(nu.values()) > 0:
        return {name: value * len(nu) / sum(nu.values()) for name, value in nu.items()}
    tempered = [value for value in nu.values() if value != 1]
    if normalise == "rest" and len(tempered) < len(nu):
        rest = max(len(nu) - sum(tempered), 0) / (len(nu) - len(tempered))
        return {name: rest if value == 1 else value for name, value in nu.items()}
    return nu
