"""The analysis of a cross-validation. The findings and all sections read from it, so they cannot disagree."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from consilience.experiments.baselines import alone
from consilience.experiments.discriminant import ALL_COLUMNS
from consilience.experiments.failing import CONDITIONS, MISSING, WRONG
from consilience.experiments.reporting.held_out import HeldOut
from consilience.experiments.reporting.leaks import leak_in
from consilience.experiments.reporting.ranking import NEGLIGIBLE, Decisions, Difference, RankingMetric, catches
from consilience.models.data.inputs import all_readings, read_sources

MAJORITY = "the majority class"
NEEDED, SPARE, KEEP = "needed", "can be dropped", "keep"
BALANCED, AS_IT_IS = "best balance", "no threshold"
#: A difference of this size matters in practice, even where it is not statistically significant.
MATERIAL = 0.02
# The weights of the three CONDITIONS in the choice of the best model.
_WEIGHTS = 4 / 6, 1 / 6, 1 / 6
_RECALLS = 0.5, 0.8, 0.95
_MOST_FAILURE_COUNTS = 6


class Assessment:
    """The figures that a report shows. `ids` name the study's rows; all arrays here list the rows fold by fold."""

    def __init__(self, result: xr.Dataset, held_out: HeldOut, ids: pd.Index) -> None:
        study, rows = held_out.study, held_out.rows
        self.result, self.held_out, self.ids = result, held_out, ids[rows]
        self.classes, self.truth, self.rare = study.classes, study.truth[rows], held_out.rare
        self.metric = RankingMetric.of(self.truth, self.rare, None if study.groups is None else study.groups[rows])
        self.readings = all_readings(read_sources(study.rows(rows)), list(study.sources))

    def decisions(self, model: str) -> Decisions:
        """Return a model's out-of-fold decisions on clean rows. MAJORITY names the constant classifier."""
        return self.held_out.decisions(model) or self.held_out.majority()

    def difference(self, first: str, second: str) -> Difference:
        """Return by how much the first model leads the second in the ranking metric."""
        return self.metric.difference(self.decisions(first), self.decisions(second))

    def accuracy(self, model: str) -> float:
        return float(np.mean(self.decisions(model).decision == self.truth))

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The ranking metric of each model in each condition, and the model's `role`."""
        found = {
            model: [own and self.metric.score(own) for own in (self.held_out.decisions(model, c) for c in CONDITIONS)]
            for model in self.result.indexes["model"]
        }
        found[MAJORITY] = [self.metric.score(self.decisions(MAJORITY))] * len(CONDITIONS)
        scores = pd.DataFrame(found, CONDITIONS, dtype=float).T
        return scores.assign(role=[*self.result["role"].to_numpy(), "floor"])

    def leader(self, role: str, condition: str = "sound") -> str:
        """Return the model with the highest score among those of one role."""
        return str(self.scores[condition][self.scores["role"] == role].idxmax())

    @cached_property
    def best(self) -> str:
        """The first model within one standard error of the best weighted score over the conditions."""
        own = self.scores[self.scores["role"] == "model"][CONDITIONS]
        own = own if len(own) else self.scores[self.scores["role"] == "baseline"][CONDITIONS]
        weights = pd.Series(_WEIGHTS, CONDITIONS)
        worth = own.fillna(0) @ weights
        winner = worth.idxmax()

        def standard_error(model: str) -> float:
            pairs = [[self.held_out.decisions(name, condition) for name in (winner, model)] for condition in CONDITIONS]
            return float(weights @ [self.metric.difference(a, b).error if a and b else 0 for a, b in pairs])

        behind = worth[winner] - worth
        return next(model for model in worth.index if behind[model] <= max(standard_error(model), NEGLIGIBLE))

    @cached_property
    def is_informative(self) -> bool:
        """Whether any model, baseline or source is significantly better than predicting the majority class."""
        return any(
            self.difference(m, MAJORITY).is_significant
            for m in (self.best, self.leader("baseline"), self.leader("source"))
        )

    @cached_property
    def lda_wins(self) -> bool:
        """Whether LDA on all columns is the best baseline, and significantly better than the best model."""
        return self.leader("baseline") == ALL_COLUMNS and self.difference(ALL_COLUMNS, self.best).is_significant

    @cached_property
    def fused_sources(self) -> list[str]:
        """The sources of the best model, if it is a fusion."""
        return self.held_out.sources_of(self.best) if self.scores["role"][self.best] == "model" else []

    @cached_property
    def leaks(self) -> dict[str, str]:
        """The sources that probably leak the label, each with the reason."""
        found = {
            name: leak_in(own, self.decisions(alone(name)).decision, self.truth, self.rare, self.classes)
            for name, own in self.readings.items()
        }
        return {name: how for name, how in found.items() if how}

    @cached_property
    def sources(self) -> pd.DataFrame:
        """Each source's score `alone`, the score `lost` by the best model without it, and the resulting `verdict`.

        Redundant sources can each be dropped, but not all together. So this uses backward elimination: it drops the
        least useful source first, and goes on while the total loss is negligible.
        """
        names = self.fused_sources
        losses = [self.loss_without([name]) for name in names]
        table = pd.DataFrame(losses, pd.Index(names, name="source"), ["lost", "error"])
        table["alone"] = self.scores["sound"].reindex(map(alone, names)).to_numpy()
        table["missing"] = [1 - self.readings[name].present().mean() for name in names]
        table["verdict"] = [NEEDED if loss.is_significant else KEEP for loss in losses]
        table = table.sort_values(["lost", "alone"], ascending=False)
        dropped: list[str] = []
        for name in reversed(table.index[1:]):
            if table["lost"][name] < NEGLIGIBLE and self.loss_without([*dropped, name]).size < NEGLIGIBLE:
                dropped.append(name)
        table.loc[dropped, "verdict"] = SPARE
        return table

    def loss_without(self, sources: list[str]) -> Difference:
        return self.metric.difference(self.decisions(self.best), self.held_out.without(self.best, sources))

    @cached_property
    def failing(self) -> pd.DataFrame:
        """The scores of the best model and the most robust baseline, as more sources go missing or wrong."""
        usual = np.median(np.sum([own.present() for own in self.readings.values()], axis=0))
        counts = np.union1d(np.linspace(0, max(usual, 2), _MOST_FAILURE_COUNTS).round().astype(int), [1])
        scores = {
            f"{model}, {how}": [self.metric.score(self.held_out.failing(model, how, count)) for count in counts]
            for model in (self.best, self.leader("baseline", "one wrong"))
            for how in (MISSING, WRONG)
        }
        return pd.DataFrame(scores, pd.Index(counts, name="sources that fail"))

    @cached_property
    def confusion(self) -> pd.DataFrame:
        counts = self.result["confusion"].sel(model=self.best).transpose("truth", "decision").to_numpy()
        return pd.DataFrame(counts, pd.Index(self.classes, name="truth"), self.classes)

    @cached_property
    def curves(self) -> dict[Any, pd.DataFrame]:
        """The best model's precision-recall curve for each rare class."""
        return {self.classes[label]: self.curve(self.best, at) for at, label in enumerate(self.rare)}

    def curve(self, model: str, rare_position: int) -> pd.DataFrame:
        wanted, score = self.truth == self.rare[rare_position], self.decisions(model).rare[:, rare_position]
        # Thresholds are rounded to short decimals before counting, so that the counts hold for the printed values.
        thresholds, (hits,), (alarms,) = catches(wanted, _rounded_down(score), self.metric.kept[:1])
        rates = {"recall": hits / wanted.sum(), "precision": hits / alarms}
        return pd.DataFrame({"threshold": thresholds, "caught": hits, "false alarms": alarms - hits, **rates})

    @cached_property
    def thresholds(self) -> pd.DataFrame:
        """Operating points for each rare class: no threshold, and the highest thresholds that reach certain recalls.

        One row per class is `advised`: the threshold with the best F1 if that gains materially, and otherwise none.
        """
        counts, parts = self.confusion.to_numpy(), []
        for at, (label, curve) in zip(self.rare, self.curves.items(), strict=True):
            rows, caught, alarms = counts[at].sum(), counts[at, at], counts[:, at].sum()
            plain = [np.nan, caught, alarms - caught, caught / rows, caught / alarms if alarms else np.nan]
            f1 = 2 * curve["caught"] / (curve["caught"] + curve["false alarms"] + rows)
            aims = {f1.idxmax(): BALANCED} if f1.max() > 2 * caught / (alarms + rows) + MATERIAL else {}
            advised = BALANCED if aims else AS_IT_IS
            for recall in _RECALLS:
                aims.setdefault((curve["recall"] >= recall).idxmax(), f"catch {recall:.0%}")
            chosen = pd.concat([pd.DataFrame([plain], columns=curve.columns), curve.loc[sorted(aims)]])
            chosen.insert(0, "aim", [AS_IT_IS, *map(aims.get, sorted(aims))])
            chosen.insert(0, "class", label)
            parts.append(chosen.assign(advised=chosen["aim"] == advised))
        return pd.concat(parts, ignore_index=True)

    @cached_property
    def advice(self) -> pd.DataFrame:
        """The advised row of `thresholds` for each rare class, in their order."""
        return self.thresholds[self.thresholds["advised"]].reset_index(drop=True)

    @cached_property
    def rows(self) -> pd.DataFrame:
        """Each row's id and truth, and what the best model decided."""
        decisions = self.decisions(self.best)
        columns = {"truth": self.classes[self.truth], "decision": self.classes[decisions.decision]}
        frame = pd.DataFrame(columns | {"probability": decisions.confidence})
        if len(self.fused_sources) > 1:
            frame = frame.join(self.held_out.disputes(self.best))
        frame.insert(0, "id" if self.ids.name in (None, *frame) else self.ids.name, self.ids.to_flat_index())
        return frame


def _rounded_down(probability: Any) -> Any:
    """Round each probability down to two significant digits of p or, near 1, of 1 - p."""
    distance = np.clip(np.minimum(probability, 1 - probability), 1e-5, None)
    scale = 10 ** (1 - np.floor(np.log10(distance)))
    return np.floor(probability * scale) / scale
