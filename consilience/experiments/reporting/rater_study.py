"""Tables about the raters and the items, from a fusion that was fitted without labels."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array

from consilience.core.arguments import read_weights
from consilience.core.numerics import Floats, log_of
from consilience.experiments.folds import row_ids
from consilience.models.bayes import BayesFusion
from consilience.models.crowds.predictive import statistics
from consilience.models.crowds.roster import err_together, rater_answers

GUESSING, CONTRARY, FEW = "guessing", "mostly wrong", "few answers"
ANOTHER, EXPERT = "another answer", "an expert"
#: A rater whose skill is within LEAST_SKILL of 0 is guessing. One with fewer than FEWEST_ANSWERS is not judged.
LEAST_SKILL, FEWEST_ANSWERS = 0.2, 10
#: An item below this probability needs another look: an expert's if it has both ENOUGH_ANSWERS and the median number.
CONFIDENT, ENOUGH_ANSWERS = 0.8, 3
# Correlated errors are reported if unanimous items exceed their expected number by this many standard deviations. One
# is enough, because the confusion matrices were fitted to these same answers, which keeps chance excesses small.
_EXCESS_UNANIMITY = 1.0
# That test uses only as many items as keep its (items, classes, classes) array within this size.
_MOST_CELLS = 10_000_000


class RaterStudy:
    """The figures that the report on raters shows. `bounds` is the result of `BayesFusion.intervals`, or None."""

    def __init__(self, fusion: BayesFusion, X: Any, ids: Any, sample_weight: Any, bounds: xr.Dataset | None) -> None:
        self.fusion, self.rates, self.bounds, self._X = fusion, fusion.raters(), bounds, X
        batch = fusion.model_.read(X)
        self.answers = rater_answers(fusion.model_, fusion.training_, batch)
        self.ids, self.weights = row_ids(ids, batch), read_weights(sample_weight, batch)

    @cached_property
    def has_correlated_errors(self) -> bool:
        """Whether the fit found correlated errors, and more items are unanimous than independent raters would make.

        The fitted correlation alone is not evidence enough. It tempers the posterior, so it also rises to offset
        sampling noise in the confusion matrices of raters who are independent.
        """
        if not err_together(self.fusion.model_, self.fusion.training_):
            return False
        raters, classes = self.rates.sizes["rater"], self.answers.classes
        answers = self.answers.take(~self.rates["is_rule"].to_numpy()[self.answers.rater]).without_repeats()
        answered = csr_array((np.ones(len(answers.item)), (answers.item, answers.rater)), (answers.items, raters))
        items = np.flatnonzero(answered.sum(axis=1) > 1)[: _MOST_CELLS // classes**2]
        # For each item, true class and answer, this is the probability that all the item's raters give that answer.
        alike = np.exp(answered[items] @ log_of(self.rates["confusion"].to_numpy()).reshape(raters, -1))
        expected = alike.reshape(-1, classes, classes).sum(axis=2) @ self.rates["prevalence"].to_numpy()
        unanimous, weights = np.count_nonzero(answers.votes[items], axis=1) == 1, self.weights[items]
        deviation = np.sqrt(weights @ (expected * (1 - expected)))
        return bool(weights @ (unanimous - expected) >= _EXCESS_UNANIMITY * deviation)

    @cached_property
    def agreement(self) -> tuple[float, float]:
        """The observed pairwise agreement, and Krippendorff's alpha. Both are NaN if no item has two raters."""
        agreeing, others = self.answers.company()
        weights = self.weights[self.answers.item] * (others > 0)
        totals = np.bincount(self.answers.answer, weights)
        with np.errstate(invalid="ignore", divide="ignore"):
            observed = weights @ (agreeing / np.maximum(others, 1)) / weights.sum()
            chance = totals @ (totals - 1) / (totals.sum() * (totals.sum() - 1))
            return float(observed), float((observed - chance) / (1 - chance))

    @cached_property
    def raters(self) -> pd.DataFrame:
        """One row per rater, the most skilled first. Skill is Youden's J, averaged over the classes by prevalence."""
        rates, shares = self.rates, self.rates["prevalence"].to_numpy()
        by_class = (rates["sensitivity"] + rates["specificity"] - 1).to_numpy()
        # A labelling rule abstains on most items of its class, so it is judged by its precision when it does fire.
        chance = shares[rates["sensitivity"].to_numpy().argmax(axis=1)]
        skill = np.where(rates["is_rule"], (rates["accuracy"] - chance) / (1 - chance), by_class @ shares)
        verdicts = [rates["answers"] < FEWEST_ANSWERS, skill < -LEAST_SKILL, skill < LEAST_SKILL]
        sensitivity = rates["sensitivity"].to_numpy()
        columns = {
            "rater": rates["rater"].to_numpy(),
            "answers": rates["answers"].to_numpy(),
            **self._with_bounds("accuracy"),
            "skill": skill,
            "agreement": statistics(self.answers, self.weights)["agreement"][: len(skill)],
            "best at": self.fusion.classes_[sensitivity.argmax(axis=1)],
            "worst at": np.where(rates["is_rule"], None, self.fusion.classes_[sensitivity.argmin(axis=1)]),
            "note": np.select(verdicts, [FEW, CONTRARY, GUESSING], ""),
        }
        table = pd.DataFrame(columns).assign(judged=~verdicts[0].to_numpy())
        return table.sort_values(["judged", "skill"], ascending=False, kind="stable").drop(columns="judged")

    @cached_property
    def poor(self) -> dict[str, pd.Series]:
        """The raters who are GUESSING, and those who are CONTRARY, the worst first."""
        return {note: self.raters["rater"][self.raters["note"] == note][::-1] for note in (GUESSING, CONTRARY)}

    @cached_property
    def by_class(self) -> pd.DataFrame:
        """One row for each rater and class, in the order of `raters`."""
        names, classes = self.rates["rater"].to_numpy(), self.fusion.classes_
        columns = {"rater": np.repeat(names, len(classes)), "class": np.tile(classes, len(names))}
        table = pd.DataFrame(columns | self._with_bounds("sensitivity") | self._with_bounds("specificity"))
        return table.iloc[(self.raters.index.to_numpy()[:, None] * len(classes) + np.arange(len(classes))).ravel()]

    @cached_property
    def prevalence(self) -> pd.DataFrame:
        given = np.bincount(self.answers.answer, self.weights[self.answers.item], self.answers.classes)
        columns = {"class": self.fusion.classes_, **self._with_bounds("prevalence")}
        return pd.DataFrame(columns | {"share of answers": given / given.sum()})

    def pairs(self, raters: list[int]) -> Floats:
        """Return how often each pair of the given raters agrees, on the items that both answered."""
        answers, own = self.answers, np.isin(self.answers.rater, raters)
        given = pd.DataFrame({"item": answers.item[own], "rater": answers.rater[own], "answer": answers.answer[own]})
        met = given.merge(given, on="item").query("rater_x != rater_y")
        met["all"] = self.weights[met["item"]]
        met["same"] = met["all"] * (met["answer_x"] == met["answer_y"])
        sums = met.groupby(["rater_x", "rater_y"])[["same", "all"]].sum()
        return (sums["same"] / sums["all"]).unstack().reindex(index=raters, columns=raters).to_numpy(float)

    @cached_property
    def items(self) -> pd.DataFrame:
        """One row per item, the least confident first."""
        probability, classes = self.fusion.predict_proba(self._X), self.fusion.classes_
        order, counts = np.argsort(-probability, axis=1), np.bincount(self.answers.item, minlength=len(probability))
        best = probability.max(axis=1)
        backing = self.answers.answer == order[self.answers.item, 0]
        needs = np.where(counts < max(ENOUGH_ANSWERS, np.median(counts)), ANOTHER, EXPERT)
        columns = {
            "item": self.ids,
            "answer": pd.Series(classes[order[:, 0]], dtype=object).where(counts > 0),
            "probability": best,
            "or else": pd.Series(classes[order[:, 1]], dtype=object).where(counts > 0),
            "answers": counts,
            "in favour": np.bincount(self.answers.item[backing], minlength=len(best)),
            "needs": np.where((best < CONFIDENT) | (counts == 0), needs, ""),
        }
        return pd.DataFrame(columns).sort_values("probability", kind="stable")

    def _with_bounds(self, name: str) -> dict[str, Floats]:
        columns = {name: self.rates[name].to_numpy().ravel()}
        if self.bounds is not None:
            for word, bound in (("from", "lower"), ("to", "upper")):
                columns[f"{name} {word}"] = self.bounds[name].sel(bound=bound).to_numpy().ravel()
        return columns
