"""The belief-function engine."""

from collections.abc import Callable, Mapping
from typing import Any, Self, get_args

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.chunks import for_chunks
from consilience.core.numerics import Array, Booleans, Floats, Integers, log_of
from consilience.core.wording import require_choice
from consilience.evidence.chains import Approximation
from consilience.evidence.construction import Construction
from consilience.evidence.decision import ranking
from consilience.evidence.pipeline import DEFAULT_BUDGET, TOTAL_CONFLICT, CustomRule, Pipeline, plan
from consilience.evidence.tuples import BELIEF, PIGNISTIC, PLAUSIBILITY
from consilience.models.fusion import Fusion
from consilience.models.opinions import Correction, Opinions, learn_corrector, messages_of
from consilience.models.result import Result
from consilience.models.sources.base import Source
from consilience.models.trust.experience import Experience
from consilience.models.trust.learning import DEFAULT_ROBUSTNESS, Settings
from consilience.models.trust.memory import Memory
from consilience.models.trust.sample import Replay


class BeliefFusion(Fusion):
    """Fuse sources as belief functions: probabilities -> correction -> masses -> approximation -> rule.

    It takes the same sources and input as `BayesFusion`, and learns the same trust in them. A missing source is left
    out. With no source, or in total conflict, a row gets the prior, a belief of 0 and a plausibility of 1.

    Parameters
    ----------
    sources, prior, random_state
        As for `BayesFusion`.
    rule : "auto", the name of a rule, or a function from a list of `Mass` to a `Mass`
        "auto" is "dpcr" if that fits the `budget`, else "dempster" if that does, else "average".
    alpha, delta, lam
        The rule's options, as in `consilience.evidence.combine`.
    correction : str or None
        - "discount": discount each report by how much likelier it is at fault than the least suspect in its row.
        - "auto": that, and "confusion" too if held-out rows show a clear gain.
        - "accuracy", "sincerity": discount each source by its accuracy a, or by 2a - 1.
        - "confusion", "contextual_confusion": the confusion-set method, with a global or a contextual beta.
        - "contextual": contextual discounting, reinforcement or negating of each contour, by least squares.
    calibrate : bool
        Calibrate the sources and weigh them for redundancy. If False, their probabilities are used as they are.
    construction : {"inverse_pignistic", "ratio", "cumulative", "bayesian"}
    approximation : {"summation", "klx", "inner", "outer"} or None
    k : int
        The most focal sets that the approximation leaves to each source.
    budget : int
        The most combinations of focal sets that one row may need. A named rule that needs more is refused.

    Attributes
    ----------
    classes_, sources_, prior_
        As for `BayesFusion`.
    rule_ : str
        The rule that runs.
    confusion_corrected_ : bool
    """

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
        prior: Any = "learn",
        random_state: Any = 0,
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
        """
        return cls(sources, rule="dpcr", correction="confusion", calibrate=False).set_params(**settings)

    def infer(self, X: Any) -> xr.Dataset:
        """Fuse each row, and explain the answer.

        Returns
        -------
        Dataset
            As from `BayesFusion.infer`, with the pignistic `probability`, and with the `belief` and `plausibility` of
            each label and the flag `total_conflict` in place of `log_likelihood`. The attribute `rule` says which ran.
        """
        batch = self._read(X)
        trust, result = self._experience.trust, Result(batch, list(self.sources_), self.classes_)
        belief, plausibility = np.empty((2, batch.rows, len(self.classes_)))
        in_conflict = np.empty(batch.rows, dtype=bool)

        def keep(rows: slice, own: Opinions, fused: Floats, conflict: Booleans) -> None:
            result.probability[rows], in_conflict[rows] = fused[:, PIGNISTIC], conflict
            belief[rows], plausibility[rows] = fused[:, BELIEF], fused[:, PLAUSIBILITY]
            known = trust.fault_rate, trust.allowance, trust.mix, log_of(self.prior_)
            result.explain(
                rows, messages_of(own.replay, own.present), own.present, own.nu, *known, _ranking(fused, own)
            )

        self._run(batch, 3, keep)
        dimensions = "sample", "label"
        added = {"belief": (dimensions, belief), "plausibility": (dimensions, plausibility)}
        return (
            result.dataset().assign(added).assign(total_conflict=("sample", in_conflict)).assign_attrs(rule=self.rule_)
        )

    def _check(self, sources: int, classes: Array) -> None:
        require_choice(self.correction, (*get_args(Correction), None), "correction")
        self._plan(sources, classes)

    def _plan(self, sources: int, classes: Array) -> Pipeline:
        options = {"alpha": self.alpha, "delta": self.delta, "lam": self.lam}
        shape: dict[str, Any] = {"construction": self.construction, "approximation": self.approximation, "k": self.k}
        return plan(classes.tolist(), sources, rule=self.rule, options=options, budget=self.budget, **shape)

    def _settings(self, names: list[str], seed: int) -> Settings:
        by_row, learned = self.correction in ("auto", "discount"), np.full(len(names), np.nan)
        nu = learned if self.calibrate else np.ones(len(names))
        fault_rate = learned if by_row or self.calibrate else np.zeros(len(names))
        order = np.argsort(np.argsort(names))
        return Settings(nu, fault_rate, bool(self.calibrate), DEFAULT_ROBUSTNESS * by_row, order, seed)

    def _build(
        self, experience: Experience, sources: dict[str, Source], classes: Array, prior: Floats, rows: Memory
    ) -> None:
        pipeline = self._plan(len(sources), classes)
        # A single row can put a class in a confusion set, so those are counted from every row.
        sample = experience.sample(rows if self.correction in ("confusion", "contextual_confusion") else None)
        corrector = learn_corrector(
            Replay(sample, experience.trust), pipeline, prior, self.correction, calibrate=self.calibrate
        )
        self._pipeline, self._corrector = pipeline, corrector
        self.rule_, self.confusion_corrected_ = pipeline.rule_name, bool(corrector.confusions)

    def _probabilities(self, batch: Batch, present: Booleans | None = None) -> Floats:
        out = np.empty((batch.rows, len(self.classes_)))

        def keep(rows: slice, own: Opinions, fused: Floats, conflict: Booleans) -> None:
            out[rows] = fused[:, PIGNISTIC]
            if present is not None:
                present[:, rows] = own.present.T

        self._run(batch, 1, keep)
        return out

    def _ranked(self, batch: Batch, n: int) -> tuple[Floats, Integers]:
        classes = len(self.classes_)
        out, best = np.empty((batch.rows, classes)), np.empty((batch.rows, min(n, classes)), dtype=np.intp)

        def keep(rows: slice, own: Opinions, fused: Floats, conflict: Booleans) -> None:
            out[rows], best[rows] = fused[:, PIGNISTIC], _ranking(fused, own)[:, :n]

        self._run(batch, 1, keep)
        return out, best

    def _replayed(self, replay: Replay, present: Booleans) -> Floats:
        return self._corrector.fused(self._pipeline, replay, present)

    def _run(self, batch: Batch, channels: int, keep: Callable[[slice, Opinions, Floats, Booleans], None]) -> None:
        """Fuse a chunk at a time, and hand each to `keep`."""
        experience = self._experience

        def work(rows: slice) -> None:
            reports = [
                source.report(batch.readings(name, rows)) if name in batch.columns else None
                for name, source in self.sources_.items()
            ]
            sample = experience.sample_of(reports, rows.stop - rows.start)
            own = self._corrector.opinions(Replay(sample, experience.trust), sample.present)
            fused, conflict = self._pipeline.run(own.probabilities, own.present, own.reliability, channels)
            fused[conflict | ~own.present.any(axis=1), PIGNISTIC] = self.prior_
            batch.ledger.note(None, TOTAL_CONFLICT, conflict, rows.start)
            keep(rows, own, fused, conflict)

        threaded = not callable(self.rule) and all(self.sources_[str(name)].threadsafe for name in batch.columns)
        for_chunks(work, batch.rows, 4 * len(self.sources_) * len(self.classes_), threaded=threaded)
        batch.ledger.warn()


def _ranking(fused: Floats, own: Opinions) -> Integers:
    """Summation leaves many classes tied. Those go by the sources' mean probability."""
    mean = (own.probabilities * own.present[..., None]).sum(axis=1) / np.maximum(own.present.sum(axis=1), 1)[:, None]
    return ranking(fused[:, PIGNISTIC], mean)
