"""The Bayesian engine: sources declared as a pgmpy network, which is compiled and does all the inference."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.exponents import MAX_EXPONENT, Exponents
from consilience.core.numerics import Floats, log_of
from consilience.core.states import state_array
from consilience.core.wording import require_known
from consilience.inference.graph import IMPOSSIBLE, distributions
from consilience.inference.schedule import smoothed
from consilience.inference.tempering import Normalisation, require_normalisation
from consilience.models import tables
from consilience.models.compiled import CompiledFusion
from consilience.models.fusion import Fusion
from consilience.models.result import Result, labels_variable
from consilience.models.settings import by_source, class_mix
from consilience.models.sources.base import Source

DEFAULT_FAULT_RATE = 0.01


class Evidence(NamedTuple):
    """What a fusion feeds to its network, in the form that `Graph.infer` takes."""

    evidence: dict[Hashable, Any]
    nu: dict[Hashable, Any]


class BayesFusion(Fusion):
    """Fuse sources by Bayes' rule, allowing for each to be weak, redundant or now and then wrong.

    Source i has a table T_i of its reports by class, and evidence e_i. With the fault rate eps_i, its report is
    unrelated to the class, which makes its message `m_i = (1 - eps_i) T_i @ e_i + eps_i mix @ T_i @ e_i`. Then

        posterior = normalise(prior * prod_i m_i ** nu_i)

    A missing source drops out of the product.

    Parameters
    ----------
    sources : mapping from name to source, optional
        By default the kinds are inferred from `X`; `summary` shows them.
    prior : "learn", "uniform" or mapping
        The mix of classes where the model is used. "learn" takes that of the training rows.
    nu : float or mapping
        The exponents. 0 silences a source, and 1/3 suits each of three copies.
    fault_rate : float or mapping
    random_state : int, RandomState or None

    Attributes
    ----------
    classes_ : array
        The labels, and any further class that a `Scores` source has a column for.
    sources_ : dict
        The fitted sources.
    graph_ : Graph
    """

    def __init__(
        self,
        sources: Mapping[str, Source] | None = None,
        *,
        prior: Any = "learn",
        nu: Any = 1.0,
        fault_rate: Any = DEFAULT_FAULT_RATE,
        random_state: Any = 0,
    ) -> None:
        self.sources = sources
        self.prior = prior
        self.nu = nu
        self.fault_rate = fault_rate
        self.random_state = random_state

    @classmethod
    def naive(cls, sources: Mapping[str, Source] | None = None, **settings: Any) -> Self:
        """Return plain naive Bayes: the product rule, with every source fully trusted."""
        return cls(sources, **{"nu": 1.0, "fault_rate": 0.0} | settings)

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Fit the sources and their tables. Rows of one of the `groups` are always held out together."""
        batch, training, sources, reports = self._fit_sources(X, y, groups, sample_weight)
        names, classes, mix = list(sources), training.classes, training.mix
        learn_prior = isinstance(self.prior, str) and self.prior == "learn"
        prior = mix if learn_prior else class_mix(self.prior, classes.tolist(), "prior")
        nu = np.nan_to_num(by_source(self.nu, names, "nu", most=MAX_EXPONENT), nan=1.0)
        fault_rate = np.nan_to_num(by_source(self.fault_rate, names, "fault_rate", most=1), nan=DEFAULT_FAULT_RATE)
        leaves, rows, accuracy = [], [], []
        for (name, source), rate in zip(sources.items(), fault_rate, strict=True):
            table, likelihoods = np.eye(len(classes)), reports[name]
            if source.states_ is not None:
                pseudo_count = 1.0 if source.pseudo_count is None else source.pseudo_count
                counts = tables.count(reports[name], len(source.states_), training)
                table = tables.frequencies(counts, pseudo_count)
                likelihoods = tables.held_out_likelihoods(reports[name], counts, pseudo_count, training)
            heard = tables.is_present(reports[name]) & training.labelled
            right = (likelihoods[heard] * mix).argmax(axis=1) == training.labels[heard]
            leaves.append(tables.with_faults(table, rate, mix))
            rows.append(int(heard.sum()))
            accuracy.append(np.average(right, weights=training.weights[heard]) if heard.any() else np.nan)
        self._compiled = CompiledFusion(classes, prior, sources, leaves, nu)
        self.graph_ = self._compiled.graph
        self.prior_, self.nu_, self.fault_rate_, self._mix = prior, nu, fault_rate, mix
        self._rows, self._accuracy = rows, accuracy
        self._adopt(X, batch, training, sources)
        return self

    def infer(self, X: Any, nu: Any = None, *, prior: Any = None, normalise: Normalisation | None = None) -> xr.Dataset:
        """Fuse each row, and explain the answer.

        Parameters
        ----------
        nu : optional
            Exponents to use in place of the fitted ones: a number; a mapping from source to a number or to one number
            a row; or an array, DataFrame or DataArray over sources, or over rows and sources.
        prior : "uniform" or mapping, optional
            The mix of classes to use in place of the fitted one.
        normalise : {"rest", "all"}, optional
            Make the exponents of the N sources present in a row sum to N, by changing those that are 1, or all.

        Returns
        -------
        Dataset
            `probability`, `decision`, `entropy`, `conflict`, `present`, `support`, `fault` and `log_likelihood`.
            If fully trusted sources rule out every class, the row gets the prior, a conflict of 1 and a warning.
        """
        batch, exponents = self._query(X, nu, normalise)
        compiled, classes = self._compiled, self.classes_
        shares = None if prior is None else class_mix(prior, classes.tolist(), "prior")
        posterior, messages, likelihood = compiled.posterior(shares), compiled.messages(), compiled.likelihood(shares)
        log_prior = log_of(self.prior_ if shares is None else shares)
        result, log_likelihood = Result(batch, list(self.sources_), classes), np.empty((batch.rows, 1))

        def work(rows: slice) -> None:
            observed, nu = compiled.observe(batch, rows, exponents, normalise)
            batch.ledger.note(None, IMPOSSIBLE, posterior.run(observed, nu, result.probability[rows]), rows.start)
            likelihood.run(observed, None, log_likelihood[rows])
            sent = np.empty((rows.stop - rows.start, len(nu), len(classes)))
            messages.run(observed, None, sent.reshape(len(sent), -1))
            result.explain(rows, sent, observed.codes.T >= 0, nu.T, self.fault_rate_, self._mix, log_prior)

        self._for_chunks(batch, work, messages.row_cost)
        return result.dataset().assign(log_likelihood=("sample", log_likelihood[:, 0]))

    def impute(self, X: Any, nu: Any = None, *, normalise: Normalisation | None = None) -> xr.Dataset:
        """Return what the other sources predict for each source, whether or not it reported: its forward message.

        For each source there is a distribution `<source>`, over `sample` and `<source>_state`, and the reading that
        goes with its most probable state, `<source>_value`. For a classifier, the states are the classes.
        """
        batch, exponents = self._query(X, nu, normalise)
        compiled, forwards = self._compiled, self._compiled.forwards()
        out = np.empty((batch.rows, forwards.width))

        def work(rows: slice) -> None:
            observed, nu = compiled.observe(batch, rows, exponents, normalise)
            batch.ledger.note(None, IMPOSSIBLE, forwards.run(observed, nu, out[rows]), rows.start)

        self._for_chunks(batch, work, forwards.row_cost)
        parts = [out[:, columns] for columns in forwards.columns]
        imputed = distributions(self.graph_.network, [port.node for port in compiled.ports], parts, "sample")
        values = {}
        for (name, source), part in zip(self.sources_.items(), parts, strict=True):
            typical = self.classes_ if source.states_ is None else state_array(source.typical_readings())
            values[f"{name}_value"] = labels_variable("sample", typical[part.argmax(axis=1)])
        return imputed.assign(values).assign_coords(batch.coordinate())

    def context(self, label: Any) -> xr.Dataset:
        """Return what each source is expected to report, given the class: one distribution over its states."""
        self._require_fitted()
        require_known([label], self.classes_.tolist(), noun="class", where="context")
        compiled = self._compiled
        forwards = compiled.forwards(np.array([float(other == label) for other in self.classes_.tolist()]))
        out = np.empty((1, forwards.width))
        forwards.run(forwards.blank(1), None, out)
        parts = [out[0, columns] for columns in forwards.columns]
        nodes = [port.node for port in compiled.ports]
        return distributions(self.graph_.network, nodes, parts).assign_coords(label=label)

    def summary(self) -> xr.Dataset:
        """Describe each source: its `kind`, the training `rows` it had, its held-out `accuracy`, `nu`, `fault_rate`."""
        self._require_fitted()
        variables = {
            "kind": [type(source).__name__ for source in self.sources_.values()],
            "rows": self._rows,
            "accuracy": self._accuracy,
            "nu": self.nu_.copy(),
            "fault_rate": self.fault_rate_.copy(),
        }
        return xr.Dataset({k: ("source", v) for k, v in variables.items()}, {"source": list(self.sources_)})

    def to_pgmpy(self) -> Any:
        """Return the fitted `DiscreteBayesianNetwork`. Its class node is called "label"."""
        self._require_fitted()
        return self.graph_.to_pgmpy()

    def evidence(self, X: Any, nu: Any = None, *, normalise: Normalisation | None = None) -> Evidence:
        """Return the evidence and the exponents with which the network of `to_pgmpy` gives this fusion's answers."""
        batch, exponents = self._query(X, nu, normalise)
        compiled, network = self._compiled, self.graph_.network
        observed, nu = compiled.observe(batch, slice(0, batch.rows), exponents, normalise)
        batch.ledger.warn()
        given = Evidence({}, {})
        for position, (name, port) in enumerate(zip(self.sources_, compiled.ports, strict=True)):
            codes, states = observed.codes[position], network.states[port.node]
            if port.soft or port.smoothing:
                soft = observed.likelihoods[:, compiled.posterior().spans[position]]
                vectors = soft if port.soft else smoothed(np.eye(len(states)), port.smoothing)[codes]
                vectors = np.where(codes[:, None] >= 0, vectors, np.nan)
                given.evidence[name] = pd.DataFrame(vectors, batch.index, pd.Index(state_array(states)))
            else:
                given.evidence[name] = pd.Series(np.array([*states, None], dtype=object)[codes], batch.index, object)
            given.nu[name] = pd.Series(np.broadcast_to(nu[position], batch.rows), batch.index)
        return given

    def _query(self, X: Any, nu: Any, normalise: Normalisation | None) -> tuple[Batch, Exponents]:
        require_normalisation(normalise)
        batch = self._read(X)
        return batch, Exponents(nu, list(self.sources_), batch, "source")

    def _probabilities(self, batch: Batch) -> Floats:
        compiled, posterior = self._compiled, self._compiled.posterior()
        out = np.empty((batch.rows, posterior.width))

        def work(rows: slice) -> None:
            batch.ledger.note(None, IMPOSSIBLE, posterior.run(*compiled.observe(batch, rows), out[rows]), rows.start)

        self._for_chunks(batch, work, posterior.row_cost)
        return out
