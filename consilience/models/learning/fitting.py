"""From a problem to held-out reports, and from those to a fitted model."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

from consilience.core.numerics import MISSING, Array, Floats
from consilience.core.wording import listing
from consilience.inference.network import Network
from consilience.models.constants import CONSTANTS
from consilience.models.learning import tables
from consilience.models.learning.agreement import consensus
from consilience.models.learning.checking import alarm_levels, better_source, following
from consilience.models.learning.crowds import crowd_report, warn_if_unidentified
from consilience.models.learning.joined import learn_joined
from consilience.models.learning.joint import learn_joint
from consilience.models.learning.state import Settings, TrainingState
from consilience.models.learning.trust import learn_trust
from consilience.models.model import FittedModel, network_of
from consilience.models.sources.base import Source
from consilience.models.sources.crowd import Crowd
from consilience.models.sources.problem import Problem, require_within_limits
from consilience.models.trust.numbers import Numbers, Trust
from consilience.models.trust.reports import Report, Reports, report_of


def fit_sources(problem: Problem) -> list[Report]:
    """Fit the problem's sources, and return their held-out reports on its rows."""
    sources, readings, training = problem.sources, problem.readings, problem.training
    taught = [name for name, source in sources.items() if source.needs_labels and not training.labelled.any()]
    crowds = {name: source for name, source in sources.items() if isinstance(source, Crowd)}
    first = [name for name in sources if name not in taught and name not in crowds]
    reports = {name: report_of(sources[name].fit_report(readings[name], training)) for name in first}

    def so_far() -> tuple[list[Source], list[Report], dict[int, tables.TablePrior]]:
        fitted = {name: sources[name] for name in reports}
        return list(fitted.values()), list(reports.values()), table_priors(fitted, training.classes, learned=True)

    for name, crowd in crowds.items():
        reports[name] = report_of(crowd_report(crowd, readings[name], training, *so_far()))
    if not (taught or training.labelled.any()):
        warn_if_unidentified(*so_far(), training)
    if taught:
        beliefs = consensus(*so_far(), training, np.ones(len(reports))).beliefs
        heard = np.any([report.present for report in reports.values()], axis=0)
        guessed = replace(training, labels=np.where(heard, beliefs.argmax(axis=1), MISSING))
        reports |= {name: report_of(sources[name].fit_report(readings[name], guessed)) for name in taught}
    states = sum(len(source.states_ or training.classes) for source in sources.values())
    require_within_limits(len(sources), len(training.classes), states)
    problem.batch.ledger.warn()
    if unheard := [name for name in sources if not readings[name].present().any()]:
        warnings.warn(f"Nothing can be learned of {listing(unheard)}: missing in every training row.", stacklevel=4)
    return [reports[name] for name in sources]


def table_priors(sources: Mapping[str, Source], classes: Array, *, learned: bool) -> dict[int, tables.TablePrior]:
    """Say what is assumed of the table of each source that has one. Unless it is `learned`, that is one row a cell."""
    positions = {label: position for position, label in enumerate(classes.tolist())}
    return {
        at: tables.TablePrior(
            votes=np.array(
                [
                    positions.get(state, MISSING)
                    for state in (source.typical_readings() if source.graded_levels else source.states_)
                ]
            ),
            pseudo_count=1.0 if source.flat_count is None and not learned else source.flat_count,
            smoothing=source.smoothing,
            ordered=source.ordered,
            fine=source.fine_,
            graded_levels=source.graded_levels,
            silent=source.silent_,
        )
        for at, source in enumerate(sources.values())
        if source.states_ is not None
    }


def learn(
    state: TrainingState, sources: Mapping[str, Source], classes: Array, prior: Floats, skeleton: Network | None = None
) -> FittedModel:
    """Learn the tables, the trust and the joint term. Only joined sources need more than the kept rows."""
    settings, shares = state.settings, state.class_shares
    counted = {source: state.table(source) for source in state.priors}
    kept = state.held_out(state.rows.bounded(settings.seed))
    labelled, joint = kept.labelled(), None
    # The matrices are small, and BLAS threads would spend longer waiting for each other than working.
    with threadpool_limits(1, "blas"):
        plain = _plain_trust(state, counted)
        numbers = Numbers(prior=shares, trust=learn_trust(kept, settings, plain), tables=())
        if settings.joint:
            joint = learn_joint(numbers, labelled, sources, classes.tolist(), settings)
        numbers = replace(numbers, joint=joint)
        if np.isnan(settings.nu).all() and len(sources) > 1 and len(labelled.labels) and skeleton is None:
            numbers = _checked(numbers, kept, settings, plain)
        # With neither labels nor company, nothing can contradict a source.
        is_checked = len(sources) > 1 or len(labelled.labels)
        trust = replace(numbers.trust, alarm=alarm_levels(numbers, kept)) if is_checked else numbers.trust
    leaves = [
        counted[source] if source in counted else tables.with_faults(np.eye(len(classes)), rate, shares)
        for source, rate in enumerate(trust.fault_rate)
    ]
    if skeleton is not None:
        skeleton, leaves, trust = learn_joined(skeleton, state, sources, leaves, trust)
    model = FittedModel(
        sources=sources, classes=classes, network=network_of(classes, prior, sources, leaves, skeleton), trust=trust
    )
    return model if numbers.joint is None else model.with_joint(numbers.joint)


def _plain_trust(state: TrainingState, counted: Mapping[int, Floats]) -> Trust:
    settings, shares, faults = state.settings, state.class_shares, state.expected_faults.copy()
    for source, table in counted.items():
        # A rule's silence is no report, and so no fault.
        spoken = table.shape[1] - state.priors[source].silent
        unlikely = tables.unlikely_cells(table[:, :spoken], shares, state.rows.counts[source].sum())
        faults[source] = tables.fault_share(table[:, :spoken], shares, unlikely)
    is_classifier = np.array([source not in counted for source in range(len(faults))])
    fault_rate = np.where(np.isnan(settings.fault_rate), faults, settings.fault_rate)
    trust = Trust.plain(shares, is_classifier, np.nan_to_num(settings.nu, nan=1.0), fault_rate)
    agreed = [state.priors[source].nu if source in counted else 1.0 for source in range(len(faults))]
    return replace(trust, nu_all=np.where(np.isnan(settings.nu), agreed, settings.nu))


def _checked(numbers: Numbers, kept: Reports, settings: Settings, plain: Trust) -> Numbers:
    """While one source clearly beats the fusion, fall back: expect fewer failures, and then follow that source."""
    if better_source(numbers, kept.labelled()) is None:
        return numbers
    calmer = replace(settings, robustness=settings.robustness * CONSTANTS.fallback_robustness)
    numbers = replace(numbers, trust=learn_trust(kept, calmer, plain), joint=None)
    best = better_source(numbers, kept.labelled())
    return numbers if best is None else replace(numbers, trust=following(numbers.trust, best))


def cross_fitted(model: FittedModel, state: TrainingState) -> dict[int, FittedModel]:
    """For each fold with labels, return the model that the other folds teach. The joint term is so already."""
    network, skeleton = model.network, None
    if model.joined:
        inner = [node for node in range(len(network.names)) if node not in model.leaves]
        parents = tuple(tuple(map(inner.index, network.parents[node])) for node in inner)
        skeleton = Network(tuple(network.names[n] for n in inner), tuple(network.states[n] for n in inner), parents, ())
    models = {}
    for fold in np.unique(state.rows.folds[state.rows.labels >= 0]).tolist():
        others = replace(state, rows=state.rows.without(fold), settings=replace(state.settings, joint=False))
        models[fold] = replace(
            learn(others, model.sources, model.classes, model.prior, skeleton), joint=model.joint, belief=model.belief
        )
    return models
