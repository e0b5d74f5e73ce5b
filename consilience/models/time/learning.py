"""Learn the hidden Markov model from the out-of-fold reports of recordings.

The transitions are counted from the labels, with Baum-Welch (EM) for pairs of rows that lack one. The evidence exponent
(`novelty`), the chain's mixture weight (`reliance`) and the `suspicion` are chosen by grid search.
"""

from dataclasses import replace
from itertools import product
from typing import Any, Final

import numpy as np
from scipy.optimize import minimize_scalar

from consilience.core.batch import Batch
from consilience.core.numerics import Floats, Integers
from consilience.core.wording import show
from consilience.models.constants import AMPLE_ROWS, FEW_SHARE, NOTABLE_SHARE, RARE_SHARE
from consilience.models.learning.failures import DROPOUT_SHARE
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.sources.problem import Problem
from consilience.models.time import step, sweeps
from consilience.models.time.chain import RUN_STAGES, Chain, balanced
from consilience.models.time.fingerprints import fingerprints
from consilience.models.time.recordings import FEWEST_RECORDINGS, Recordings, held_out_together, read_recordings
from consilience.models.time.repeats import repeat_chances, with_states
from consilience.models.time.segments import Segments, segments_of
from consilience.models.trust.messages import LEAST_MESSAGE
from consilience.models.trust.parameters import Parameters

#: The grids of the evidence exponent and of the suspicion; and the value of both the exponent and the chain's mixture
#: weight when there are too few labels to search.
NOVELTIES: Final = 0.15, 0.3, 0.45, 0.6, 0.8, 1.0
SUSPICIONS: Final = 0.0, 0.15, 0.3, 0.5, 0.75, 1.0
UNTRIED_SHARE: Final = 0.5
#: The probabilities per step that a source becomes unrelated to the class, that it freezes, and that a failed one
#: recovers. Freezing is assumed to be rare, since a source that seldom changes always resembles a frozen one.
FAILURE_RATE: Final = 0.002
FREEZING_RATE: Final = 0.0001
RECOVERY_RATE: Final = 0.02
#: A source is left out if its probability of working is below the first value, and has full weight above the second.
#: That is just under the prior probability that the rates above imply.
SOUNDNESS: Final = 0.1, 0.9
#: The costs in nats of a false alarm and of a missed failure.
VERDICT_COSTS: Final = 0.3, 0.05

_ROUNDS_OF_EM = 30
# With `robustness=0`, sources are assumed never to fail. The chain divides by the failure rates, so they cannot be 0.
_NEVER = 1e-100


def in_recordings(problem: Problem, sequences: Any, times: Any) -> tuple[Problem, Recordings]:
    """Read the recordings, and make them the groups for cross-validation unless the user has given groups."""
    recordings = read_recordings(sequences, times, problem.batch)
    training = problem.training
    for name, source in problem.sources.items():
        if obstacle := source.obstacle("time"):
            raise ValueError(f"Source {show(name)} is {obstacle}")
    if problem.projections:
        name = show(next(iter(problem.projections)))
        raise ValueError(f"Source {name} classifies another node than the class, which cannot be fused over time.")
    if len(recordings.starts) == recordings.rows:
        raise ValueError("Each row is a recording of its own. Give the rows of one recording the same id in sequences.")
    # Time stamps that never advance are refused here, before anything is fitted.
    recordings.interval()
    if training.groups is None:
        training = replace(
            training, groups=held_out_together(recordings, np.where(training.labelled, training.labels, -1))
        )
    return replace(problem, training=training), recordings


def carried_over(earlier: FittedModel, model: FittedModel) -> Chain | None:
    """Adapt the `earlier` model's chain, if it had one, to the states and the prior of an updated `model`."""
    return earlier.chain and with_states(earlier.chain, earlier.sources, model.sources).with_prior(model.prior)


def merged_chains(earlier: Chain | None, later: Chain, share: float) -> Chain:
    """Average the transitions, with the weight `share` on the `later`. The rest comes from the heavier chain."""
    if earlier is None or share >= 1:
        return later
    pairs = (1 - share) * earlier.prior[:, None] * earlier.transitions
    pairs += share * later.prior[:, None] * later.transitions
    return replace(later if share > 0.5 else earlier, **balanced(pairs, later.prior))


def learn_chain(model: FittedModel, state: TrainingState, batch: Batch, recordings: Recordings) -> Chain:
    """Learn a model's chain. `state` must hold all rows of the `batch`, in the same order."""
    rows = state.rows
    settings = state.settings
    interval = recordings.interval()
    parameters = replace(model.parameters, prior=state.class_shares)
    steps = recordings.steps(interval)
    # In training a labelling rule's abstention is a state of its own, but in prediction it is a missing reading.
    reports = [
        report.without(report.values == len(source.states_ or ()) - 1) if source.silent_ else report
        for report, source in zip(rows.reports, model.sources.values(), strict=True)
    ]
    present = recordings.ordered(np.column_stack([report.present for report in reports]))
    kinds = recordings.ordered(np.column_stack([step.kind_of(report) for report in reports]))
    marks = np.zeros(kinds.shape, dtype=np.int64)
    for at, ((name, source), report) in enumerate(zip(model.sources.items(), reports, strict=True)):
        if name in batch.columns:
            marks[:, at] = fingerprints(source, report, batch, name, slice(0, batch.rows))
    none_yet = np.zeros(len(rows.reports), dtype=np.int64)
    held = recordings.held_by(model.sources) & present
    runs = sweeps.count_runs(recordings.ordered(marks), present & ~held, recordings.begins, none_yet, none_yet - 1)
    segments = segments_of(state, recordings, steps, kinds, runs, held)
    per_row = segments.row_posterior(parameters)

    sizes = [len(model.classes) if table is None else len(table) for table in parameters.tables]
    repeats = repeat_chances(kinds, runs, recordings.ordered(marks), recordings.numbers, sizes)
    labels, weights = recordings.ordered(np.where(rows.weights > 0, rows.labels, -1)), recordings.ordered(rows.weights)
    steadiness, response = _steadiness_and_response(parameters, segments, per_row)
    # A new recording may have persistent errors unlike those in the n training recordings. A row's own posterior
    # therefore keeps a mixture weight of about 1 / n, which bounds the log loss that the chain can add.
    own_share = max(1 / max(len(recordings.starts), FEWEST_RECORDINGS), FEW_SHARE)
    chain = Chain(
        **balanced(np.eye(len(model.classes)) * state.class_shares + 1 / len(model.classes) ** 2, state.class_shares),
        **_health(expected=settings.robustness > 0),
        novelty=UNTRIED_SHARE if settings.calibrate else 1.0,
        reliance=UNTRIED_SHARE if settings.calibrate else 1.0,
        blind_reliance=1 - own_share * settings.calibrate,
        steadiness=steadiness,
        response=response * (settings.robustness > 0),
        suspicion=SUSPICIONS[1],
        repeats=repeats if settings.robustness else np.ones_like(repeats),
        repeat_rows=np.cumsum(sizes) - sizes,
        run_stages=RUN_STAGES,
        ignored_below=SOUNDNESS[0],
        trusted_above=SOUNDNESS[1],
        interval=interval,
        dated=recordings.dated,
    )
    chain = _with_transitions(chain, labels, weights, steps, segments, segments.chain_input(chain, parameters, per_row))
    if np.count_nonzero(segments.weights) >= 2 * AMPLE_ROWS:
        if settings.calibrate:
            chain = _with_reliance(chain, segments, per_row, segments.chain_input(chain, parameters, per_row))
        if settings.robustness and len(sizes) > 1:
            faulty = segments.with_faults(settings.order, settings.seed)
            chain = _with_suspicion(chain, parameters, segments, faulty, settings.robustness)
    return chain.with_prior(model.prior)


def _health(*, expected: bool) -> dict[str, Any]:
    """Return the chain of a source's health. Labels never say when a source failed, so its rates are fixed."""
    fail, freeze = (FAILURE_RATE, FREEZING_RATE) if expected else (_NEVER, _NEVER)
    recover = RECOVERY_RATE
    entering = np.array([recover, fail, freeze])
    # Each condition is entered at the same rate from both others, so the stationary distribution is proportional to
    # those rates.
    transitions = entering + np.eye(3) * (1 - entering.sum())
    return {
        "health_prior": entering / entering.sum(),
        "health_transitions": transitions,
        "health_persistence": float(1 - entering.sum()),
    }


def _steadiness_and_response(parameters: Parameters, segments: Segments, per_row: Floats) -> tuple[Floats, Floats]:
    """Return each source's `steadiness` and `response`, by maximum likelihood.

    A slow source, such as a room's temperature, has a response near 0, so its disagreement is no sign of failure.
    """
    evidence = segments.evidence(parameters)
    linked = segments.steps < 1.5
    overlap = (evidence[1:] * evidence[:-1]) @ parameters.trust.class_shares
    known = segments.weights > 0
    if known.sum() < 2 * AMPLE_ROWS:
        known = np.ones_like(known)
    labels = np.where(segments.weights > 0, segments.labels, per_row.argmax(axis=-1))
    for_the_class = np.take_along_axis(evidence[1:], labels[..., None, None], axis=-1)[..., 0]
    steadiness = np.array([_likeliest_share(ratios) for ratios in overlap[linked].T])
    surprise = for_the_class / (1 - steadiness + steadiness * overlap)
    response = np.array([_likeliest_share(ratios) for ratios in surprise[linked & known].T])
    # The cap limits how surprising a change of report can be. Without it, one false jump could decide the class.
    return np.minimum(steadiness, 1 - NOTABLE_SHARE), response


def _likeliest_share(ratios: Floats) -> float:
    """Return the maximum-likelihood weight of one component in a mixture of two, from their likelihood ratios."""
    if (ratios == 1).all():
        return 0.0
    return float(minimize_scalar(lambda share: -np.log1p(share * (ratios - 1)).sum(), bounds=(0, 0.999)).x)


def _with_transitions(
    chain: Chain, labels: Integers, weights: Floats, steps: Floats, segments: Segments, chain_input: Floats
) -> Chain:
    """Learn the transitions: count consecutive labels, and use Baum-Welch for the pairs that lack a label."""
    classes = len(chain.prior)
    neighbours = np.flatnonzero(steps < 1.5)
    is_known = (labels[neighbours] >= 0) & (labels[neighbours - 1] >= 0)
    later = neighbours[is_known]
    pairs = np.bincount(labels[later - 1] * classes + labels[later], weights[later], classes**2).reshape(classes, -1)
    # Pseudo-counts of about one pair per class keep unseen transitions possible.
    pairs = pairs + classes * np.outer(chain.prior, chain.prior)
    known = segments.weights > 0
    unlabelled_pairs = (segments.steps[1:] < 1.5) & ~(known[1:] & known[:-1])
    if not unlabelled_pairs.any():
        return replace(chain, **balanced(pairs, chain.prior))
    stands_for = weights[neighbours[~is_known]].sum() / unlabelled_pairs.sum()
    evidence = np.where(known[..., None], np.arange(classes) == segments.labels[..., None], chain_input / chain.prior)
    evidence = np.maximum(evidence, LEAST_MESSAGE)
    for _ in range(_ROUNDS_OF_EM):
        link = step.links(chain, segments.steps)[0]
        start = np.tile(chain.prior, (known.shape[1], 1))
        past = sweeps.filter_class(chain, evidence, link, start.copy())[:-1][unlabelled_pairs]
        backward = sweeps.filter_class(chain.backwards(), evidence, link, start, backwards=True)
        future = (backward * evidence)[1:][unlabelled_pairs] / chain.prior
        future /= ((past @ chain.transitions) * future).sum(axis=1, keepdims=True)
        chain = replace(chain, **balanced(pairs + stands_for * chain.transitions * (past.T @ future), chain.prior))
    return chain


def _with_reliance(chain: Chain, segments: Segments, per_row: Floats, chain_input: Floats) -> Chain:
    """Choose the evidence exponent and mixture weight with the least held-out log loss and no loss of accuracy."""
    reliances = np.linspace(0, chain.blind_reliance, 16)
    losses, accuracy = np.empty((2, len(NOVELTIES), len(reliances)))
    beliefs = [segments.beliefs(replace(chain, novelty=novelty), chain_input) for novelty in NOVELTIES]
    for (first, both), (second, reliance) in product(enumerate(beliefs), enumerate(reliances)):
        answers = per_row + reliance * (both - per_row)
        losses[first, second] = segments.mean(segments.losses(answers).mean(axis=0))
        accuracy[first, second] = min(map(segments.mean, answers.argmax(axis=-1) == segments.labels))
    # A row with no report depends on the chain whatever its mixture weight, so the chain's own loss counts a little.
    losses += DROPOUT_SHARE * losses[:, -1:]
    losses[accuracy < accuracy[0, 0] - 1e-9] = np.inf
    first, second = np.unravel_index(losses.argmin(), losses.shape)
    gains = segments.losses(per_row) - segments.losses(per_row + reliances[second] * (beliefs[first] - per_row)).mean(
        axis=0
    )
    reliance = float(reliances[second]) if segments.wins(gains) else 0.0
    return replace(chain, novelty=NOVELTIES[first], reliance=reliance)


def _with_suspicion(
    chain: Chain, parameters: Parameters, clean: Segments, faulty: Segments, robustness: float
) -> Chain:
    """Choose the suspicion, by its loss on the clean rows and on rows with simulated faults.

    A value that raises the clean loss by more than a small tolerance is rejected. It would leave out working sources,
    and more of them under drift.
    """
    false_alarm, missed_failure = VERDICT_COSTS
    tolerance = RARE_SHARE * clean.mean(clean.losses(clean.row_posterior(parameters)))
    costs = dict[float, float]()
    real, failing = ((segments, segments.evidence(parameters)) for segments in (clean, faulty))
    for suspicion in SUSPICIONS:
        candidate = replace(chain, suspicion=suspicion)
        loss, alarms = _evaluate(candidate, parameters, *real)
        if not costs:
            most = loss + tolerance
        if loss <= most:
            faulty_loss, missed = _evaluate(candidate, parameters, *failing)
            costs[suspicion] = loss + false_alarm * alarms + robustness * (faulty_loss + missed_failure * missed)
    return replace(chain, suspicion=min(costs, key=costs.__getitem__))


def _evaluate(chain: Chain, parameters: Parameters, segments: Segments, evidence: Floats) -> tuple[float, float]:
    """Return the log loss of smoothing, and the fraction of reports whose health is misclassified."""
    soundness = segments.health(chain, parameters.trust.class_shares, evidence)[..., 0]
    present = segments.runs >= 0 if segments.held is None else (segments.runs >= 0) | segments.held
    weight = step.weights(chain, soundness) * present
    row = segments.row_posterior(parameters, weight)
    chain_input = segments.chain_input(chain, parameters, row, weight)
    answers = step.blended(chain, segments.beliefs(chain, chain_input)[1], row, weight.sum(axis=-1))
    return segments.mean(segments.losses(answers)), segments.mean(((soundness < 0.5) != segments.failed).mean(axis=-1))
