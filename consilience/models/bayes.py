"""The Bayesian engine: sources declared as a pgmpy network, which is compiled and does all the inference."""

from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr

from consilience.core.aliases import (
    ClassPrior,
    ExponentsLike,
    PerSource,
    RowValues,
    Seed,
    SourceData,
    Structure,
    Targets,
    Times,
)
from consilience.core.arguments import read_weights
from consilience.core.batch import Batch
from consilience.core.exponents import MAX_EXPONENT
from consilience.core.numerics import Array, Floats
from consilience.core.wording import require_count, require_known, show
from consilience.inference.graph import Graph
from consilience.inference.tempering import Normalisation
from consilience.models.analysis.intervals import intervals
from consilience.models.crowds.predictive import predictive_check
from consilience.models.crowds.rates import DIMENSIONS
from consilience.models.crowds.roster import rater_sources
from consilience.models.crowds.term import PoolTerm
from consilience.models.crowds.unlabelled import have_correlated_errors
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.data.labels import encode_labels, read_labels
from consilience.models.data.settings import ROBUSTNESS, Settings, by_source, read_shares
from consilience.models.engines.base import Engine
from consilience.models.engines.bayes import BayesEngine, Evidence
from consilience.models.engines.overrides import Overrides
from consilience.models.fusion import Fusion
from consilience.models.learning.fitting import learn
from consilience.models.learning.state import TrainingState
from consilience.models.model import CLASS_NODE, FittedModel
from consilience.models.registry import LAST_TERMS, TERMS
from consilience.models.sources.base import Source
from consilience.models.sources.problem import Problem
from consilience.models.terms.declaration import Declaration, require_states
from consilience.models.terms.interactions import InteractionTerm
from consilience.models.terms.structure import Skeleton, prepared, skeleton_in, skeleton_of, subjects_of
from consilience.models.terms.structure_learning import learn_structure
from consilience.models.time.chain import Chain
from consilience.models.time.declaration import unrolled
from consilience.models.time.engine import TimeEngine, chain_of, require_fitted_exponents
from consilience.models.time.stream import Stream
from consilience.models.trust.parameters import Term

if TYPE_CHECKING:
    from consilience.models.bridges.torch_module import FusionModule


class BayesFusion(Fusion):
    """Fuse sources by Bayes' rule, allowing for each to be weak, redundant or sometimes wrong.

    Source i has a conditional probability table T_i of its reports given the class, and gives the evidence e_i. With
    the probability eps_i, its fault rate, a report is unrelated to the class. With s the class distribution of
    training, its message is `m_i = (1 - eps_i) T_i @ e_i + eps_i s @ T_i @ e_i`. The messages are tempered by
    exponents nu_i, which are below 1 for sources that repeat each other (Buonanno et al., 2021):

        posterior = normalise(prior * prod_i m_i ** nu_i)

    A missing source drops out of the product. `Fusion` and `FusionEstimator` describe the inherited methods.

    Parameters
    ----------
    sources : mapping from name to Source, optional
        By default the kind of each source is inferred from `X`, and `summary` shows it.
    structure : Structure, optional
        The Bayesian network, whose class node is "label". By default it is naive Bayes. The tables that it has are
        kept, and the others are learned. A source of any kind may be a child of any nodes, and a source that it leaves
        out is a child of the class. If no edge mentions the class, the class is a parent of every source. "tan" has
        pgmpy search for a tree-augmented naive Bayes network. A node named after a level of `classes` is that level.
    latent_states : int or mapping, default 2
        The number of states of each latent node that no table or classifier describes. In a list of edges, a node is
        latent only if this mapping names it.
    prior : ClassPrior, default "learn"
        The class distribution where the model will be used. "learn" takes that of the training rows, unless the
        network declares it.
    nu : PerSource, default "learn"
        The tempering exponents. Learned ones depend on which sources are present. Given ones are used as they are.
    fault_rate : PerSource, default "learn"
        The probability that a report is unrelated to the class.
    calibrate : bool, default True
        Whether to calibrate each classifier, and to choose the smoothing of each table from the data.
    robustness : float, default 0.5
        The fraction of rows in which to expect some sources to fail, beyond what the training rows show. A higher
        value protects better against a wrong source, and costs a little accuracy when none is wrong.
    joint : bool, default True
        Whether to try an interaction term on the sources' reports, and a covariance term on their numeric readings.
        Each is kept only if it helps on held-out rows, and is tried only if `nu` and the calibration are learned.
    random_state : Seed, default 0
        Seeds the folds and the simulated failures.

    Examples
    --------
    Two voters are each right in four rows of five. If they are independent and agree, the odds are 16 to 1.

    >>> import consilience as cs
    >>> y = (["oak"] * 5 + ["elm"] * 5) * 100
    >>> votes = (["oak"] * 4 + ["elm"] * 5 + ["oak"]) * 100
    >>> X, row = {"ann": votes, "bo": votes}, {"ann": ["oak"], "bo": ["oak"]}
    >>> cs.BayesFusion.naive().fit(X, y).predict_proba(row).round(2).tolist()
    [[0.06, 0.94]]

    But these two are copies of each other. The default model learns that, and counts them once.

    >>> cs.BayesFusion().fit(X, y).predict_proba(row).round(1).tolist()
    [[0.2, 0.8]]
    """

    _engine: BayesEngine

    def __init__(
        self,
        sources: Mapping[str, Source] | None = None,
        *,
        structure: "Structure | None" = None,
        latent_states: int | Mapping[str, int] = 2,
        prior: ClassPrior = "learn",
        nu: PerSource = "learn",
        fault_rate: PerSource = "learn",
        calibrate: bool = True,
        robustness: float = ROBUSTNESS,
        joint: bool = True,
        random_state: Seed = 0,
    ) -> None:
        self.sources = sources
        self.structure = structure
        self.latent_states = latent_states
        self.prior = prior
        self.nu = nu
        self.fault_rate = fault_rate
        self.calibrate = calibrate
        self.robustness = robustness
        self.joint = joint
        self.random_state = random_state

    @classmethod
    def naive(cls, sources: Mapping[str, Source] | None = None, **settings: Any) -> Self:
        """Return plain naive Bayes: the product rule, with every source fully trusted.

        Parameters
        ----------
        sources : mapping from name to Source, optional
            As in the constructor.
        **settings
            Any other arguments of the constructor.

        Returns
        -------
        BayesFusion
            An unfitted fusion with `nu=1`, `fault_rate=0`, `calibrate=False` and `robustness=0`.
        """
        return cls(sources, nu=1.0, fault_rate=0.0, calibrate=False, robustness=0.0).set_params(**settings)

    @property
    def nu_(self) -> Floats:
        """Each source's tempering exponent with all sources present, of shape (sources,)."""
        return self._fitted().trust.nu_all.copy()

    @property
    def fault_rate_(self) -> Floats:
        """Each source's rate of reports that are unrelated to the class, of shape (sources,)."""
        return self._fitted().trust.fault_rate.copy()

    @property
    def joint_(self) -> bool:
        """Whether the interaction term or the covariance term is in use."""
        return any(term.name in ("joint", "covariance") for term in self._fitted().terms)

    @property
    def covarying_(self) -> list[str]:
        """The numeric sources whose readings the covariance term compares, if that term is in use."""
        model = self._fitted()
        return [name for at, name in enumerate(model.sources) if at in model.numeric]

    @property
    def transitions_(self) -> Floats:
        """After a fit on recordings, the probability of the next class given this one, of shape (classes, classes)."""
        return np.array(self._chain().transitions)

    @property
    def novelty_(self) -> float:
        """After a fit on recordings, the exponent that tempers each row's evidence in the Markov chain."""
        return self._chain().novelty

    @property
    def reliance_(self) -> float:
        """After a fit on recordings, the mixture weight of the Markov chain beside each row's own posterior."""
        return self._chain().reliance

    @property
    def graph_(self) -> Graph:
        """A copy of the compiled network. Fitting it leaves the fusion as it is."""
        return self._fitted().graph()

    def infer(
        self,
        X: SourceData,
        nu: "ExponentsLike | None" = None,
        *,
        prior: "ClassPrior | None" = None,
        normalise: Normalisation | None = None,
        sequences: "RowValues | None" = None,
        times: "Times | None" = None,
        look_ahead: bool = True,
    ) -> xr.Dataset:
        """Fuse each row, and explain the answer.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        nu : ExponentsLike, optional
            Exponents to use in place of the fitted ones. An exponent of 0 makes a source count as missing, and one
            below the fitted value makes it count as partly missing, for the other sources' exponents and for the terms.
        prior : ClassPrior, optional
            The class distribution to use in place of the fitted one.
        normalise : {"rest", "all"}, optional
            Make the exponents of the N sources present in a row sum to N, by rescaling those that are 1, or all.
        sequences, times : RowValues and Times of shape (rows,), optional
            As in `fit`. With either, a `BayesFusion` that was fitted on recordings fuses the rows over time.
        look_ahead : bool, default True
            Over time, whether to smooth over the whole recording. If False, each answer uses only the rows up to it.

        Returns
        -------
        Dataset over `sample`, `label` and `source`
            - `probability`, `decision` and `entropy`: the posterior, its most probable class, and its entropy.
            - `conflict`: how far the sources disagree, from 0 to 1.
            - `present` and `unfamiliar`: whether each source reported, and whether its reading was out of distribution.
            - `support`: each source's contribution to the log odds of the decision over the runner-up.
            - `joint`: the same for all further terms together.
            - `fault`: the probability that each report is unrelated to the class.
            - `log_likelihood`: of the row's reports, without tempering.

            If fully trusted sources rule out every class, the row gets the prior, a conflict of 1 and a warning. Over
            time, `fault` is the probability of a lasting failure, and there are also `health`, `episodes` and `path`.

        Examples
        --------
        >>> import numpy as np, consilience as cs
        >>> rng = np.random.default_rng(0)
        >>> y = rng.integers(2, size=200)
        >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
        >>> fusion = cs.BayesFusion().fit(X, y)
        >>> result = fusion.infer({"a": [0.0], "b": [4.0], "c": [-0.2]})
        >>> result["decision"].item(), (result["support"] > 0).values.tolist()
        (0, [[True, False, True]])
        """
        prior = None if prior is None else read_shares(prior, self.classes_.tolist(), "prior")
        with self._read_to_answer(X) as batch:
            if sequences is None and times is None:
                return self._engine.infer(batch, Overrides(nu, normalise), prior)
            require_fitted_exponents(nu, normalise)
            return TimeEngine.of(self._engine, batch, sequences, times, look_ahead, prior).infer(batch)

    def stream(self) -> Stream:
        """Return a filter that takes one record at a time. The fusion must have been fitted on recordings.

        Returns
        -------
        Stream
        """
        return Stream(self._fitted())

    def impute(
        self, X: SourceData, nu: "ExponentsLike | None" = None, *, normalise: Normalisation | None = None
    ) -> xr.Dataset:
        """Predict each source's report from the other sources, whether or not it reported. This is its forward message.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        nu : ExponentsLike, optional
            Exponents to use in place of the fitted ones, as in `infer`.
        normalise : {"rest", "all"}, optional
            As in `infer`.

        Returns
        -------
        Dataset
            For each source, the distribution `<source>` over `sample` and `<source>_state`, and `<source>_value`, a
            typical reading of its most probable state. A classifier's states are the classes.
        """
        with self._read(X) as batch:
            return self._engine.impute(batch, Overrides(nu, normalise, terms=False))

    def context(self, label: Hashable) -> xr.Dataset:
        """Return the distribution of each source's report, given the class.

        Parameters
        ----------
        label : hashable
            One of `classes_`.

        Returns
        -------
        Dataset
            For each source, a variable over `<source>_state`.
        """
        require_known([label], self.classes_.tolist(), noun="class", where="context")
        certain = np.array([float(other == label) for other in self.classes_.tolist()])
        return self._engine.context(certain).assign_coords(label=label)

    def posterior(
        self,
        X: SourceData,
        y: "Targets | None" = None,
        *,
        sample_weight: "RowValues | None" = None,
        method: Literal["svi", "nuts"] = "svi",
        priors: Mapping[str, Any] | None = None,
        draws: int = 500,
        chains: int = 2,
    ) -> xr.Dataset:
        """Draw from the posterior of the trust and the tables that were learned. This needs the extra `pyro`.

        Parameters
        ----------
        X : SourceData
            New rows, or those of `fit`, which are then held out just as they were there.
        y : Targets of shape (rows,), optional
            Their labels, with None or NaN where there is none.
        sample_weight : RowValues of shape (rows,), optional
            How many rows each row counts for.
        method : {"svi", "nuts"}, default "svi"
            Stochastic variational inference, or the slower and exact No-U-Turn Sampler.
        priors : mapping, optional
            Pyro distributions for "nu", "fault_rate" or "sharpness": one for all sources, or a mapping by source. The
            sites of `RaterModel`, such as "prevalence", are accepted too.
        draws : int, default 500
            The number of draws in each chain.
        chains : int, default 2
            The number of chains.

        Returns
        -------
        Dataset over `chain` and `draw`, which ArviZ reads
            The `nu`, `fault_rate`, `reliability` and `sharpness` (inverse temperature) of each `source`, and
            `<source>_table` for each source that has a table. The coordinates `r_hat` and `ess` give each source's
            worst diagnostic. With raters, there are also the rates of `raters`, with `rater_r_hat` and `rater_ess`.
        """
        from consilience.models.bridges.posterior import Rows
        from consilience.models.posterior import draw

        model = self._fitted()
        state = self.training_
        batch = self._read(X)
        labels = encode_labels(read_labels(y, batch), model.classes)
        weights = read_weights(sample_weight, batch)
        raters = self.raters() if rater_sources(model, state) else None
        rows = Rows(batch=batch, labels=labels, weights=weights)
        with batch:
            return draw(model, state, raters, rows, method, priors or {}, (chains, draws))

    def predictive_check(self, posterior: xr.Dataset, X: SourceData) -> xr.DataTree:
        """Run a posterior predictive check: simulate the raters' answers from each draw, to compare with the real ones.

        Parameters
        ----------
        posterior : Dataset
            A result of `posterior`.
        X : SourceData
            The raters' answers. Each row is one item, so write out any row that stands for several.

        Returns
        -------
        DataTree, which ArviZ reads
            The groups `posterior`, `posterior_predictive` and `observed_data`. The last two hold each rater's
            `answer_share` and `agreement` with the others, and the fraction of items that are `unanimous`. If more are
            unanimous than were simulated, the raters' errors are correlated, and the intervals are too narrow.
        """
        with self._read(X) as batch:
            return predictive_check(self.model_, self.training_, posterior, batch)

    def intervals(self, posterior: xr.Dataset, X: "SourceData | None" = None, *, level: float = 0.9) -> xr.Dataset:
        """Return credible intervals from posterior draws.

        Parameters
        ----------
        posterior : Dataset
            A result of `posterior`.
        X : SourceData, optional
            Rows whose fused probabilities are to get intervals too.
        level : float, default 0.9
            The posterior probability that each central interval holds.

        Returns
        -------
        Dataset over `bound`, which is "lower", "median" or "upper"
            The `reliability`, `fault_rate` and `nu` of each source, the `prevalence` and the rates of any raters, and
            with `X` the `probability` over `sample` and `label`.
        """
        with nullcontext() if X is None else self._read(X) as batch:
            return intervals(self._fitted(), posterior, batch, level, DIMENSIONS)

    def to_torch(self) -> "FusionModule":
        """Return this fusion as a differentiable `torch.nn.Module`. This needs torch.

        Returns
        -------
        FusionModule
            Its `inputs(X)` turns readings into tensors, and calling it on those gives the log of `predict_proba`.
            With a covariance term, those tensors include the raw readings of the sources in `covarying_`.
        """
        from consilience.models.bridges.torch_module import FusionModule

        return FusionModule(self._fitted())

    def to_pgmpy(self, *, rows: int | None = None) -> Any:
        """Return the fitted network in pgmpy.

        Parameters
        ----------
        rows : int, optional
            After a fit on recordings, unroll the hidden Markov model over this many rows. Its nodes are then called
            "label[0]", "<source>_health[0]" and so on.

        Returns
        -------
        pgmpy.models.DiscreteBayesianNetwork
            Its class node is called "label".
        """
        if rows is None:
            return self.graph_.to_pgmpy()
        require_count(rows, "rows")
        return unrolled(chain_of(self._fitted()), self.classes_.tolist(), [1.0] * rows, list(self.sources_))

    def evidence(
        self, X: SourceData, nu: "ExponentsLike | None" = None, *, normalise: Normalisation | None = None
    ) -> Evidence:
        """Return the evidence and the exponents with which the network of `to_pgmpy` gives this fusion's answers.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        nu : ExponentsLike, optional
            Exponents to use in place of the fitted ones, as in `infer`.
        normalise : {"rest", "all"}, optional
            As in `infer`.

        Returns
        -------
        Evidence
            The pair `(evidence, nu)`. Each maps a node to a value for each row, in the form that `Graph.infer` takes.
        """
        with self._read(X) as batch:
            return self._engine.evidence(batch, Overrides(nu, normalise))

    def _chain(self) -> Chain:
        if (chain := self._fitted().chain) is None:
            raise AttributeError("This fusion was fitted row by row. Call fit(X, y, sequences=...).")
        return chain

    def _require_time(self) -> None:
        """BayesFusion supports sequences."""

    def _engine_for(self, batch: Batch, sequences: Any, times: Any, look_ahead: bool) -> Engine:
        if sequences is None and times is None:
            return self._engine
        return TimeEngine.of(self._engine, batch, sequences, times, look_ahead)

    def _settings(self, names: list[str], seed: int) -> Settings:
        if not (isinstance(self.robustness, Real) and 0 <= self.robustness < 1):
            raise ValueError(f"robustness is {show(self.robustness)}. Give a share of rows from 0 to below 1.")
        nu = by_source(self.nu, names, "nu", most=MAX_EXPONENT)
        return Settings(
            nu=nu,
            fault_rate=by_source(self.fault_rate, names, "fault_rate", most=1),
            calibrate=bool(self.calibrate),
            robustness=float(self.robustness),
            order=np.argsort(np.argsort(names)),
            seed=seed,
            fading=bool(self.calibrate and self.robustness and np.isnan(nu).all()),
            joint=bool(self.joint and self.calibrate and np.isnan(nu).all()),
        )

    @property
    def _declaration(self) -> Declaration | None:
        is_searched = isinstance(self.structure, str) and self.structure == "tan"
        return None if self.structure is None or is_searched else Declaration.of(self.structure, self.latent_states)

    def _resolved(self, X: SourceData, y: Any, sources: Mapping[str, Source] | None, **options: Any) -> Problem:
        if (declaration := self._declaration) is None:
            problem = super()._resolved(X, y, sources, **options)
            # The search may connect any two sources, and each edge multiplies the size of a table, so use few bins.
            for source in problem.sources.values() if self.structure is not None else ():
                source.coarsen()
            return problem
        declaration = declaration.with_levels(Hierarchy.of(options.get("classes")))
        if options.get("classes") is None and (states := declaration.states.get(CLASS_NODE)):
            options |= {"classes": list(states), "keep_order": True}
            shown = pd.Series([] if y is None else np.ravel(y), dtype=object).dropna().unique().tolist()
            if not set(shown) <= set(states):
                require_states(states, shown, "The network", CLASS_NODE)
        problem = super()._resolved(X, y, sources, **options, subjects=partial(subjects_of, declaration))
        return prepared(problem, declaration, sources or ())

    def _learned(
        self, state: TrainingState, sources: Mapping[str, Source], classes: Array, problem: Problem | None
    ) -> tuple[FittedModel, TrainingState]:
        if self.structure is None:
            return learn(state, sources, classes, self._prior(state, classes), TERMS, LAST_TERMS), state
        if problem is None:
            skeleton = skeleton_in(self.model_, sources)
        else:
            declaration = self._declaration
            skeleton = skeleton_of(
                declaration and declaration.with_levels(problem.training.hierarchy), problem, state.rows
            )
        if not self._learns_prior and skeleton.network.parents[skeleton.network.numbers[CLASS_NODE]]:
            raise ValueError(
                "The class has parents, whose tables settle its prior. Leave prior out, or give it to infer."
            )
        prior = None if self._learns_prior else self._prior(state, classes)
        terms: list[type[Term]] = [InteractionTerm]
        if state.imputed and self._needs_pool(state, sources, classes, skeleton):
            terms.append(PoolTerm)
        return learn_structure(state, sources, classes, prior, skeleton, terms)

    def _needs_pool(
        self, state: TrainingState, sources: Mapping[str, Source], classes: Array, skeleton: Skeleton
    ) -> bool:
        """Tell whether a network that rests on unlabelled rows needs the opinion pool as a safeguard.

        Expectation maximisation is confidently wrong if the network omits a dependence. A network that was searched
        for may always omit one. A declared one is trusted unless it has no table of the user's, and the sources
        that it takes to be independent have correlated errors.
        """
        if self._declaration is None:
            return True
        dependent = [at for at, name in enumerate(sources) if name in skeleton.network.numbers]
        # Any one of the dependent sources is still independent of all the sources outside the network.
        one = [at for at in dependent if at not in state.projections][:1]
        independent = [at for at in range(len(sources)) if at not in dependent or at in one]
        return not skeleton.kept and have_correlated_errors(state, sources, classes, independent)

    def _relearned(self, state: TrainingState) -> FittedModel:
        if self.structure is None:
            return super()._relearned(state)
        without_terms = replace(state, settings=replace(state.settings, joint=False))
        return self._learned(without_terms, self.model_.sources, self.classes_, None)[0]
