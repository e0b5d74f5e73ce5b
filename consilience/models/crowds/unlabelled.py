"""Semi-supervised learning from rows without a label, whether there are no labelled rows beside them or many.

1. The sources' agreement gives an opinion pool, which uses no label.
2. Any labels correct the pool.
3. The corrected posterior imputes the missing labels, from which the tables and the prevalence are counted.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array, hstack

from consilience.core.numerics import MISSING, Array, Floats, Integers, draw_columns
from consilience.models.crowds.consensus import Consensus, consensus, expected_counts, is_voter, voters_priors
from consilience.models.crowds.correction import (
    Cells,
    Labelled,
    corrected_pool,
    imputed_classes,
    teaching_rows,
    unlabelled_share,
)
from consilience.models.crowds.panel import prevalence_of
from consilience.models.crowds.pool import SPARE_VOTE
from consilience.models.crowds.source import Crowd
from consilience.models.crowds.term import HAS_VOTE, IS_RATER, IS_RULE, PoolTerm, Voices
from consilience.models.data.training import Training
from consilience.models.learning.fitting import known_counts, table_priors
from consilience.models.learning.overlap import error_correlations
from consilience.models.learning.rows import most_kept
from consilience.models.learning.state import Imputed, TrainingState
from consilience.models.sources.base import Source
from consilience.models.sources.tables import TablePrior
from consilience.models.trust.messages import LEAST_MESSAGE
from consilience.models.trust.reports import Likelihoods, Report, Reports


def with_unlabelled_rows(state: TrainingState, by_name: Mapping[str, Source], classes: Array) -> TrainingState:
    """Add what the rows without a label show to a `state` that has counted only those with one."""
    own = state.rows.reports
    of_class = tuple(
        Likelihoods(report.likelihoods(state.projections[at])) if at in state.projections else report
        for at, report in enumerate(own)
    )
    projected = replace(state, rows=replace(state.rows, reports=of_class))
    state = _with_imputed(projected, list(by_name.values()), classes)
    return replace(state, rows=replace(state.rows, reports=own))


def have_correlated_errors(
    state: TrainingState, by_name: Mapping[str, Source], classes: Array, among: list[int]
) -> bool:
    """Tell whether the sources at the positions `among` agree in a way that conditional independence cannot explain.

    That takes at least three sources. No label is used.
    """
    if len(among) < 3:
        return False
    sources = [source for at, source in enumerate(by_name.values()) if at in among]
    priors = {
        among.index(at): prior for at, prior in table_priors(by_name, classes, learned=True).items() if at in among
    }
    rows = state.rows
    unlabelled = np.full_like(rows.labels, MISSING)
    training = Training(classes=classes, labels=unlabelled, weights=rows.stands_for, class_shares=state.class_shares)
    return bool(
        consensus(sources, [rows.reports[at] for at in among], priors, training, np.ones(len(among))).correlation
    )


def _with_imputed(state: TrainingState, sources: list[Source], classes: Array) -> TrainingState:
    rows = state.rows
    weights = rows.stands_for
    labelled = (rows.labels >= 0) & (weights > 0)
    if not weights[~labelled].any():
        return state
    if len(sources) == 1 and isinstance(sources[0], Crowd):
        return _of_one_crowd(state, sources[0])
    # Measurements name no class, so only labels can say which cluster of their agreement is which class.
    has_pool = _name_the_classes(state.priors, len(sources), len(classes))
    shown = np.full_like(rows.labels, MISSING) if has_pool else rows.labels
    training = Training(classes=classes, labels=shown, weights=weights, class_shares=state.class_shares)
    given = np.nan_to_num(state.settings.nu, nan=1.0)
    agreed = consensus(sources, rows.reports, state.priors, training, given)
    nu = np.where(np.isnan(state.settings.nu), _score_exponents(state, agreed.beliefs), given)
    if (nu != given).any():
        agreed = consensus(sources, rows.reports, state.priors, training, nu)
    known = known_counts(sources, training)
    voices = _voices(state, sources, agreed, known, nu)
    scored = [at for at in range(len(sources)) if at not in state.priors and given[at]]
    pool = agreed.pool(alone=len(agreed.voters) == len(sources))
    pool = replace(pool, weight=min(pool.weight, float(nu[scored].mean()) if scored else 1.0) if has_pool else 1.0)
    term = PoolTerm(voices=voices, pool=pool, folds=np.zeros(0, np.intp))
    beliefs, for_tables = agreed.beliefs, agreed.hedged
    if labelled.any():
        trained = sum(source.needs_labels for source in sources) / len(sources)
        term, beliefs = _corrected(term, state, agreed.beliefs, trained)
        for_tables = beliefs
    chosen = term.pool.propensity is not None
    if labelled.any() and not has_pool and not chosen:
        return _without_unlabelled_rows(state)

    study = replace(agreed.study, labels=rows.labels)
    share = unlabelled_share(*study.typical_answers(), len(classes), chosen=chosen)
    study = replace(study, share=share)
    missing = beliefs * (weights * ~labelled)[:, None]
    counts = {at: expected_counts(rows.reports[at], missing, seen.shape[1]) for at, seen in rows.counts.items()}
    counted = rows.with_counts({at: share * more for at, more in counts.items()})
    imputed = Imputed(
        counts=counts,
        class_counts=_class_counts(missing, sources),
        share=share,
        class_shares=state.class_shares,
        nu=nu,
        caution=study.caution,
        chosen=chosen,
        pool=term if has_pool and len(sources) > 1 else None,
    )
    return replace(
        state,
        rows=replace(counted, class_counts=rows.class_counts + imputed.class_counts),
        priors=voters_priors(replace(agreed, study=study, hedged=for_tables), state.priors, counted.counts),
        expected_faults=agreed.fault_rate,
        # Under selection bias, the interaction term would extrapolate from the labelled rows to all the others.
        settings=replace(state.settings, joint=state.settings.joint and not chosen),
        imputed=imputed,
    )


def _without_unlabelled_rows(state: TrainingState) -> TrainingState:
    """Ignore the unlabelled rows. A value that occurs only in them is no vote, even if it is spelt like a class."""
    priors = {
        at: replace(prior, votes=np.where(state.rows.counts[at].any(axis=0), prior.votes, MISSING))
        for at, prior in state.priors.items()
        if not prior.graded_levels
    }
    return replace(state, priors=state.priors | priors)


def _of_one_crowd(state: TrainingState, crowd: Crowd) -> TrainingState:
    """Add only the class counts, since a crowd that is the only source has taken the three steps in its own fit."""
    rows = state.rows
    class_counts = np.maximum(rows.stands_for.sum() * crowd.prevalence_ - rows.class_counts, 0)
    imputed = Imputed(
        counts={}, class_counts=class_counts, class_shares=state.class_shares, nu=np.ones(1), chosen=crowd.chosen_
    )
    return replace(state, rows=replace(rows, class_counts=rows.class_counts + class_counts), imputed=imputed)


def _class_counts(missing: Floats, sources: Sequence[Source]) -> Floats:
    """Count the imputed labels. A crowd's own estimate is preferred: its tempered reports would bias a second one."""
    crowds = [source for source in sources if isinstance(source, Crowd) and source.answers_.any()]
    return missing.sum() * crowds[0].prevalence_ if crowds else missing.sum(axis=0)


def _name_the_classes(priors: Mapping[int, TablePrior], sources: int, classes: int) -> bool:
    """Tell whether there are scores, or voters who between them name most of the classes."""
    named = {vote for prior in priors.values() if is_voter(prior) for vote in prior.votes.tolist() if vote >= 0}
    return len(priors) < sources or 2 * len(named) > classes


def _score_exponents(state: TrainingState, beliefs: Floats) -> Floats:
    """Give each of n classifiers that repeat each other the exponent 1 / n. Classes are drawn from the `beliefs`."""
    rows = state.rows
    nu = np.ones(len(rows.reports))
    scored = [at for at in range(len(nu)) if at not in state.priors and state.settings.nu[at] != 0]
    if len(scored) < 2:
        return nu
    rng = np.random.default_rng(state.settings.seed)
    kept = rng.permutation(np.flatnonzero(rows.stands_for > 0))[: most_kept(len(scored), beliefs.shape[1])]
    drawn = draw_columns(beliefs[kept], rng)
    reports = Reports.of(_taken([rows.reports[at] for at in scored], kept), [None] * len(scored), state.class_shares)
    correlations = error_correlations(replace(reports, labels=drawn, weights=rows.stands_for[kept]))
    nu[scored] = 1 / (1 + correlations.sum(axis=1))
    return nu


def _voices(
    state: TrainingState, sources: Sequence[Source], agreed: Consensus, known: Mapping[int, Floats], nu: Floats
) -> Voices:
    rows = state.rows
    classes = len(state.class_shares)
    weighted = agreed.beliefs * rows.stands_for[:, None]
    counts = {
        at: expected_counts(rows.reports[at], weighted, len(prior.votes)) + known.get(at, 0)
        for at, prior in state.priors.items()
    }
    meanings: list[Floats | None] = [None] * len(sources)
    logs = list(meanings)
    roles = np.tile([1.0, 0.0, 0.0], (len(sources), 1))
    for at, prior in voters_priors(agreed, state.priors, counts).items():
        table = prior.table(counts[at]).T + LEAST_MESSAGE
        # A rule's abstention is no evidence.
        informative = np.arange(len(table))[:, None] < len(table) - prior.silent
        named = prior.votes[:, None] == np.arange(classes) if prior.covers is None else prior.covers.T
        # A vote for a coarser class is shared among those under it.
        named = named / np.maximum(named.sum(axis=1, keepdims=True), 1)
        meanings[at] = np.where(
            informative, named if is_voter(prior) else table / table.sum(axis=1, keepdims=True), 0.0
        )
        logs[at] = np.where(informative, np.log(table), 0.0)
        roles[at, HAS_VOTE] = is_voter(prior)
    roles[agreed.voters, IS_RATER] = 1
    roles[agreed.voters, IS_RULE] = agreed.study.rules
    return Voices(
        prior=prevalence_of(rows.stands_for @ agreed.hedged),
        meanings=tuple(meanings),
        logs=tuple(logs),
        shares=np.array([one.prevalence_ if isinstance(one, Crowd) else state.class_shares for one in sources]),
        roles=roles,
        nu=nu,
        fault_rate=agreed.fault_rate,
        correlation=agreed.correlation,
        spare=SPARE_VOTE * any(map(is_voter, state.priors.values())),
    )


def _corrected(term: PoolTerm, state: TrainingState, agreed: Floats, trained: float) -> tuple[PoolTerm, Floats]:
    """Return the term with its correction, and each row's label or the posterior that is imputed for it."""
    rows, voices = state.rows, term.voices
    reports, weights = rows.reports, rows.stands_for
    presence = np.array([report.present for report in reports]) * (voices.nu[:, None] > 0) * 1.0
    for at, prior in state.priors.items():
        presence[at] *= reports[at].values < len(prior.votes) - prior.silent
    shares = voices.votes(reports, presence)
    any_present = presence.any(axis=0)[:, None]
    opinions = term.pool.opinions(np.where(any_present, voices.agreed(reports, presence), shares), shares)

    fitted_on = teaching_rows(rows.labels, weights)
    source, named = np.divmod(np.arange(voices.shares.size), voices.shares.shape[1])
    values = hstack(
        [csr_array(ballot) for ballot in voices.ballots(_taken(reports, fitted_on), presence[:, fitted_on])], "csr"
    )
    cells = Cells(values=values, source=source, named=named, sources=len(reports))
    labelled = Labelled(
        opinions.take(fitted_on), cells, rows.labels[fitted_on], weights[fitted_on], rows.folds[fitted_on]
    )
    pool, found = corrected_pool(term.pool, opinions, labelled, rows.labels >= 0, weights, trained)
    assert pool.correction is not None
    corrected = pool.correction.probabilities(opinions, voices.parts(reports, presence, pool.correction))
    term = replace(term, pool=pool, folds=np.array(list(found.by_fold)), by_fold=tuple(found.by_fold.values()))
    return term, imputed_classes(pool, opinions, corrected, agreed, rows.labels, weights)


def _taken(reports: Sequence[Report], rows: Integers) -> list[Report]:
    return [replace(report, values=report.values[rows]) for report in reports]
