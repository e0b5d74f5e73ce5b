"""Match a declared network to a problem: each node's states and parents, and the subject of each source.

A source's subject is the node whose states it reports. That is the class, unless the network says otherwise.
"""

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

from consilience.core.numerics import MISSING, Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.states import StateCoder, state_array
from consilience.core.wording import listing, require_known, show
from consilience.inference.clique_tree import build_tree
from consilience.inference.network import Network
from consilience.inference.program import Program
from consilience.inference.schedule import Output, Port
from consilience.models.data.training import Training, shares_of
from consilience.models.learning.rows import TrainingRows
from consilience.models.learning.state import TrainingState
from consilience.models.model import CLASS_NODE, FittedModel
from consilience.models.sources.answer import Answer
from consilience.models.sources.base import Source
from consilience.models.sources.category import Category, distinct_values
from consilience.models.sources.classes import scored_counts
from consilience.models.sources.columns import class_named
from consilience.models.sources.kinds import is_classifier
from consilience.models.sources.problem import Problem
from consilience.models.terms.declaration import Declaration, in_order, require_states
from consilience.models.trust.reports import Likelihoods, Report

# EM holds many copies of each table, so a structure gets a lower size limit than `compile` gives a network.
_MAX_STATES = 2**22


class Skeleton(NamedTuple):
    """The network without the plain sources, which are leaves below the class with learned tables.

    A source's first parent is its subject. The tables of the nodes in `kept` are as declared, and the rest are uniform.
    """

    network: Network
    kept: tuple[Any, ...]


def subjects_of(declaration: Declaration, readings: Mapping[str, Readings], classes: Array) -> dict[str, Array]:
    """Return the states that each source reports on, if it has a table or its subject is not the class."""
    return {name: state_array(states) for name, (_, states) in _subjects(declaration, readings, classes).items()}


def _subjects(
    declaration: Declaration, readings: Mapping[str, Readings], classes: Array
) -> dict[str, tuple[Any, Sequence[Any]]]:
    """Return each such source's subject and its states.

    The subject is the parent whose states the source's columns name. Failing that, it is the class if that is a parent,
    and otherwise the first parent.
    """
    known: dict[Any, Sequence[Any]] = dict(declaration.states)
    found: dict[str, tuple[Any, Sequence[Any]]] = {}
    parents = _parents(declaration, readings)
    for name, own in readings.items():
        above = parents.get(name, ())
        if name in known:
            found[name] = name, known[name]
        elif above and above != (CLASS_NODE,) and own.values.ndim == 2 and not Answer.claims(own):
            for parent in set(above).intersection(readings).difference(known):
                if readings[parent].values.ndim == 1:
                    known[parent] = distinct_values(readings[parent].values[readings[parent].present()])
            candidates = known | {CLASS_NODE: classes.tolist()}
            fields = set(map(str, own.fields or ()))
            node = next((parent for parent in above if fields & set(map(str, candidates.get(parent, ())))), None)
            if node is None:
                node = CLASS_NODE if CLASS_NODE in above else above[0]
            if node != CLASS_NODE:
                found[name] = node, known.setdefault(node, list(own.fields or range(own.values.shape[1])))
    return found


def prepared(problem: Problem, declaration: Declaration, declared: Collection[str]) -> Problem:
    """Configure each source for its node: with the states of its table, or with those of its subject.

    `declared` names the sources whose kind the user gave. The kinds of the others were inferred.
    """
    training, readings = problem.training, problem.readings
    subjects = _subjects(declaration, readings, training.classes)
    parents = _parents(declaration, readings)
    # A source that is the subject of a classifier takes that classifier's states.
    given = {node: states for node, states in subjects.values() if node in readings}
    sources, trainings, projections = dict(problem.sources), {}, {}
    for name, source in problem.sources.items():
        if name in given and readings[name].values.ndim == 1 and (name not in declared or source.exact_states):
            sources[name] = _category(source, readings[name], given[name])
            trainings[name] = _training(training, given[name], np.full(len(training.labels), MISSING), steady=False)
        elif name in parents and (parents[name] != (CLASS_NODE,) or any(name in own for own in parents.values())):
            source.coarsen()
        if source.needs_others and name in parents and (name in given or CLASS_NODE not in parents[name]):
            readings[name].refuse("is a Crowd, whose raters name the class. Give it 'label' as a parent, and no table.")
    for name, (node, states) in subjects.items():
        if name not in trainings and is_classifier(sources[name]):
            projections[name] = table = _given_class(declaration, parents, node, states, training.classes)
            trainings[name] = _classifier_training(problem, name, node, states, table)
    return replace(problem, sources=sources, trainings=trainings, projections=projections)


def _category(source: Source, readings: Readings, states: Sequence[Any]) -> Source:
    """Return a categorical source with exactly these `states`."""
    values = getattr(source, "states", None) or distinct_values(readings.values[readings.present()])
    if not set(values) <= set(states):
        require_states(states, values, "The network", readings.name)
    return clone(source).set_params(states=list(states)) if source.exact_states else Category(list(states))


def _training(training: Training, states: Sequence[Any], labels: Integers, **changes: Any) -> Training:
    """Return the `training` with a node's `states` in place of the classes."""
    changes = {"class_shares": np.full(len(states), 1 / len(states))} | changes
    return replace(training, classes=state_array(states), labels=labels, hierarchy=None, **changes)


def _classifier_training(problem: Problem, name: str, node: Any, states: Sequence[Any], table: Floats) -> Training:
    """Return the training of a classifier of `node`: on its readings, or else on its likeliest state by class."""
    training, source, readings = problem.training, problem.sources[name], problem.readings[name]
    is_declared = np.ptp(table, axis=1).any()
    if node != name and node in problem.readings:
        labels = StateCoder(states).encode(problem.readings[node].single())[0].clip(min=MISSING)
    else:
        labels = np.where(training.labelled & is_declared, table.argmax(axis=0)[training.labels], MISSING)
    if source.needs_labels and not ((labels >= 0).any() and training.labelled.any()):
        readings.refuse(
            f"trains a classifier of {show(node)}, which needs labels. Give y, and either a table for that node or a "
            "column of its states; or give it 'label' as a parent."
        )
    if not source.needs_labels and readings.fields:
        require_states(
            states, [class_named(field, state_array(states)) for field in readings.fields], "The network", name
        )
    counts = scored_counts({name: source}, {name: readings}, state_array(states), training.weights)
    counts = counts + np.bincount(labels[labels >= 0], minlength=len(states))
    shares = table @ training.class_shares if is_declared else counts
    return _training(training, states, labels, class_shares=shares_of(shares * 1.0, shrink=False))


def _given_class(
    declaration: Declaration, parents: Mapping[Any, tuple[Any, ...]], node: Any, states: Sequence[Any], classes: Array
) -> Floats:
    """Return P(node | class) as (states, classes), from the declared tables. Other tables are taken as uniform."""
    known = declaration.states | {CLASS_NODE: tuple(classes.tolist()), node: tuple(states)}
    network = _network(parents, {name: known.get(name, (0, 1)) for name in parents}, declaration)
    program = Program(network, (Port(network.numbers[CLASS_NODE]),), (Output("posterior", network.numbers[node]),))
    observed = program.blank(len(classes))
    observed.codes[0] = np.arange(len(classes))
    program.run(observed, None, out := np.empty((len(classes), len(states))))
    return out.T


def _parents(declaration: Declaration, names: Collection[str]) -> dict[Any, tuple[Any, ...]]:
    """Return the parents of each node. If no edge mentions the class, it is a parent of every source."""
    parents = {CLASS_NODE: ()} | declaration.parents
    with_children = set().union(*parents.values())
    absent = [name for name in names if name not in parents]
    for node in parents.keys() - {CLASS_NODE, *names, *declaration.latents, *declaration.states}:
        # If the structure omits a source, an unknown node that is childless or has a similar name is probably a typo.
        is_typo = absent and (node not in with_children or get_close_matches(str(node), absent, 1, 0.8))
        if is_typo or declaration.other_latents is None:
            where = "structure (which calls the class 'label', and needs its latent nodes declared)"
            require_known([node], [*names, *declaration.latents, CLASS_NODE], noun="source", where=where)
    if taken := {*declaration.latents, *(f"{name}_report" for name in names)}.intersection([*names, CLASS_NODE]):
        raise ValueError(
            f"The structure needs the name {show(min(taken))} for a node of its own. Rename one of the two."
        )
    if CLASS_NODE not in with_children and not parents[CLASS_NODE]:
        parents |= {n: (CLASS_NODE, *parents[n]) for n in names if n in parents and n not in declaration.tables}
    try:
        return {node: parents[node] for node in TopologicalSorter(parents).static_order()}
    except CycleError as error:
        raise ValueError(f"The structure has a cycle through {listing(error.args[1])}. Remove an edge.") from None


def _network(
    parents: Mapping[Any, tuple[Any, ...]], states: Mapping[Any, tuple[Any, ...]], declaration: Declaration
) -> Network:
    """Number the nodes, and give each its declared table in the order of these parents and states, or a uniform one."""
    names = list(parents)
    network = Network(
        tuple(names),
        tuple(states[name] for name in names),
        tuple(tuple(map(names.index, parents[n])) for n in names),
        (),
    )
    tables = []
    for node, name in enumerate(names):
        if (size := network.size(network.family(node))) > _MAX_STATES:
            raise ValueError(f"The table of {show(name)} would have {size:,} entries. Give it fewer parents or states.")
        table = np.full(network.shape(network.family(node)), 1 / network.sizes[node])
        if name in declaration.tables:
            table = declaration.tables[name].transpose(*map(declaration.parents[name].index, parents[name]), -1)
            for axis, member in enumerate([*parents[name], name]):
                table = in_order(table, axis, declaration.states[member], states[member], "The network", member)
        tables.append(table)
    build_tree(network, range(len(names)), _MAX_STATES)
    return replace(network, tables=tuple(tables))


def skeleton_of(declaration: Declaration | None, problem: Problem, rows: TrainingRows) -> Skeleton:
    """Build the skeleton for the problem's fitted sources. With no declaration, pgmpy searches for a tree."""
    sources, classes = problem.sources, problem.training.classes
    if declaration is None:
        codes = {
            name: report.values for name, report in zip(sources, rows.reports, strict=True) if sources[name].states_
        }
        declaration = Declaration.of(_search_tree(codes, rows.labels), 2)
    parents = _parents(declaration, sources)
    subjects = _subjects(declaration, problem.readings, classes)
    states: dict[Any, Sequence[Any]] = {
        name: range(declaration.latents.get(name, declaration.other_latents or 2)) for name in parents
    }
    states |= declaration.states | {CLASS_NODE: classes.tolist()}
    states |= {node: own for name, (node, own) in subjects.items() if name in problem.projections}
    for name in parents.keys() & sources.keys():
        source = sources[name]
        subject = subjects[name][0] if name in problem.projections else CLASS_NODE
        if source.states_ is None and subject not in (name, *parents[name]):
            problem.readings[name].refuse("reports on the classes, so it needs 'label' as a parent. Add that edge.")
        parents[name] = tuple(sorted(parents[name], key=lambda parent: parent != subject))
        # The bins of a measurement have no names until it is fitted, so a declared table gives them by position.
        if not (source.ordered and len(source.states_ or ()) == len(declaration.states.get(name, ()))):
            states[name] = source.states_ or states[subject]
    with_children = set().union(*parents.values())
    plain = {name for name in sources if parents.get(name) == (CLASS_NODE,)} - with_children - declaration.tables.keys()
    parents = {name: own for name, own in parents.items() if name not in plain}
    network = _network(parents, {name: tuple(own) for name, own in states.items()}, declaration)
    return Skeleton(network, tuple(declaration.tables))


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
            """Fill missing values from random rows of the same class, which adds no false dependence."""
            known = column[column >= 0]
            return np.where(column >= 0, column, rng.choice(known, len(column)) if len(known) else 0)

        data = data.groupby(CLASS_NODE).transform(filled).assign(**{CLASS_NODE: data[CLASS_NODE]})
        search = TreeSearch(data, root_node=next(iter(codes)), n_jobs=1)
        tree = search.estimate(estimator_type="tan", class_node=CLASS_NODE, show_progress=False)
    return [edge for edge in tree.edges() if CLASS_NODE not in edge]


def skeleton_in(model: FittedModel, sources: Mapping[str, Source]) -> Skeleton:
    """Return the skeleton that a model was fitted with, for its `sources` as they are now."""
    network = model.declared or model.network
    excluded = {*(model.hierarchy.levels if model.hierarchy else ())} - {*model.kept}
    excluded |= {f"{name}_report" for name in sources}
    excluded |= {f"({term.name})" for term in model.terms}
    excluded |= {name for at, name in enumerate(sources) if at not in model.dependent}
    parents = {n: tuple(network.names[p] for p in own) for n, own in zip(network.names, network.parents, strict=True)}
    states = dict(zip(network.names, network.states, strict=True))
    tables = {name: network.tables[network.numbers[name]] for name in model.kept}
    declaration = Declaration(dict(parents), dict(states), tables, {}, None)
    for name, source in sources.items():
        if source.states_ and name not in tables:
            parents[name] = tuple(sorted(parents[name], key=lambda parent: parent != CLASS_NODE))
        if source.states_ and len(source.states_) != len(states[name]):
            states[name] = tuple(source.states_)
    return Skeleton(
        _network({n: own for n, own in parents.items() if n not in excluded}, states, declaration), model.kept
    )


def projected(reports: Mapping[str, Report], problem: Problem) -> dict[str, Report]:
    """Turn the report of each classifier of another node into likelihoods of the class."""
    return {**reports} | {
        name: Likelihoods(reports[name].likelihoods(table)) for name, table in problem.projections.items()
    }


def with_own_reports(state: TrainingState, reports: Mapping[str, Report], problem: Problem) -> TrainingState:
    """Undo `projected` in the rows of a `state`, which from then on projects those reports when it needs to."""
    names, rows = list(problem.sources), state.rows
    own = tuple(reports[n] if n in problem.projections else kept for n, kept in zip(names, rows.reports, strict=True))
    projections = {names.index(name): table for name, table in problem.projections.items()}
    return replace(state, rows=replace(rows, reports=own), projections=projections)
