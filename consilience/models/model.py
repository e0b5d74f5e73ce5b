"""The fitted model: every number that prediction needs, and nothing of the training rows."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from consilience.core.arrays import safe_log
from consilience.core.batch import Batch
from consilience.core.numerics import MISSING, Array, Booleans, Floats
from consilience.core.wording import show
from consilience.inference.graph import Graph
from consilience.inference.network import Network
from consilience.inference.schedule import smoothed
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.data.inputs import read_sources
from consilience.models.data.provenance import recorded_reader, require_same_reader
from consilience.models.sources.base import Source
from consilience.models.trust.corrections import BeliefRule
from consilience.models.trust.dependence import DependentSources, Leaf, Subject
from consilience.models.trust.messages import Messages
from consilience.models.trust.parameters import Parameters, Term, Trust
from consilience.models.trust.reports import Likelihoods, Report, Reports, States, report_of

CLASS_NODE = "label"


@dataclass(frozen=True, kw_only=True, eq=False)
class FittedModel:
    """Fitted sources, the network that holds the prior and their tables, and the trust in each.

    The class is node 0 of the `network`. Each source has a leaf, called by its name. If the source has children, that
    name is a node of its own, and the leaf below it is `<name>_report`. Each of the `terms` has one more leaf.
    Only the belief engine has a `belief`, and only a model that was fitted on recordings a `chain`.
    """

    sources: Mapping[str, Source]
    classes: Array
    network: Network
    trust: Trust
    terms: tuple[Term, ...] = ()
    belief: BeliefRule | None = None
    #: The image reader whose table this model was fitted on, if any, with its settings and detectors.
    reader: dict[str, Any] | None = None
    #: The hidden Markov model of a fit on recordings. Only the package `time` reads it.
    chain: Any = None
    hierarchy: Hierarchy | None = None
    #: The calibration of each dependent source over its own states, and the nodes whose tables the user gave.
    subjects: Mapping[int, Subject] = field(default_factory=dict)
    kept: tuple[Hashable, ...] = ()
    #: The same network as it was declared, if the class has parents there. In `network` their edges are reversed.
    declared: Network | None = None

    @property
    def prior(self) -> Floats:
        return self.network.tables[0]

    @cached_property
    def dependent(self) -> tuple[int, ...]:
        """The positions of the sources that have a given table, a child, or any other parent than the class."""
        parents = self.network.parents
        return tuple(at for at, leaf in enumerate(self.leaves) if at in self.subjects or parents[leaf] != (0,))

    @cached_property
    def leaves(self) -> tuple[int, ...]:
        numbers = self.network.numbers
        return tuple(
            numbers[name if numbers[name] in self.network.leaves else f"{name}_report"] for name in self.sources
        )

    @cached_property
    def hidden(self) -> tuple[int, ...]:
        """The nodes that are neither the class, nor a source's, nor a term's."""
        taken = {CLASS_NODE, *self.sources, *(f"({term.name})" for term in self.terms)}
        return tuple(n for n, name in enumerate(self.network.names) if name not in taken and n not in self.leaves)

    def speaks_of_class(self, source: int) -> bool:
        """Tell whether a classifier's columns are the classes."""
        return self.network.parents[self.leaves[source]][0] == 0

    @cached_property
    def parameters(self) -> Parameters:
        """The same model as plain arrays, for `trust.messages`."""
        network, sources = self.network, list(self.sources.values())
        tables: list[Any] = [
            None if source.states_ is None else np.ascontiguousarray(smoothed(network.tables[leaf], source.smoothing).T)
            for source, leaf in zip(sources, self.leaves, strict=True)
        ]
        dependent = None
        if nodes := {source: self.leaves[source] for source in self.dependent}:
            leaves = [
                Leaf.of(network.tables[leaf], self._own_trust(at), sources[at].smoothing) for at, leaf in nodes.items()
            ]
            dependent = DependentSources.of(network, nodes, leaves)
            for at, (source, leaf) in enumerate(zip(nodes, leaves, strict=True)):
                if not (leaf.scored and self.speaks_of_class(source)):
                    tables[source] = dependent.by_itself(at, safe_log(smoothed(leaf.table.T, leaf.smoothing).T))
        return Parameters(
            prior=self.prior, trust=self.trust, tables=tuple(tables), dependent=dependent, terms=self.terms
        )

    def _own_trust(self, source: int) -> Trust:
        """Return the trust in one dependent source, with its own states for classes."""
        trust = self.trust.take([source])
        if trust.is_classifier[0] and self.speaks_of_class(source):
            return trust
        none = np.zeros(self.network.sizes[self.leaves[source]])
        subject = self.subjects.get(source, Subject(shares=none, failure_shares=none, bias=none))
        no_shift: dict[str, Any] = dict.fromkeys(("class_shift", "class_shift_alone"), np.zeros((1, 0, 0)))
        return replace(
            trust,
            class_shares=subject.shares,
            failure_shares=subject.failure_shares,
            bias=subject.bias[None],
            **no_shift,
        )

    def with_tables(self, tables: Mapping[int, Floats]) -> "FittedModel":
        """Replace the tables of some nodes. That of node 0 is the prior."""
        merged = tuple(tables.get(node, table) for node, table in enumerate(self.network.tables))
        return replace(self, network=replace(self.network, tables=merged))

    def with_term(self, term: Term) -> "FittedModel":
        grown = self._with_child(f"({term.name})", self.network.states[0], CLASS_NODE, np.eye(len(self.classes)))
        return replace(grown, terms=(*self.terms, term))

    def with_hierarchy(self, hierarchy: Hierarchy | None) -> "FittedModel":
        """Add each coarser level as a deterministic child of a finer one, unless the declared network has it."""
        model = replace(self, hierarchy=hierarchy)
        if hierarchy is None:
            return model
        finer, above = CLASS_NODE, np.eye(len(self.classes))
        for level, names, table in hierarchy.tables():
            if level in self.sources or level == "sample":
                raise ValueError(f"The hierarchy's level {show(level)} has the name of a source. Rename one of them.")
            if level in self.kept:
                continue
            model = model._with_child(level, tuple(names), finer, np.sign(above.T @ table))
            finer, above = level, table
        return model

    def _with_child(self, name: str, states: tuple[Any, ...], parent: str, table: Floats) -> "FittedModel":
        def grown(network: Network) -> Network:
            parents = (*network.parents, (network.numbers[parent],))
            return Network((*network.names, name), (*network.states, states), parents, (*network.tables, table))

        return replace(self, network=grown(self.network), declared=self.declared and grown(self.declared))

    def graph(self) -> Graph:
        """Return a graph with copies of the tables, so that fitting it leaves the model as it is."""
        network = self.declared or self.network
        copied = replace(network, tables=tuple(table.copy() for table in network.tables))
        return Graph(copied, None, latents=[self.network.names[node] for node in self.hidden])

    def read(self, X: Any, owner: str = "the fusion") -> Batch:
        if isinstance(X, Batch):
            return X
        if self.reader:
            require_same_reader(self.reader, recorded_reader(X))
        return read_sources(X, list(self.sources), owner)

    def classified(self, X: Any) -> Batch:
        """Read `X` and run the classifiers. The batch can stand for `X` in any number of questions to this model."""
        batch = self.read(X)
        names = [name for name in compress(self.sources, self.trust.is_classifier) if name in batch.columns]
        return replace(batch, reports={name: self.sources[name].report(batch.readings(name)) for name in names})

    def report(self, position: int, name: str, batch: Batch, rows: slice) -> Report:
        if name in batch.reports:
            return Likelihoods(batch.reports[name][rows])
        if name in batch.columns:
            return report_of(self.sources[name].report(batch.readings(name, rows)))
        if self.trust.is_classifier[position]:
            return Likelihoods(np.full((rows.stop - rows.start, self.network.sizes[self.leaves[position]]), np.nan))
        return States(np.full(rows.stop - rows.start, MISSING))

    def reports(self, batch: Batch, rows: slice | None = None) -> Reports:
        """Have the sources report on some rows of a batch."""
        rows = rows or slice(0, batch.rows)
        reports = [self.report(position, name, batch, rows) for position, name in enumerate(self.sources)]
        found = Reports.of(reports, self.parameters.tables, self.trust.class_shares)
        return replace(found, numbers=self.numbers(batch, rows))

    @cached_property
    def numeric(self) -> tuple[int, ...]:
        """The positions of the sources whose raw readings a term uses."""
        return tuple(at for term in self.terms for at in getattr(term, "numeric", ()))

    def numbers(self, batch: Batch, rows: slice) -> dict[int, Any]:
        """Return the raw readings of the `numeric` sources that the batch has."""
        named = list(self.sources.items()) if self.numeric else []
        given = [(at, *named[at]) for at in self.numeric if named[at][0] in batch.columns]
        return {at: source.numbers(batch.readings(name, rows)) for at, name, source in given}

    def fused(self, messages: Messages, present: Booleans) -> Floats:
        """Return the probabilities of rows that have already reported, from the sources that are `present`."""
        return np.exp(messages.log_posterior(present)) if self.belief is None else self.belief.fused(messages, present)

    def is_threadsafe(self, batch: Batch) -> bool:
        return all(self.sources[str(name)].threadsafe for name in batch.columns)


def network_of(classes: Array, prior: Floats, sources: Mapping[str, Source], tables: Sequence[Floats]) -> Network:
    """Return the naive network, in which each source is a leaf below the class."""
    labels = tuple(classes.tolist())
    states = (tuple(source.states_ or labels) for source in sources.values())
    return Network((CLASS_NODE, *sources), (labels, *states), ((), *[(0,)] * len(sources)), (prior, *tables))
