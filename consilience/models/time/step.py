"""One step of the hidden Markov filter, in the array API, so that it serves NumPy and ONNX alike.

The first axis of each array is for recordings that are filtered in parallel. A step has three parts.

1. Health. Each source is "sound" (working), "unrelated" to the class, or "frozen". Relative to an unrelated source, a
   report has the likelihood `sound_odds[class]` if the source works, and `frozen_odds` if it is frozen. The exact
   joint of all sources' health has 3 ** sources states. The filter instead keeps each source's joint with the class,
   and treats the sources as independent given the class (assumed-density filtering). That is its only approximation.
2. The row. It is fused as it would be without time, but each source's exponent is scaled by its `weights`.
3. The class. The forward algorithm takes in the row's evidence, raised to the evidence exponent `novelty`. The answer
   is a mixture of the chain's posterior and the row's own, which bounds the overconfidence that autocorrelated errors
   can cause.

The "link" between two rows is the probability that the transition matrix applies; otherwise the chain restarts from its
prior. It is 1 at the usual interval, decays over longer ones, and is 0 at the start of a recording.

`kernels.py` repeats parts 1 and 3 for long recordings. Tests check that the two agree.
"""

from math import log
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace

from consilience.core.arrays import log_softmax, safe_log
from consilience.models.time.chain import Chain
from consilience.models.trust.messages import combine, exponents, log_messages
from consilience.models.trust.parameters import Parameters, Trust
from consilience.models.trust.reports import Reports, States

_REVERSED = 3, 2, 1, 0


class State(NamedTuple):
    """What the filter keeps between rows. All arrays are of floats.

    Attributes
    ----------
    begun : (recordings,)
        0 before the first row, and then 1.
    belief : (recordings, classes)
        The filtered posterior of the class.
    health : (recordings, classes, sources, 3)
        Each source's joint distribution of class and condition.
    evidence : (recordings, sources, classes)
        Each source's likelihood ratios in the last row, from `evidence_alone`.
    run : (recordings, sources)
        How many consecutive times each source has repeated its reading.
    """

    begun: Any
    belief: Any
    health: Any
    evidence: Any
    run: Any


def first_state(chain: Chain, recordings: int = 1) -> State:
    """Return the state before any row, in NumPy."""
    sources = len(chain.response)
    belief = np.tile(chain.prior, (recordings, 1))
    health = belief[:, :, None, None] * np.tile(chain.health_prior, (sources, 1))
    evidence = np.ones((recordings, sources, len(chain.prior)))
    return State(np.zeros(recordings), belief, health, evidence, np.zeros((recordings, sources)))


def step(
    parameters: Parameters, chain: Chain, state: State, reports: Reports, repeated: Any, steps: Any
) -> tuple[State, Any, Any]:
    """Take in one row of each recording. Return the new state, the class's probability, and the sources' health.

    Parameters
    ----------
    repeated : (recordings, sources) boolean array
        Whether the reading is exactly the last one that the source gave.
    steps : (recordings,) array
        The time since the last row, as a multiple of the usual `chain.interval`.
    """
    xp = array_namespace(state.belief)
    trust = parameters.trust
    link, health_link = (state.begun * share for share in links(chain, steps))
    present = xp.permute_dims(reports.present, (1, 0))
    evidence = xp.permute_dims(evidence_alone(trust, reports.probabilities, reports.present), (1, 0, 2))
    # A duplicate record has the time stamp and the readings of the one before it, and changes nothing.
    duplicate = ((steps == 0) & (state.begun > 0) & xp.any(present, axis=1) & xp.all(repeated | ~present, axis=1))[
        :, None
    ]
    run = xp.where(present & ~duplicate, xp.where(repeated, state.run + 1, 0.0), state.run)
    runs = xp.where(present, run, -1.0)
    kinds = xp.stack([kind_of(report) for report in reports.by_source], axis=1)

    odds = sound_odds(chain, trust.class_shares, evidence, state.evidence, runs, link)
    joint = update_health(predict_health(chain, state.health, link, health_link), odds, frozen_odds(chain, kinds, runs))
    joint = xp.where(duplicate[..., None, None], state.health, joint)
    health = xp.sum(joint, axis=1)
    weight = xp.permute_dims(weights(chain, health[..., 0]), (1, 0)) * xp.astype(reports.present, health.dtype)

    row = row_posterior(parameters, reports, weight)
    belief = normalised(predict_class(chain, state.belief, link) * tempered(chain, row, link))
    belief = xp.where(duplicate, state.belief, belief)
    answer = blended(chain, belief, row, xp.sum(weight, axis=0))
    return State(xp.ones_like(state.begun), belief, joint, evidence, run), answer, health


def links(chain: Chain, steps: Any) -> tuple[Any, Any]:
    """Return the links of the class and of health between two rows that are `steps` usual intervals apart."""
    xp = array_namespace(steps)
    # Rounding keeps a clock's jitter from weakening every link.
    extra = xp.where(steps > 1, xp.floor(steps - 0.5), 0.0)
    return xp.exp(extra * log(chain.persistence)), xp.exp(extra * log(chain.health_persistence))


def normalised(values: Any) -> Any:
    return values / array_namespace(values).sum(values, axis=-1, keepdims=True)


def evidence_alone(trust: Trust, probabilities: Any, present: Any) -> Any:
    """Return the (sources, rows, classes) likelihood ratios of each report as the only source, or 1 if missing."""
    xp = array_namespace(probabilities)
    messages = log_messages(trust, probabilities, xp.ones_like(present[0, :]))
    return xp.where((present & (trust.nu_alone > 0)[:, None])[..., None], xp.exp(messages), 1.0)


def kind_of(report: Any) -> Any:
    """Return the state that was reported, or the class that a classifier favours. Missing rows get 0."""
    xp = array_namespace(report.values)
    values = report.values
    if not isinstance(report, States):
        values = xp.argmax(xp.where(xp.isnan(values), 0.0, values), axis=1)
    return xp.astype(xp.where(values > 0, values, xp.zeros_like(values)), xp.int64)


def sound_odds(chain: Chain, class_shares: Any, evidence: Any, before: Any, runs: Any, link: Any) -> Any:
    """Return the likelihood ratio of each report under a working source to an unrelated one, for each class.

    The evidence is divided by how well the source's own last report predicted it. Following a change of class therefore
    counts for much, and continued agreement for little. `runs` counts repeats: 0 is a new reading, and -1 a missing
    one.
    """
    xp = array_namespace(evidence)
    steadiness = chain.steadiness * link[:, None]
    predicted = 1 - steadiness + steadiness * xp.sum(evidence * before * class_shares, axis=-1)
    excess = evidence / predicted[..., None] - 1
    # Working sources also make long runs of errors, so only a new reading that fits the class counts in full.
    counted = xp.where((excess > 0) & (runs == 0)[..., None], excess, chain.suspicion * excess)
    return 1 + chain.response[:, None] * counted


def frozen_odds(chain: Chain, kinds: Any, runs: Any) -> Any:
    """Return the likelihood ratio of each reading under a frozen source, which always repeats, to a working one."""
    xp = array_namespace(kinds)
    stage = xp.sum(xp.astype(runs[..., None] >= xp.astype(chain.run_stages, runs.dtype), xp.int64), axis=-1)
    cells = xp.reshape((kinds + chain.repeat_rows) * chain.repeats.shape[1] + stage, (-1,))
    chance = xp.reshape(xp.take(xp.reshape(chain.repeats, (-1,)), cells, axis=0), (-1, runs.shape[1]))
    return xp.where(runs > 0, 1 / chance, xp.astype(runs < 0, chance.dtype))


def predict_health(chain: Chain, joint: Any, link: Any, health_link: Any) -> Any:
    """The prediction step: advance each source's joint of class and condition to the next row."""
    xp = array_namespace(joint)
    _, classes, sources, conditions = joint.shape
    # With the axes reversed, NumPy's inner loops run over the recordings and not over the three conditions.
    now = xp.permute_dims(joint, _REVERSED)
    fresh = chain.prior[:, None] * ((1 - link) * xp.sum(now, axis=2, keepdims=True))
    now = link * (chain.transitions.mT @ now) + fresh
    moved = xp.reshape(
        chain.health_transitions.mT @ xp.reshape(now, (conditions, -1)), (conditions, sources, classes, -1)
    )
    fresh = chain.health_prior[:, None, None, None] * ((1 - health_link) * xp.sum(now, axis=0))
    return xp.permute_dims(health_link * moved + fresh, _REVERSED)


def update_health(joint: Any, sound_odds: Any, frozen_odds: Any) -> Any:
    """The update step: condition each source's joint on its own report, and on the others' through the class."""
    xp = array_namespace(joint)
    now = xp.permute_dims(joint, _REVERSED)
    sound = now[0, ...] * xp.permute_dims(sound_odds, (1, 2, 0))
    frozen = now[2, ...] * frozen_odds.mT[:, None, :]
    before = xp.sum(now[:, 0, ...], axis=0)
    after = sound + now[1, ...] + frozen
    belief = xp.exp(log_softmax((xp.log(before) + xp.sum(xp.log(after / before), axis=0)).mT)).mT
    return xp.permute_dims(xp.stack([sound, now[1, ...], frozen]) * (belief / after), _REVERSED)


def weights(chain: Chain, sound: Any) -> Any:
    """Return the factor on each source's exponent, given its probability of working. At 0 it counts as missing."""
    rise = (sound - chain.ignored_below) / (chain.trusted_above - chain.ignored_below)
    xp = array_namespace(rise)
    return xp.where(rise > 0, xp.where(rise < 1, rise, 1.0), 0.0)


def row_posterior(parameters: Parameters, reports: Reports, weight: Any) -> Any:
    """Fuse rows without time, with the exponents scaled by the (sources, rows) `weight`."""
    nu, alone = exponents(parameters.trust, reports.present & (weight > 0))
    messages = log_messages(parameters.trust, reports.probabilities, alone, least=0.0)
    return array_namespace(weight).exp(combine(parameters, reports, messages, nu * weight))


def predict_class(chain: Chain, belief: Any, link: Any) -> Any:
    """The prediction step: advance the posterior of the class to the next row."""
    return link[:, None] * (belief @ chain.transitions) + (1 - link[:, None]) * chain.prior


def tempered(chain: Chain, row: Any, link: Any) -> Any:
    """Raise a row's likelihood ratios to the evidence exponent, which rises to 1 as the link falls to 0."""
    novelty = 1 - (1 - chain.novelty) * link[..., None]
    return array_namespace(row).exp(novelty * safe_log(row / chain.prior))


def blended(chain: Chain, belief: Any, row: Any, total_weight: Any) -> Any:
    """Mix the chain's posterior with the row's own. `total_weight` is the sum of the sources' weights in the row."""
    presence = array_namespace(row).where(total_weight < 1, total_weight, 1.0)[..., None]
    return row + (chain.blind_reliance + (chain.reliance - chain.blind_reliance) * presence) * (belief - row)
