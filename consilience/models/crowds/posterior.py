"""Sample the posterior of the prevalence and the raters' rates from `RaterModel`. See docs/guides/uncertainty.md."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from scipy.special import logit

from consilience.core.extras import needing
from consilience.core.numerics import Floats
from consilience.models.bridges.posterior import Rows
from consilience.models.bridges.sampling import convergence, sample
from consilience.models.crowds.answers import Answers
from consilience.models.crowds.panel import sums_by
from consilience.models.crowds.rater_model import RaterModel
from consilience.models.crowds.rates import DIMENSIONS, rates
from consilience.models.crowds.roster import known_of_raters, rater_answers, rater_sources
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.trust.messages import LEAST_MESSAGE, Messages

with needing("pyro"):
    import pyro
    import torch

# Draws are evaluated in batches that hold about this many numbers.
_BATCH_VALUES = 400_000


def draw_raters(
    model: FittedModel,
    state: TrainingState,
    raters: xr.Dataset | None,
    rows: Rows,
    *,
    priors: Mapping[str, Any],
    faults: Mapping[int, Any],
    method: str,
    shape: tuple[int, int],
) -> tuple[xr.Dataset, dict[int, Floats]]:
    """Return draws of the `raters`' rates, and of the fault rate of each classifier that has a prior in `faults`."""
    classes = len(model.classes)
    answers = rater_answers(model, state, rows.batch)
    fitted = np.empty((0, classes, classes)) if raters is None else raters["confusion"].to_numpy()
    rules = np.zeros(answers.raters, dtype=bool)
    rules[: len(fitted)] = False if raters is None else raters["is_rule"]
    # The Pyro model does not generate when a labelling rule fires, so rules enter with their fitted likelihoods.
    fired = rules[answers.rater]
    votes = np.log(fitted[answers.rater[fired], :, answers.answer[fired]] + LEAST_MESSAGE)
    beside = _OtherEvidence(model, state, rows, faults, sums_by(answers.item[fired], votes, answers.items))
    answers = answers.take(~fired)

    program = RaterModel(
        answers.item, answers.rater, classes, priors=priors, items=answers.items, raters=answers.raters
    )
    given = {"answer": answers.answer, "label": rows.labels, "weight": rows.weights, "answer_weight": answers.weight}
    given["known"] = known_of_raters(model, state, answers.raters)
    tensors = {name: torch.tensor(values) for name, values in given.items()}
    size = classes * (len(answers.item) + answers.items + answers.raters * classes)
    start = _start(fitted, rules, state.class_shares, answers)
    batch = _BATCH_VALUES // size
    sites, notes = sample(lambda: program(**tensors, beside=beside()), method, shape, state.settings.seed, start, batch)

    prevalence, confusion = (part.numpy() for part in pyro.poutine.condition(program.parameters, sites)())
    confusion = np.where(rules[:, None, None], np.nan, confusion)[..., : len(fitted), :, :]
    found = rates(
        np.broadcast_to(confusion, shape + fitted.shape), np.broadcast_to(prevalence, (*shape, classes)).copy()
    )
    drawn = xr.Dataset({name: (("chain", "draw", *DIMENSIONS[name]), values) for name, values in found.items()})
    drawn = drawn.assign_attrs({f"raters_{name}": value for name, value in notes.items()})
    fault_rates = {at: sites[f"fault_rate{at}"].numpy() for at in faults}
    if raters is None:
        return drawn[["prevalence"]].assign_coords(label=model.classes), fault_rates
    r_hat, ess = convergence(found["sensitivity"])
    diagnostics = {"rater_r_hat": ("rater", r_hat), "rater_ess": ("rater", ess)}
    hierarchy = {name: (("chain", "draw"), sites[name].numpy()) for name in ("spread", "likeness") if name in sites}
    return drawn.assign(hierarchy).assign_coords(raters.coords).assign_coords(diagnostics), fault_rates


class _OtherEvidence:
    """The log likelihoods of the sources that are not raters: their fitted messages, with sampled fault rates."""

    def __init__(
        self, model: FittedModel, state: TrainingState, rows: Rows, faults: Mapping[int, Any], fixed: Floats
    ) -> None:
        self._priors = faults
        self._evidence = {}
        self._nu = {}
        others = sorted(set(range(len(model.sources))).difference(rater_sources(model, state)))
        if others and (rows.labels < 0).any():
            reports = model.reports(rows.batch)
            messages, nu = Messages(model.parameters, reports).sent(reports.present)
            for at in others:
                if at in faults:
                    self._evidence[at] = torch.tensor(reports.probabilities[at] / model.trust.class_shares)
                    self._nu[at] = torch.tensor(nu[at, :, None])
                else:
                    fixed = fixed + nu[at, :, None] * messages[at]
        self._fixed = torch.tensor(fixed)

    def __call__(self) -> Any:
        total = self._fixed
        for at, prior in self._priors.items():
            rate = pyro.sample(f"fault_rate{at}", prior)[..., None, None]
            total = total + self._nu[at] * ((1 - rate) * self._evidence[at] + rate).log()
        return total


def _start(fitted: Floats, rules: Any, prevalence: Floats, answers: Answers) -> dict[str, Any]:
    """Start the sampler at the fitted rates, which prevents label switching."""
    hits = np.diagonal(fitted, axis1=1, axis2=2).clip(0.01, 0.99)
    usable = ~rules[: len(fitted)]
    typical = hits[usable].mean(axis=0) if usable.any() else np.full(answers.classes, 0.75)
    everyone = np.tile(typical, (answers.raters, 1))
    everyone[np.flatnonzero(usable)] = hits[usable]
    values = {"prevalence": prevalence, "typical_hits": typical, "skill": np.zeros(answers.raters)}
    values |= {"hits": everyone, "hit_log_odds": logit(everyone)}
    return {name: torch.tensor(value) for name, value in values.items()}
