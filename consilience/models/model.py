"""The fitted model: every number that prediction needs, and nothing of the training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np

from consilience.core.arrays import safe_log
from consilience.core.batch import Batch
from consilience.core.numerics import MISSING, Array, Booleans, Floats
from consilience.inference.graph import Graph
from consilience.inference.network import Network
from consilience.inference.schedule import smoothed
from consilience.models.data.inputs import read_sources
from consilience.models.data.provenance import recorded_reader, require_same_reader
from consilience.models.sources.base import Source
from consilience.models.trust.corrections import BeliefRule
from consilience.models.trust.dependence import DependentSources
from consilience.models.trust.messages import Messages
from consilience.models.trust.parameters import Parameters, Term, Trust
from consilience.models.trust.reports import Likelihoods, Report, Reports, States, report_of

CLASS_NODE = "label"


@dataclass(frozen=True, kw_only=True, eq=False)
class FittedModel:
    """Fitted sources, the network that holds the prior and their tables, and the trust in each.

    The class is node 0 of the `network`. Each source has a leaf, called by its name. If edges join the source, that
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
    #: What was learned of time. Only the package `time` reads it.
    chain: Any = None

    @property
    def prior(self) -> Floats:
        return self.network.tables[0]

    @cached_property
    def dependent(self) -> tuple[int, ...]:
        """The positions of the sources that edges join."""
        network = self.network
        return tuple(at for at, name in enumerate(self.sources) if network.numbers[name] not in network.leaves)

    @cached_property
    def leaves(self) -> tuple[int, ...]:
        names = [f"{name}_report" if at in self.dependent else name for at, name in enumerate(self.sources)]
        return tuple(self.network.numbers[name] for name in names)

    @cached_property
    def parameters(self) -> Parameters:
        """The same model as plain arrays, for `trust.messages`."""
        tables: list[Any] = [
            None
            if source.states_ is None
            else np.ascontiguousarray(smoothed(self.network.tables[leaf], source.smoothing).T)
            for source, leaf in zip(self.sources.values(), self.leaves, strict=True)
        ]
        dependent = None
        if self.dependent:
            dependent = DependentSources.of(self.network, {at: self.leaves[at] for at in self.dependent}, tables)
            for source, leaf in zip(dependent.sources, dependent.leaves, strict=True):
                evidence = [safe_log(leaf) if other is leaf else 0 * other[:1] for other in dependent.leaves]
                tables[source] = np.exp(dependent.log_message(evidence))
        return Parameters(
            prior=self.prior, trust=self.trust, tables=tuple(tables), dependent=dependent, terms=self.terms
        )

    def with_term(self, term: Term) -> "FittedModel":
        network = Network(
            names=(*self.network.names, f"({term.name})"),
            states=(*self.network.states, self.network.states[0]),
            parents=(*self.network.parents, (0,)),
            tables=(*self.network.tables, np.eye(len(self.classes))),
        )
        return replace(self, terms=(*self.terms, term), network=network)

    def graph(self) -> Graph:
        """Return a graph of its own, so that whatever is done to it leaves the model as it is."""
        network = self.network
        inner = {name for node, name in enumerate(network.names[1:], 1) if node not in network.leaves}
        copied = replace(network, tables=tuple(table.copy() for table in network.tables))
        return Graph(copied, None, latents=inner.difference(self.sources))

    def read(self, X: Any, owner: str = "the fusion") -> Batch:
        if isinstance(X, Batch):
            return X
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
            return Likelihoods(np.full((rows.stop - rows.start, len(self.classes)), np.nan))
        return States(np.full(rows.stop - rows.start, MISSING))

    def reports(self, batch: Batch, rows: slice | None = None) -> Reports:
        """Have the sources report on some rows of a batch."""
        rows = rows or slice(0, batch.rows)
        reports = [self.report(position, name, batch, rows) for position, name in enumerate(self.sources)]
        return Reports.of(reports, self.parameters.tables, self.trust.class_shares)

    def fused(self, messages: Messages, present: Booleans) -> Floats:
        """Return the probabilities of rows that have already reported, from the sources that are `present`."""
        return np.exp(messages.log_posterior(present)) if self.belief is None else self.belief.fused(messages, present)

    def is_threadsafe(self, batch: Batch) -> bool:
        return all(self.sources[str(name)].threadsafe for name in batch.columns)


def network_of(
    classes: Array, prior: Floats, sources: Mapping[str, Source], tables: Sequence[Floats], inner: Network | None = None
) -> Network:
    """Give each source a leaf, below the class or below its node in `inner`, which holds what edges join."""
    labels = tuple(classes.tolist())
    inner = inner or Network((CLASS_NODE,), (labels,), ((),), (prior,))
    return Network(
        names=(*inner.names, *(f"{name}_report" if name in inner.names else name for name in sources)),
        states=(*inner.states, *(tuple(source.states_ or labels) for source in sources.values())),
        parents=(*inner.parents, *((inner.numbers.get(name, 0),) for name in sources)),
        tables=(prior, *inner.tables[1:], *tables),
    )
