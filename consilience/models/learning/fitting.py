"""From a problem to held-out reports, and from those to a fitted model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Final

import numpy as np
from threadpoolctl import threadpool_limits

from consilience.core.numerics import Array, Floats
from consilience.core.wording import listing
from consilience.models.constants import AMPLE_ROWS, USUAL_FAULT_RATE
from consilience.models.data.settings import Settings
from consilience.models.data.training import Training
from consilience.models.learning.checking import alarm_levels, better_source, following
from consilience.models.learning.rows import count_rows
from consilience.models.learning.runs import with_runs_held_out
from consilience.models.learning.state import TrainingState
from consilience.models.learning.trust import learn_trust
from consilience.models.model import FittedModel, network_of
from consilience.models.sources import tables
from consilience.models.sources.base import Source
from consilience.models.sources.problem import Problem, require_within_limits
from consilience.models.sources.tables import TablePrior
from consilience.models.trust.parameters import HeldOut, Parameters, Term, Trust
from consilience.models.trust.reports import Report, Reports, report_of

#: If one source beats the fusion, `robustness` is first multiplied by this.
FALLBACK_ROBUSTNESS: Final = 0.1


def fit_sources(problem: Problem) -> dict[str, Report]:
    """Fit each source that needs nothing of the others, and return its held-out reports on the problem's rows."""
    training = problem.training
    return {
        name: report_of(source.fit_report(problem.readings[name], problem.trainings.get(name, training)))
        for name, source in problem.sources.items()
        if not source.needs_others and (training.labelled.any() or not source.needs_labels)
    }


def counted_state(problem: Problem, reports: Mapping[str, Report], settings: Settings) -> TrainingState:
    """Count the labelled rows, on which all sources have reported, and add any counts that the user gave."""
    sources, training = problem.sources, problem.training
    states = sum(len(source.states_ or training.classes) for source in sources.values())
    require_within_limits(len(sources), len(training.classes), states)
    if always_missing := [name for name in sources if not problem.readings[name].present().any()]:
        problem.batch.ledger.remarks.append(
            f"Nothing can be learned of {listing(always_missing)}: missing in every training row."
        )
    priors = table_priors(sources, training.classes, learned=settings.calibrate)
    rows = count_rows([reports[name] for name in sources], priors, training)
    if settings.calibrate and training.groups is None:
        rows = with_runs_held_out(rows, training.class_shares)
    return TrainingState(
        rows=rows.with_counts(known_counts(list(sources.values()), training)),
        priors=priors,
        settings=settings,
        class_shares=training.class_shares,
        expected_faults=np.full(len(sources), USUAL_FAULT_RATE),
    )


def known_counts(sources: Sequence[Source], training: Training) -> dict[int, Floats]:
    """Return the (classes, states) counts that the user gave for any source."""
    given = {at: source.known_table(training.classes) for at, source in enumerate(sources)}
    return {at: counts for at, counts in given.items() if counts is not None}


def table_priors(sources: Mapping[str, Source], classes: Array, *, learned: bool) -> dict[int, TablePrior]:
    """Return the prior of each source that has a table, by its position."""
    with_states = {at: source for at, source in enumerate(sources.values()) if source.states_ is not None}
    return {at: source.table_prior(classes, learned=learned) for at, source in with_states.items()}


def learn(
    state: TrainingState,
    sources: Mapping[str, Source],
    classes: Array,
    prior: Floats,
    terms: Sequence[type[Term]] = (),
    last_terms: Sequence[type[Term]] = (),
    *,
    may_fall_back: bool = True,
) -> FittedModel:
    """Learn the tables, the trust and whichever of the `terms` help, with every source a leaf below the class."""
    settings, shares = state.settings, state.class_shares
    counted = {source: state.table(source) for source in state.priors}
    kept = state.held_out(state.rows.bounded(settings.seed))
    labelled = kept.labelled()
    pool = state.imputed and state.imputed.pool
    # Under selection bias, the best source on the labelled rows need not be the best on the others.
    may_fall_back = may_fall_back and not state.chosen
    # The matrices are small, and BLAS threads would spend longer waiting for each other than working.
    with threadpool_limits(1, "blas"):
        plain = _plain_trust(state, counted)
        parameters = Parameters(prior=shares, trust=learn_trust(kept, settings, plain), tables=())
        held_out = HeldOut(parameters, labelled, list(sources.values()), classes.tolist(), settings, pool)
        parameters = with_terms(held_out, terms)
        if np.isnan(settings.nu).all() and len(sources) > 1 and len(labelled.labels) and may_fall_back:
            parameters = _checked(parameters, kept, settings, plain)
        parameters = with_terms(held_out._replace(parameters=parameters), last_terms)
        parameters = _with_usual_faults(parameters, settings)
        trust = _tempered_for_few_rows(parameters.trust, state)
        # With one source and no labels, its error rate cannot be estimated.
        if len(sources) > 1 or len(labelled.labels):
            trust = replace(trust, alarm=alarm_levels(parameters, kept))
    leaves = [
        counted[source] if source in counted else tables.with_faults(np.eye(len(classes)), rate, shares)
        for source, rate in enumerate(trust.fault_rate)
    ]
    model = FittedModel(
        sources=sources, classes=classes, network=network_of(classes, prior, sources, leaves), trust=trust
    )
    return reduce(FittedModel.with_term, parameters.terms, model)


def with_terms(held_out: HeldOut, kinds: Sequence[type[Term]]) -> Parameters:
    """Try each kind of term in turn, on top of those that were kept before it."""
    parameters = held_out.parameters
    for kind in kinds:
        if term := kind.fit(held_out._replace(parameters=parameters)):
            parameters = replace(parameters, terms=(*parameters.terms, term))
    return parameters


def _plain_trust(state: TrainingState, counted: Mapping[int, Floats]) -> Trust:
    """Return the uncalibrated trust from which learning starts, with the fault rates that the tables imply."""
    settings = state.settings
    shares = state.class_shares
    faults = state.expected_faults.copy()
    for source, table in counted.items():
        # A rule's abstention is no report, and so no fault.
        firing = table.shape[1] - state.priors[source].silent
        unlikely = tables.unlikely_cells(table[:, :firing], shares, state.rows.counts[source].sum())
        faults[source] = tables.fault_share(table[:, :firing], shares, unlikely)
    is_classifier = np.array([source not in counted for source in range(len(faults))])
    fault_rate = np.where(np.isnan(settings.fault_rate), faults, settings.fault_rate)
    trust = Trust.plain(shares, is_classifier, np.nan_to_num(settings.nu, nan=1.0), fault_rate)
    of_scores = state.imputed.nu if state.imputed else np.ones(len(faults))
    agreed = [state.priors[source].nu if source in counted else nu for source, nu in enumerate(of_scores)]
    return replace(trust, nu_all=np.where(np.isnan(settings.nu), agreed, settings.nu))


def _with_usual_faults(parameters: Parameters, settings: Settings) -> Parameters:
    """Reset the fault rate of a source that is uninformative alone, and so looks faulty, but that a term uses."""
    trust = parameters.trust
    read = [at for term in parameters.terms for at in getattr(term, "numeric", ())]
    mistaken = np.isin(np.arange(len(trust.fault_rate)), read) & ~trust.is_classifier & np.isnan(settings.fault_rate)
    fault_rate = np.where(mistaken & (trust.fault_rate > 0.5), USUAL_FAULT_RATE, trust.fault_rate)
    return replace(parameters, trust=replace(trust, fault_rate=fault_rate))


def _tempered_for_few_rows(trust: Trust, state: TrainingState) -> Trust:
    """Lower the exponents of tables that were counted on too few rows for cross-validation to show their noise."""
    rows = state.rows
    scale = np.ones(len(trust.nu_all))
    for source, counts in rows.counts.items():
        if state.settings.calibrate and np.isnan(state.settings.nu[source]):
            scale[source] = min(max(counts.sum(), rows.class_counts.sum(), 1) / AMPLE_ROWS, 1)
    return replace(trust, nu_all=trust.nu_all * scale, nu_few=trust.nu_few * scale, nu_alone=trust.nu_alone * scale)


def _checked(parameters: Parameters, kept: Reports, settings: Settings, plain: Trust) -> Parameters:
    """If one source is significantly better than the fusion, expect fewer failures, and then follow that source."""
    if better_source(parameters, kept.labelled()) is None:
        return parameters
    less_robust = replace(settings, robustness=settings.robustness * FALLBACK_ROBUSTNESS)
    parameters = replace(parameters, trust=learn_trust(kept, less_robust, plain), terms=())
    best = better_source(parameters, kept.labelled())
    return parameters if best is None else replace(parameters, trust=following(parameters.trust, best))


def cross_fitted(
    model: FittedModel, state: TrainingState, relearn: Callable[[TrainingState], FittedModel]
) -> dict[int, FittedModel]:
    """For each fold with labels, return the model learned from the other folds. The terms hold out folds themselves."""
    return {
        fold: replace(relearn(replace(state, rows=state.rows.without(fold))), terms=model.terms, belief=model.belief)
        for fold in np.unique(state.rows.folds[state.rows.labels >= 0]).tolist()
    }
