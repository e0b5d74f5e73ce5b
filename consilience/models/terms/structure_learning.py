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
from consilience.models.constants import USUAL_FAULT_RATE
from consilience.models.learning.state import TrainingState
from consilience.models.model import CLASS_NODE, FittedModel, network_of
from consilience.models.sources.base import Source
from consilience.models.sources.tables import with_faults

_EM = Options(max_epochs=200, tolerance=1e-4)
# EM may stop at a poor optimum, so with latent nodes the best of this many starts is kept.
_STARTS = 3


def with_structure(model: FittedModel, skeleton: Network, state: TrainingState) -> FittedModel:
    """Hang the sources that the `skeleton` names from their nodes in it, and learn its tables.

    The edges account for such a source's dependence, so its exponent is 1 unless one is given.
    """
    names = list(model.sources)
    settings = state.settings
    rows = state.rows
    dependent = np.isin(names, np.array(skeleton.names, dtype=str))
    # The learned tables already hold whatever faults the training rows had. This is for faults still to come.
    rates = np.nan_to_num(settings.fault_rate, nan=USUAL_FAULT_RATE)
    alone = {}
    codes = {CLASS_NODE: rows.labels}
    tables = [model.network.tables[leaf] for leaf in model.leaves]
    for source in np.flatnonzero(dependent).tolist():
        table = alone[names[source]] = state.frequencies(source)
        codes[names[source]] = rows.reports[source].values
        tables[source] = with_faults(np.eye(table.shape[1]), rates[source], state.class_shares @ table)

    network, pseudo_counts = _first_guess(skeleton, alone, state, model.sources)
    ports = tuple(Port(network.numbers[name]) for name in sorted(codes))
    observed = Observations(
        np.array([codes[name] for name in sorted(codes)], np.int32), np.empty((len(rows.labels), 0))
    )
    seen = {port.node for port in ports}
    rng = np.random.default_rng(settings.seed)
    tries = _STARTS if len(seen) < len(network.names) else 1
    starts = [starting_point(network, "current", seen, rng) for _ in range(tries)]
    results = [learn(start, ports, observed, rows.stands_for, pseudo_counts, _EM) for start in starts]
    network = max(results, key=lambda result: result.log_likelihoods[-1]).network

    applied = dict.fromkeys(("nu_all", "nu_few", "nu_alone"), np.nan_to_num(settings.nu, nan=1.0))
    applied |= {"fault_rate": rates, "allowance": np.zeros(len(names))}
    changed = {name: np.where(dependent, value, getattr(model.trust, name)) for name, value in applied.items()}
    network = network_of(model.classes, model.prior, model.sources, tables, network)
    return replace(model, network=network, trust=replace(model.trust, **changed))


def _first_guess(
    skeleton: Network, alone: Mapping[str, Floats], state: TrainingState, sources: Mapping[str, Source]
) -> tuple[Network, list[Any]]:
    """Start each source from its table given the class `alone`. The pseudo-counts draw sparse rows back to that."""
    tables = [state.class_shares]
    pseudo_counts = list[Any]([1.0])
    for node, name in enumerate(map(str, skeleton.names[1:]), start=1):
        shape = skeleton.shape(skeleton.family(node))
        parents = skeleton.parents[node]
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
