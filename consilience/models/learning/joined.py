"""Learn the tables of the nodes that edges join, by expectation maximisation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from consilience.core.numerics import Floats
from consilience.inference.learning import Options, learn, starting_point
from consilience.inference.network import Network
from consilience.inference.program import Observations
from consilience.inference.schedule import Port
from consilience.models.constants import CONSTANTS
from consilience.models.learning.state import TrainingState
from consilience.models.learning.tables import with_faults
from consilience.models.model import CLASS_NODE
from consilience.models.sources.base import Source
from consilience.models.trust.numbers import Trust

_EM = Options(max_epochs=200, tolerance=1e-4)
# EM may stop at a poor optimum, so with latent nodes the best of this many starts is kept.
_STARTS = 3


def learn_joined(
    skeleton: Network, state: TrainingState, sources: Mapping[str, Source], tables: list[Floats], trust: Trust
) -> tuple[Network, list[Floats], Trust]:
    """Return the `skeleton` with tables, and the leaves' `tables` and the `trust` to go with it.

    The edges account for a joined source's dependence, so its exponent is 1 unless one is given.
    """
    names, settings, rows = list(sources), state.settings, state.rows
    joined = np.isin(names, np.array(skeleton.names, dtype=str))
    # The joined tables already hold whatever faults the training rows had. This is for faults still to come.
    rates = np.nan_to_num(settings.fault_rate, nan=CONSTANTS.usual_fault_rate)
    alone, codes, tables = {}, {CLASS_NODE: rows.labels}, list(tables)
    for source in np.flatnonzero(joined).tolist():
        table = alone[names[source]] = state.frequencies(source)
        codes[names[source]] = rows.reports[source].values
        tables[source] = with_faults(np.eye(table.shape[1]), rates[source], state.class_shares @ table)

    network, pseudo_counts = _first_guess(skeleton, alone, state, sources)
    ports = tuple(Port(network.numbers[name]) for name in sorted(codes))
    observed = Observations(
        np.array([codes[name] for name in sorted(codes)], np.int32), np.empty((len(rows.labels), 0))
    )
    seen, rng = {port.node for port in ports}, np.random.default_rng(settings.seed)
    tries = _STARTS if len(seen) < len(network.names) else 1
    starts = [starting_point(network, "current", seen, rng) for _ in range(tries)]
    results = [learn(start, ports, observed, rows.stands_for, pseudo_counts, _EM) for start in starts]

    applied = dict.fromkeys(("nu_all", "nu_few", "nu_alone"), np.nan_to_num(settings.nu, nan=1.0))
    applied |= {"fault_rate": rates, "allowance": np.zeros(len(names))}
    trust = replace(trust, **{name: np.where(joined, value, getattr(trust, name)) for name, value in applied.items()})
    return max(results, key=lambda result: result.log_likelihoods[-1]).network, tables, trust


def _first_guess(
    skeleton: Network, alone: Mapping[str, Floats], state: TrainingState, sources: Mapping[str, Source]
) -> tuple[Network, list[Any]]:
    """Start each source from its table given the class `alone`. The pseudo-counts draw sparse rows back to that."""
    tables, pseudo_counts = [state.class_shares], list[Any]([1.0])
    for node, name in enumerate(map(str, skeleton.names[1:]), start=1):
        shape, parents = skeleton.shape(skeleton.family(node)), skeleton.parents[node]
        if name not in alone:
            base = np.full(shape[-1], 1 / shape[-1])
        elif 0 in parents:
            along_class = [shape[axis] if parent == 0 else 1 for axis, parent in enumerate(parents)]
            base = alone[name].reshape(*along_class, -1)
        else:
            base = state.class_shares @ alone[name]
        given = sources[name].flat_count if name in alone else 1.0
        usual = base * shape[-1] if state.settings.calibrate else 1.0
        tables.append(np.broadcast_to(base, shape))
        pseudo_counts.append(usual if given is None else given)
    return replace(skeleton, tables=tuple(tables)), pseudo_counts
