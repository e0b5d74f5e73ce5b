"""The posterior of a whole fusion: the trust given the labels, and any raters' tables given their answers."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.numerics import Floats
from consilience.core.readings import Ledger
from consilience.core.wording import require_known
from consilience.models.bridges.posterior import TRUST, Rows, TrustModel, draw_trust, labelled_reports
from consilience.models.crowds.agreement import Study
from consilience.models.crowds.correction import unlabelled_share
from consilience.models.crowds.posterior import draw_raters
from consilience.models.crowds.prevalence import estimate_prevalence, redrawn
from consilience.models.crowds.rater_model import SITES
from consilience.models.crowds.roster import err_together, rater_answers, rater_sources
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel

# The most numbers that the draws of the raters' tables may hold.
_MOST_DRAWN = 50_000_000


def draw(
    model: FittedModel,
    state: TrainingState,
    raters: xr.Dataset | None,
    rows: Rows,
    method: str,
    priors: Mapping[str, Any],
    shape: tuple[int, int],
) -> xr.Dataset:
    """Return (chains, draws) draws: of the trust given the labels, and of the `raters` given their answers."""
    require_known(priors, (*TRUST, *SITES), noun="quantity with a prior", where="priors")
    labelled = (rows.labels >= 0).all()
    sites = {name: priors[name] for name in SITES if name in priors}
    if not _can_draw(raters, shape, rows.batch.ledger, required=bool(sites) or not labelled):
        raters = None
    reports = labelled_reports(model, state, rows)
    likelihood = TrustModel(model, state, reports, {name: priors[name] for name in TRUST if name in priors})
    if labelled and raters is None:
        return draw_trust(model, state, likelihood, method, shape)
    # Without labels, a classifier's fault rate is drawn in the rater model, from its agreement with the others.
    faults = {} if len(reports.labels) or labelled else likelihood.priors["fault_rate"]
    faults = {at: prior for at, prior in faults.items() if not [*model.sources.values()][at].needs_others}
    if not len(reports.labels):
        likelihood.priors = {quantity: {} for quantity in TRUST}
    reweighted = _reweighted(model, state, rows)
    drawn, rates = draw_raters(
        model, state, raters, reweighted, priors=sites, faults=faults, method=method, shape=shape
    )
    if not labelled and "prevalence" not in sites and ((rows.labels >= 0).any() or (state.rows.labels >= 0).any()):
        # The rater model assumes independent errors. An estimate from the labels does not, so it takes precedence.
        found = estimate_prevalence(model, state, rows.batch, rows.labels, rows.weights)
        draws = drawn["prevalence"]
        drawn["prevalence"] = draws.copy(data=redrawn(draws.to_numpy(), found, state.settings.seed))
    moved = {} if labelled else _moved_tables(model, state, drawn)
    trust = draw_trust(model, state, likelihood, method, shape, rates, moved)
    return trust.merge(drawn, compat="no_conflicts", join="exact").assign_attrs(drawn.attrs)


def _reweighted(model: FittedModel, state: TrainingState, rows: Rows) -> Rows:
    """If raters have correlated errors, down-weight the unlabelled rows so that they do not outweigh random labels."""
    labelled = rows.labels >= 0
    if state.chosen or not labelled.any() or labelled.all() or not err_together(model, state):
        return rows
    study = Study(answers=rater_answers(model, state, rows.batch), labels=rows.labels, weights=rows.weights)
    share = unlabelled_share(*study.typical_answers(), len(model.classes), chosen=False)
    return replace(rows, weights=rows.weights * np.where(labelled, 1, share))


def _can_draw(raters: xr.Dataset | None, shape: tuple[int, int], ledger: Ledger, *, required: bool) -> bool:
    if raters is None:
        return False
    if raters["is_rule"].all():
        problem = "The raters are all rules, which name one class or abstain. Only labels give those a posterior."
    elif raters["confusion"].size * shape[0] * shape[1] > _MOST_DRAWN:
        problem = f"The draws of the raters' tables would pass the limit of {_MOST_DRAWN:,} numbers. Ask for fewer."
        if not required:
            ledger.remarks.append(f"{problem} Their rates are left out.")
    else:
        return True
    if required:
        raise ValueError(problem)
    return False


def _moved_tables(model: FittedModel, state: TrainingState, drawn: xr.Dataset) -> dict[int, Floats]:
    """Return draws of the prior and each rater's table, by node: the fitted table times each draw over its mean."""
    moved = {}
    fitted = model.network.tables
    ratios = {name: (draws / draws.mean(["chain", "draw"])).fillna(1).to_numpy() for name, draws in drawn.items()}
    if np.array_equal(model.prior, state.class_shares):
        moved[0] = fitted[0] * ratios["prevalence"]
    for at, raters in rater_sources(model, state).items():
        if at in state.priors and at not in model.dependent and not drawn["is_rule"][raters.start]:
            votes = state.priors[at].votes
            leaf = model.leaves[at]
            moved[leaf] = fitted[leaf] * np.where(votes >= 0, ratios["confusion"][:, :, raters.start][..., votes], 1)
    return {node: table / table.sum(axis=-1, keepdims=True) for node, table in moved.items()}
