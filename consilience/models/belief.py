"""The fusion of belief functions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, get_args

import numpy as np
import xarray as xr

from consilience.core.aliases import (
    ClassPrior,
    RowValues,
    Seed,
    SourceData,
    Times,
)
from consilience.core.numerics import Array
from consilience.core.wording import require_choice
from consilience.evidence.chains import Approximation
from consilience.evidence.construction import Construction
from consilience.evidence.pipeline import DEFAULT_BUDGET, CustomRule, Pipeline, plan
from consilience.models.crowds.term import PoolTerm
from consilience.models.data.settings import ROBUSTNESS, Settings
from consilience.models.engines.belief import BeliefEngine
from consilience.models.fusion import Fusion
from consilience.models.learning.corrections import learn_belief_rule
from consilience.models.learning.fitting import learn
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.shift.detection import sample
from consilience.models.shift.fading import FadingTerm
from consilience.models.sources.base import Source
from consilience.models.sources.problem import Problem
from consilience.models.terms.interactions import InteractionTerm
from consilience.models.trust.corrections import Correction
from consilience.models.trust.parameters import HeldOut


class BeliefFusion(Fusion):
    """Fuse sources as Dempster-Shafer belief functions.

    Each source's probabilities are corrected, turned into a mass function and approximated, and a rule combines the
    masses. It takes the same sources and input as `BayesFusion`, and learns the same trust in them. A missing source is
    left out. With no source, or in total conflict, a row gets the prior, a belief of 0 and a plausibility of 1.

    Parameters
    ----------
    sources : mapping from name to Source, optional
        By default the kind of each source is inferred from `X`.
    rule : str or callable, default "auto"
        The name of a combination rule, or a function from a list of `Mass` to a `Mass`. "auto" is "dpcr" if that fits
        the `budget`, else "dempster" if that does, and else "dempster_contour".
    alpha, delta, lam : optional
        The rule's options, as in `consilience.evidence.combine`.
    correction : str or None, default "auto"
        - "discount": discount each report by how far its probability of a fault exceeds the lowest in its row.
        - "auto": that, and "confusion" too if it helps on held-out rows. The answer also gets the safeguards of
          `BayesFusion`: out-of-distribution shrinkage, and the opinion pool if some rows have no label.
        - "accuracy", "sincerity": discount each source by its accuracy a, or by 2a - 1.
        - "confusion", "contextual_confusion": the confusion-set method, with a global or a contextual beta.
        - "contextual": contextual discounting, reinforcement or negating of each contour, fitted by least squares.
    calibrate : bool, default True
        Whether to calibrate the sources, temper redundant ones, and calibrate the answer. If False, their
        probabilities are used as they are, and `probability` is the pignistic one.
    construction : {"inverse_pignistic", "ratio", "cumulative", "bayesian"}, default "inverse_pignistic"
        How probabilities become a mass function.
    approximation : {"summation", "klx", "inner", "outer"} or None, default "summation"
        How each mass function is reduced to `k` focal sets.
    k : int, default 10
        The most focal sets that the approximation leaves to each source.
    budget : int, default 100_000
        The most combinations of focal sets that one row may need. A named rule that needs more is refused.
    prior : ClassPrior, default "learn"
        The class distribution where the model will be used. "learn" takes that of the training rows.
    random_state : Seed, default 0
        Seeds the folds and the simulated failures.

    Examples
    --------
    >>> import numpy as np, consilience as cs
    >>> rng = np.random.default_rng(0)
    >>> y = rng.integers(2, size=200)
    >>> X = {name: rng.normal(3.0 * y) for name in "abc"}
    >>> fusion = cs.BeliefFusion().fit(X, y)
    >>> result = fusion.infer({"a": [0.0], "b": [4.0], "c": [-0.2]})
    >>> fusion.rule_, result["decision"].item(), bool((result["belief"] <= result["plausibility"]).all())
    ('dpcr', 0, True)
    """

    _engine: BeliefEngine

    def __init__(
        self,
        sources: Mapping[str, Source] | None = None,
        *,
        rule: str | CustomRule = "auto",
        alpha: float | str | None = None,
        delta: str | None = None,
        lam: float | None = None,
        correction: Correction | None = "auto",
        calibrate: bool = True,
        construction: Construction = "inverse_pignistic",
        approximation: Approximation | None = "summation",
        k: int = 10,
        budget: int = DEFAULT_BUDGET,
        prior: ClassPrior = "learn",
        random_state: Seed = 0,
    ) -> None:
        self.sources = sources
        self.rule = rule
        self.alpha = alpha
        self.delta = delta
        self.lam = lam
        self.correction = correction
        self.calibrate = calibrate
        self.construction = construction
        self.approximation = approximation
        self.k = k
        self.budget = budget
        self.prior = prior
        self.random_state = random_state

    @classmethod
    def published(cls, sources: Mapping[str, Source] | None = None, **settings: Any) -> Self:
        """Return the pipeline of Coquin et al. (2020), whose answer is `top(X, 10)`.

        That is the confusion-set correction, inverse pignistic masses, Summation and DPCR, on uncalibrated scores.

        Parameters
        ----------
        sources : mapping from name to Source, optional
            As in the constructor.
        **settings
            Any other arguments of the constructor.

        Returns
        -------
        BeliefFusion
            An unfitted fusion.
        """
        return cls(sources, rule="dpcr", correction="confusion", calibrate=False).set_params(**settings)

    @property
    def rule_(self) -> str:
        """The name of the combination rule that runs."""
        return self._engine.rule.pipeline.rule_name

    @property
    def confusion_corrected_(self) -> bool:
        """Whether the confusion-set correction is in use."""
        return bool(self._engine.rule.confusions)

    def infer(
        self,
        X: SourceData,
        *,
        sequences: "RowValues | None" = None,
        times: "Times | None" = None,
        look_ahead: bool = True,
    ) -> xr.Dataset:
        """Fuse each row, and explain the answer.

        Parameters
        ----------
        X : SourceData
            The readings of the rows, in any form that `fit` takes.
        sequences, times, look_ahead : optional
            Recordings are refused, because only `BayesFusion` fuses over time.

        Returns
        -------
        Dataset over `sample`, `label` and `source`
            As from `BayesFusion.infer`, but with each label's `belief`, `plausibility` and `pignistic` probability, and
            the flag `total_conflict`, in place of `joint` and `log_likelihood`. The attribute `rule` says which ran.
        """
        with self._read_to_answer(X) as batch:
            return self._engine_for(batch, sequences, times, look_ahead).infer(batch)

    def _require_feasible(self, sources: int, classes: Array) -> None:
        require_choice(self.correction, (*get_args(Correction), None), "correction")
        self._pipeline(sources, classes)

    def _pipeline(self, sources: int, classes: Array) -> Pipeline:
        options = {"alpha": self.alpha, "delta": self.delta, "lam": self.lam}
        shape: dict[str, Any] = {"construction": self.construction, "approximation": self.approximation, "k": self.k}
        return plan(classes.tolist(), sources, rule=self.rule, options=options, budget=self.budget, **shape)

    def _settings(self, names: list[str], seed: int) -> Settings:
        by_row = self.correction in ("auto", "discount")
        learned = np.full(len(names), np.nan)
        return Settings(
            nu=learned if self.calibrate else np.ones(len(names)),
            fault_rate=learned if by_row or self.calibrate else np.zeros(len(names)),
            calibrate=bool(self.calibrate),
            robustness=ROBUSTNESS * by_row,
            order=np.argsort(np.argsort(names)),
            seed=seed,
            fading=bool(self.calibrate and self.correction == "auto"),
        )

    def _learned(
        self, state: TrainingState, sources: Mapping[str, Source], classes: Array, problem: Problem | None
    ) -> tuple[FittedModel, TrainingState]:
        groups = {at: own for at, source in enumerate(sources.values()) if (own := source.class_groups()) is not None}
        # Reports at different levels of a hierarchy overlap, so their interaction is learned too.
        settings = replace(state.settings, joint=bool(groups) and state.settings.calibrate)
        terms = [InteractionTerm, PoolTerm] if self.correction == "auto" else [InteractionTerm]
        model = learn(replace(state, settings=settings), sources, classes, self._prior(state, classes), terms)
        pipeline = self._pipeline(len(sources), classes)
        # A single row can put a class in a confusion set, so those are counted from every row.
        every_row = self.correction in ("confusion", "contextual_confusion")
        reports = state.held_out(state.rows if every_row else state.rows.bounded(state.settings.seed))
        rule = learn_belief_rule(model.parameters, reports, pipeline, self.correction, groups, calibrate=self.calibrate)
        parameters = replace(model.parameters, prior=state.class_shares)
        # A combination rule is far slower than a network, so the shrinkage is fitted on a sample of the rows.
        labelled = reports.labelled()
        held_out = HeldOut(
            parameters, labelled.take(sample(len(labelled.labels))), list(sources.values()), classes.tolist(), settings
        )
        return replace(model, belief=replace(rule, fading=FadingTerm.fit(held_out, rule))), state
