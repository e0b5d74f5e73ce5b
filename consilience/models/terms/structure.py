"""Extra edges among the sources of a fusion, and latent causes that they share."""

import warnings
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from consilience.core.numerics import Array, Integers
from consilience.core.wording import listing, require_known, show
from consilience.inference.clique_tree import build_tree
from consilience.inference.network import Network
from consilience.models.learning.rows import TrainingRows
from consilience.models.model import CLASS_NODE, FittedModel
from consilience.models.sources.base import Source

# EM holds each table many times over, so a structure gets a smaller budget than `compile` gives a network.
_MAX_STATES = 2**22


def skeleton_of(
    structure: Any, latent_states: Any, sources: Mapping[str, Source], classes: Array, rows: TrainingRows
) -> Network:
    """Return the class and the nodes that edges join, as a network without tables."""
    names = list(sources)
    codes = {name: report.values for name, report in zip(names, rows.reports, strict=True) if sources[name].states_}
    searched = isinstance(structure, str) and structure == "tan"
    edges, latents = (_search_tree(codes, rows.labels), {}) if searched else edges_and_latents(structure, latent_states)
    parents = _parents(edges, latents, names, codes)
    states = {CLASS_NODE: tuple(classes.tolist())} | {name: tuple(range(count)) for name, count in latents.items()}
    states |= {name: tuple(sources[name].states_ or ()) for name in parents if name in sources}
    order = list(parents)
    numbered = tuple(tuple(map(order.index, parents[name])) for name in order)
    skeleton = Network(tuple(order), tuple(states[name] for name in order), numbered, ())
    _require_small(skeleton)
    return skeleton


def edges_and_latents(structure: Any, latent_states: Any) -> tuple[list[Any], dict[str, int]]:
    """Read a DAG or a list of edges, and the number of states of each latent node."""
    edges = list(structure.edges() if hasattr(structure, "edges") else structure)
    if not all(isinstance(edge, tuple | list) and len(edge) == 2 for edge in edges):
        raise ValueError(f"structure is {structure!r}. Give a pgmpy DAG, a list of (parent, child) pairs, or 'tan'.")
    by_name = isinstance(latent_states, Mapping)
    latents = dict.fromkeys(sorted(getattr(structure, "latents", ())), 2 if by_name else latent_states)
    latents |= latent_states if by_name else {}
    for name, count in latents.items():
        if not (isinstance(count, Integral) and int(count) >= 2):
            raise ValueError(f"Latent node {show(name)} has {show(count)} states. Give a whole number, at least 2.")
    return edges, latents


def _search_tree(codes: Mapping[str, Integers], labels: Integers) -> list[Any]:
    """Have pgmpy find the tree of greatest mutual information given the class (Friedman et al. 1997)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        from pgmpy.estimators import TreeSearch

        if len(codes) < 2 or not (labels >= 0).any():
            raise ValueError("structure='tan' needs labels, and at least two Category or Measurement sources.")
        data = pd.DataFrame({CLASS_NODE: labels, **codes})[labels >= 0]
        rng = np.random.default_rng(0)

        def filled(column: pd.Series) -> Any:
            """The search takes no gaps. Another row's value from the same class invents no dependence."""
            known = column[column >= 0]
            return np.where(column >= 0, column, rng.choice(known, len(column)) if len(known) else 0)

        data = data.groupby(CLASS_NODE).transform(filled).assign(**{CLASS_NODE: data[CLASS_NODE]})
        search = TreeSearch(data, root_node=next(iter(codes)), n_jobs=1)
        tree = search.estimate(estimator_type="tan", class_node=CLASS_NODE, show_progress=False)
    return [edge for edge in tree.edges() if CLASS_NODE not in edge]


def _parents(
    edges: list[Any], latents: Mapping[str, int], names: list[str], codes: Mapping[str, Integers]
) -> dict[str, list[str]]:
    """Return the parents of the class and of each node that an edge touches, parents first."""
    where = "structure (which calls the class 'label', and needs its latent nodes declared)"
    require_known((node for edge in edges for node in edge), [*names, *latents, CLASS_NODE], noun="source", where=where)
    if taken := {*latents, *(f"{name}_report" for name in names)}.intersection([*names, CLASS_NODE]):
        name = show(min(taken))
        raise ValueError(f"The structure needs the name {name} for a node of its own. Rename one of the two.")
    extra = [edge for edge in edges if edge[0] != CLASS_NODE or edge[1] in latents]
    dependent = [node for node in dict.fromkeys(node for edge in extra for node in edge) if node != CLASS_NODE]
    if classifiers := [name for name in dependent if name in names and name not in codes]:
        raise ValueError(f"Edges may join only Category and Measurement sources, not {listing(classifiers)}.")
    if any(child == CLASS_NODE for _, child in edges):
        raise ValueError("The class, 'label', can have no parent. Turn that edge round.")
    implied = not any(CLASS_NODE in edge for edge in edges)
    parents: dict[str, list[str]] = {CLASS_NODE: []}
    for node in dependent:
        given = [parent for parent, child in edges if child == node]
        parents[node] = list(dict.fromkeys([CLASS_NODE, *given] if implied and node in names else given))
    try:
        return {node: parents[node] for node in [CLASS_NODE, *TopologicalSorter(parents).static_order()]}
    except CycleError as error:
        raise ValueError(f"The structure has a cycle through {listing(error.args[1])}. Remove an edge.") from None


def _require_small(inner: Network) -> None:
    for node, name in enumerate(inner.names):
        if (size := inner.size(inner.family(node))) > _MAX_STATES:
            raise ValueError(f"The table of {show(name)} would have {size:,} entries. Give it fewer parents or states.")
    build_tree(inner, range(len(inner.names)), _MAX_STATES)


def skeleton_in(model: FittedModel) -> Network:
    """Return the skeleton that a model was fitted with."""
    network = model.network
    inner = [node for node in range(len(network.names)) if node not in model.leaves]
    parents = tuple(tuple(map(inner.index, network.parents[node])) for node in inner)
    return Network(tuple(network.names[n] for n in inner), tuple(network.states[n] for n in inner), parents, ())
