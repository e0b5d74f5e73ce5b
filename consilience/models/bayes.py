"""The Bayesian engine: sources declared as a pgmpy network, which is compiled and does all the inference."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.exponents import MAX_EXPONENT
from consilience.core.numerics import Array, Floats
from consilience.core.wording import listing, require_known, show
from consilience.inference.graph import distributions
from consilience.inference.tempering import Normalisation
from consilience.models.classes import table_priors
from consilience.models.compiled import CompiledFusion
from consilience.models.fusion import Fusion
from consilience.models.inputs import all_readings
from consilience.models.queries import Evidence, Query
from consilience.models.settings import by_source, class_mix
from consilience.models.sources.base import Source
from consilience.models.sources.scores import Scores
from consilience.models.training import Training, encode_labels, mix_of, read_groups, read_labels, read_weights
from consilience.models.trust import conformal, diagnosis
from consilience.models.trust.experience import Experience, Priors, remember
from consilience.models.trust.learning import Settings
from consilience.models.trust.memory import Memory, sample_size
from consilience.models.trust.sample import Sample

if TYPE_CHECKING:
    from consilience.models.torch_module import FusionModule


_FLAWLESS = (
    "is right on every training row. If its model was trained on these rows, it will be trusted too much: give "
    "held-out scores, such as those of cross_val_predict, or declare it as Features(classifier)."
)


def _remember(reports: list[Array], priors: Priors, training: Training, settings: Settings) -> tuple[Memory, Floats]:
    folds, nu = training.fold_numbers(np.arange(len(training.labels))), np.nan_to_num(settings.nu, nan=1.0)
    return remember(reports, priors, training.labels, training.weights, folds, training.mix, nu)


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
    nu : "learn", float or mapping
        The exponents. Learned ones follow which sources are present; given ones are used as they are.
    fault_rate : "learn", float or mapping
        In a mapping, as in that of `nu`, a source that is left out is learned.
    calibrate : bool
        Correct each classifier's confidence and confusions, and let the data choose how much to smooth each table.
    robustness : float
        The share of rows in which to expect some sources to fail, beyond what the training rows show. More protects
        better against a wrong source, and costs a little accuracy when none is wrong.
    random_state : int, RandomState or None

    Attributes
    ----------
    classes_ : array
        The labels, and any further class that a `Scores` source has a column for.
    sources_ : dict
        The fitted sources.
    prior_, nu_, fault_rate_ : arrays
        By class, and by source. `nu_` holds with all sources present.
    graph_ : Graph
    """

    def __init__(
        self,
        sources: Mapping[str, Source] | None = None,
        *,
        prior: Any = "learn",
        nu: Any = "learn",
        fault_rate: Any = "learn",
        calibrate: bool = True,
        robustness: float = 0.5,
        random_state: Any = 0,
    ) -> None:
        self.sources = sources
        self.prior = prior
        self.nu = nu
        self.fault_rate = fault_rate
        self.calibrate = calibrate
        self.robustness = robustness
        self.random_state = random_state

    @classmethod
    def naive(cls, sources: Mapping[str, Source] | None = None, **settings: Any) -> Self:
        """Return plain naive Bayes: the product rule, with every source fully trusted."""
        return cls(sources, nu=1.0, fault_rate=0.0, calibrate=False, robustness=0.0).set_params(**settings)

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Fit the sources, and learn how far to trust each.

        Rows whose label is None or NaN, or all rows if there is no `y`, teach through the sources' agreement.
        Rows of one of the `groups`, such as a batch, site or subject, are always held out together.
        """
        return self._fit(X, y, groups, sample_weight, None)

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        *,
        forget: float | Literal["auto"] = "auto",
        groups: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Learn trust and tables again, with more labelled rows. Classifiers and quantisers stay as they are.

        Parameters
        ----------
        classes : sequence, optional
            All the classes, for a first call whose rows may not show them all.
        forget : "auto" or float
            The share of their weight that the earlier rows lose, from 0 to 1. "auto" keeps them whole, unless the
            fusion does clearly worse on the new rows; the earlier rows of those classes are then nearly forgotten.
        """
        if forget != "auto" and not (isinstance(forget, Real) and 0 <= forget <= 1):
            raise ValueError(f"forget is {show(forget)}. Give 'auto', or a share from 0 to 1.")
        if "sources_" not in vars(self):
            return self._fit(X, y, groups, sample_weight, classes)
        if classes is not None and not set(classes) <= set(self.classes_.tolist()):
            raise ValueError(
                f"classes are {listing(classes)}, but were {listing(self.classes_)}. To add one, call fit."
            )
        old, new = self._experience, self._new_rows(X, y, groups, sample_weight)
        valid = old.still_valid(new)
        keep = valid if isinstance(forget, str) else np.full(len(valid), 1.0 - forget)
        changed = old.settings.changed or bool(((valid < 1) & (keep < 1)).any())
        settings = replace(self._settings(list(self.sources_), old.settings.seed), changed=changed)
        self._learn(
            old.memory.faded(keep) + new, old.priors, settings, old.expected_faults, self.sources_, self.classes_
        )
        return self

    def _fit(self, X: Any, y: Any, groups: Any, sample_weight: Any, classes: Any) -> Self:
        steady = bool(self.calibrate)
        batch, training, sources, reports = self._fit_sources(
            X, y, groups, sample_weight, classes=classes, steady=steady
        )
        settings = self._settings(list(sources), training.seed)
        priors = table_priors(sources, training.classes, learned=steady)
        memory, faults = _remember(list(reports.values()), priors, training, settings)
        self._learn(memory, priors, settings, faults, sources, training.classes)
        self._adopt(X, batch, training, sources)
        if steady or np.isnan([settings.nu, settings.fault_rate]).any():
            for name, flawless in zip(sources, diagnosis.flawless(self._experience.sample()), strict=True):
                if flawless and isinstance(sources[name], Scores):
                    warnings.warn(f"Source {show(name)} {_FLAWLESS}", stacklevel=3)
        return self

    def _settings(self, names: list[str], seed: int) -> Settings:
        if not (isinstance(self.robustness, Real) and 0 <= self.robustness < 1):
            raise ValueError(f"robustness is {show(self.robustness)}. Give a share of rows from 0 to below 1.")
        nu = by_source(self.nu, names, "nu", most=MAX_EXPONENT)
        fault_rate = by_source(self.fault_rate, names, "fault_rate", most=1)
        return Settings(
            nu, fault_rate, bool(self.calibrate), float(self.robustness), np.argsort(np.argsort(names)), seed
        )

    def _new_rows(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Memory:
        """Have the fitted sources report on labelled rows."""
        batch = self._read(X)
        experience, labels = self._experience, read_labels(y, batch)
        labels.reject(~labels.present(), "Every row needs a label here. Leave out those that have none.")
        codes, weights = encode_labels(labels, self.classes_), read_weights(sample_weight, batch)
        seed = experience.settings.seed
        training = Training(self.classes_, codes, weights, read_groups(groups, batch), seed, experience.mix)
        readings = all_readings(batch, list(self.sources_))
        reports = [source.report_held_out(readings[name]) for name, source in self.sources_.items()]
        batch.ledger.warn()
        return _remember(reports, experience.priors, training, experience.settings)[0]

    def _unlabelled(self, batch: Batch) -> Sample:
        """Have the sources report on rows without labels, or on a random sample of a long batch."""
        experience = self._experience
        rows = np.random.default_rng(0).permutation(batch.rows)[: sample_size(len(self.sources_), len(self.classes_))]
        batch = batch.take(np.sort(rows))
        readings = all_readings(batch, list(self.sources_))
        reports = [source.report(readings[name]) for name, source in self.sources_.items()]
        batch.ledger.warn()
        return experience.sample_of(reports)

    def _learn(
        self,
        memory: Memory,
        priors: Priors,
        settings: Settings,
        faults: Floats,
        sources: dict[str, Source],
        classes: Array,
    ) -> None:
        learn_prior = isinstance(self.prior, str) and self.prior == "learn"
        mix = mix_of(memory.class_counts, steady=settings.calibrate)
        prior = mix if learn_prior else class_mix(self.prior, classes.tolist(), "prior")
        experience = Experience(memory.bounded(settings.seed), priors, settings, mix, faults)
        compiled = CompiledFusion(classes, prior, sources, experience.tables, experience.trust)
        self._experience, self._compiled, self.graph_, self.prior_ = experience, compiled, compiled.graph, prior
        self.nu_, self.fault_rate_ = compiled.trust.nu_all.copy(), compiled.trust.fault_rate.copy()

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
        query = self._query(X, nu, normalise)
        return query.infer(None if prior is None else class_mix(prior, self.classes_.tolist(), "prior"))

    def impute(self, X: Any, nu: Any = None, *, normalise: Normalisation | None = None) -> xr.Dataset:
        """Return what the other sources predict for each source, whether or not it reported: its forward message.

        For each source there is a distribution `<source>`, over `sample` and `<source>_state`, and the reading that
        goes with its most probable state, `<source>_value`. For a classifier, the states are the classes.
        """
        return self._query(X, nu, normalise).impute()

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

    def summary(self, X: Any = None) -> xr.Dataset:
        """Describe each source. With new rows `X`, which need no labels, also say which has begun to fail.

        Returns
        -------
        Dataset over `source`
            `kind`; the training `rows` in which it reported; its held-out `accuracy`; `nu`, with all sources present;
            `fault_rate`, as real rows show it; the `allowance` for further failure; and `gain`, the rise in held-out
            log loss without it, which is near 0 for a source that is useless or that others repeat.
            With `X`, also: the share of rows in which it is `missing`; `new_faults`, the share of its reports that
            have become unrelated to the class since training; and whether that is enough to call it `failing`.
        """
        self._require_fitted()
        experience, trust = self._experience, self._compiled.trust
        variables = {
            "kind": [type(source).__name__ for source in self.sources_.values()],
            "rows": experience.memory.rows_seen,
            **diagnosis.merits(experience.sample(), trust),
            "nu": trust.nu_all,
            "fault_rate": trust.fault_rate,
            "allowance": trust.allowance,
        }
        if X is not None:
            variables |= diagnosis.changes(experience.sample(), self._unlabelled(self._read(X)), trust)
        return xr.Dataset({k: ("source", np.array(v)) for k, v in variables.items()}, {"source": list(self.sources_)})

    def predict_set(self, X: Any, coverage: float = 0.95) -> xr.DataArray:
        """Mark, over `sample` and `label`, a set of classes that holds the true one in the share `coverage` of rows.

        These are conformal sets, calibrated on held-out training rows with the same sources missing. The promise is
        an average over rows like the training rows. The first call takes a few times as long as learning trust did.
        """
        if not (isinstance(coverage, Real) and 0 < coverage < 1):
            raise ValueError(f"coverage is {show(coverage)}. Give a share between 0 and 1, such as 0.95.")
        batch = self._read(X)
        if not (self._experience.memory.labels >= 0).any():
            raise ValueError(
                "predict_set calibrates on labelled rows, and this fusion has none. Use partial_fit(X, y)."
            )
        present = np.empty((len(self.sources_), batch.rows), dtype=bool)
        probability = Query(self._compiled, batch).probabilities(present)
        least = conformal.thresholds(self._experience, self.prior_, present, coverage)
        chosen = probability >= np.minimum(least, probability.max(axis=1))[:, None]
        return xr.DataArray(chosen, {"label": self.classes_}, ("sample", "label")).assign_coords(batch.coordinate())

    def posterior(
        self,
        X: Any,
        y: Any,
        *,
        method: Literal["svi", "nuts"] = "svi",
        priors: Mapping[str, Any] | None = None,
        draws: int = 500,
        chains: int = 2,
    ) -> xr.Dataset:
        """Draw from the joint posterior of the exponents and fault rates, given real rows only. Needs Pyro.

        Parameters
        ----------
        X, y : labelled rows
            New ones, or those of `fit`, which are then held out just as they were there.
        method : {"svi", "nuts"}
        priors : mapping, optional
            Pyro distributions for "nu", "fault_rate" or "sharpness": one for all sources, or a mapping by source.

        Returns
        -------
        Dataset over `chain` and `draw`, which ArviZ reads
            `nu`, `fault_rate`, `reliability` and `sharpness` of each `source`, and `<source>_table` for each that has
            a table. The coordinates `r_hat` and `ess` give each source's worst diagnostic.
        """
        from consilience.models import posterior

        new, experience = self._new_rows(X, y), self._experience
        sample = experience.sample(
            new.bounded(experience.settings.seed), counted=new.digests[0] in experience.memory.digests
        )
        states = {name: source.states_ for name, source in self.sources_.items()}
        return posterior.draw(experience, sample, states, self.classes_, method, priors or {}, (chains, draws))

    def intervals(self, posterior: xr.Dataset, X: Any = None, *, level: float = 0.9) -> xr.Dataset:
        """Return credible intervals from the draws of `posterior`, over `bound`: "lower", "median" and "upper".

        There is one for the `reliability`, `fault_rate` and `nu` of each source and, with `X`, for each fused
        `probability`. Like the draws, these know only real faults, and make no allowance for more.
        """
        from consilience.models import credible

        self._require_fitted()
        return credible.intervals(self, posterior, X, level)

    def to_torch(self) -> "FusionModule":
        """Return this fusion as a differentiable `torch.nn.Module`. Needs torch."""
        from consilience.models.torch_module import FusionModule

        return FusionModule(self)

    def to_pgmpy(self) -> Any:
        """Return the fitted `DiscreteBayesianNetwork`. Its class node is called "label"."""
        self._require_fitted()
        return self.graph_.to_pgmpy()

    def evidence(self, X: Any, nu: Any = None, *, normalise: Normalisation | None = None) -> Evidence:
        """Return the evidence and the exponents with which the network of `to_pgmpy` gives this fusion's answers."""
        return self._query(X, nu, normalise).evidence()

    def _query(self, X: Any, nu: Any, normalise: Normalisation | None) -> Query:
        batch = self._read(X)
        return Query(self._compiled, batch, nu, normalise)

    def _probabilities(self, batch: Batch) -> Floats:
        return Query(self._compiled, batch).probabilities()
