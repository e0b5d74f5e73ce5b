"""What each source tells the belief engine: probabilities to make a mass of, and how far to discount it."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from consilience.core.kernels import exp, kernel, largest, total_of
from consilience.core.numerics import Booleans, Floats, Integers, log_of
from consilience.evidence.estimation import Confusion, Kind, corrected_contours, least_squares
from consilience.evidence.pipeline import Pipeline
from consilience.evidence.sets import rounded
from consilience.evidence.tuples import PIGNISTIC
from consilience.models.explanation import explain
from consilience.models.trust import tables
from consilience.models.trust.sample import LEAST_MESSAGE, Replay, Sample

Correction = Literal["auto", "discount", "accuracy", "sincerity", "contextual", "confusion", "contextual_confusion"]

# The rule is run a dozen times in fit, on as many rows as make about this much work, within these bounds.
_TRIAL_WORK, _TRIAL_ROWS = 2_000_000, (200, 2000)
# The confusion-set correction must win by this many standard errors to be turned on.
_CLEAR_GAIN = 2.0
# The prior's standard deviation of the logarithm of the sharpness.
_SHARPNESS_SPREAD = 0.5
# How much more the ranking counts than the probabilities, and the powers at which it is judged.
_RANKING_WEIGHT, _POWERS = 8, np.geomspace(0.7, 8, 15)


class Opinions(NamedTuple):
    """Arrays over (rows, sources), and classes. The `replay` has the messages behind them."""

    probabilities: Floats
    reliability: Floats
    present: Booleans
    replay: Replay
    nu: Floats


def messages_of(replay: Replay, present: Booleans) -> Floats:
    """Return the log messages in the layout of `explanation.explain`, for (rows, sources) `present`."""
    return replay.sent(present.T)[0].swapaxes(0, 1).copy()


@dataclass(frozen=True)
class Corrector:
    """Turns the messages of a `Replay` into opinions.

    Attributes
    ----------
    sharpness : float or None
        Scales the exponents of sources that have company. If None, each source gives its own posterior as it is.
    relative : bool
        Whether to divide the exponents by their mean in each row, for a rule that does not count copies twice.
    reliability : (sources,) array or None
        Fixed betas. If None, each report is discounted by how much likelier it is at fault than the least suspect.
    confusions, contexts
        For each source, what the confusion-set or the contextual correction needs, if that is on.
    """

    prior: Floats
    sharpness: float | None
    relative: bool
    reliability: Floats | None
    confusions: tuple[Confusion | None, ...] = ()
    confusion_beta: Literal["global", "contextual"] = "global"
    contexts: tuple[tuple[Kind, Floats], ...] = ()

    def opinions(self, replay: Replay, present: Booleans) -> Opinions:
        nu, heard = replay.exponents(present)[0].T.copy(), np.maximum(present.sum(axis=0), 1)[:, None, None]
        log_prior, present = log_of(self.prior), present.T.copy()
        if self.sharpness is None:
            probabilities = np.multiply(
                replay.sample.probabilities.swapaxes(0, 1), self.prior / replay.sample.mix, order="C"
            )
            totals = probabilities.sum(axis=2)
            probabilities /= np.where(totals > 0, totals, 1)[..., None]
            present &= totals > 0
        else:
            # Discounting takes the place of the allowance here.
            undoubted = replay.sent(present.T, allowance=False)[0]
            # The sources share the prior among them, so that it counts once.
            usual = nu.sum(axis=1)[:, None, None] / heard if self.relative else np.ones(1)
            powers = nu[..., None] * np.where(heard > 1, self.sharpness / np.maximum(usual, LEAST_MESSAGE), 1)
            probabilities = _tempered(undoubted, powers[..., 0], log_prior, heard.ravel())
        for source, confusion in enumerate(self.confusions):
            if confusion is not None:
                probabilities[:, source] = confusion.correct(probabilities[:, source], beta=self.confusion_beta)
        for source, (kind, betas) in enumerate(self.contexts):
            contours = corrected_contours(_contours(probabilities[:, source]), betas, kind) + LEAST_MESSAGE
            probabilities[:, source] = contours / contours.sum(axis=1, keepdims=True)
        if self.reliability is not None:
            return Opinions(probabilities, np.broadcast_to(self.reliability, nu.shape), present, replay, nu)
        trust, fault, unranked = replay.trust, np.empty_like(nu), np.zeros(len(nu), dtype=np.intp)
        known = trust.fault_rate, trust.allowance, trust.mix, np.broadcast_to(log_prior, (len(nu), len(log_prior)))
        explain(
            messages_of(replay, present),
            present,
            nu,
            *known,
            unranked,
            unranked,
            np.empty(len(nu)),
            np.empty_like(nu),
            fault,
        )
        # Doubt that falls on all sources alike points at none, and would only blur the answer.
        least = np.where(present & (nu > 0), fault, 1).min(axis=1, keepdims=True)
        return Opinions(probabilities, 1 - np.maximum(fault - least, 0), present, replay, nu)

    def fused(self, pipeline: Pipeline, replay: Replay, present: Booleans) -> Floats:
        own = self.opinions(replay, present)
        probability = pipeline.run(own.probabilities, own.present, own.reliability, 1)[0][:, PIGNISTIC]
        return np.where(own.present.any(axis=1, keepdims=True), probability, self.prior)


def learn_corrector(
    replay: Replay, pipeline: Pipeline, prior: Floats, correction: Correction | None, *, calibrate: bool
) -> Corrector:
    """Fit a correction to the labelled, held-out rows of a `replay`."""
    sample = replay.sample.take(replay.sample.labels >= 0)
    sources, replay = len(sample.present), Replay(sample, replay.trust)
    by_row = correction in ("auto", "discount")
    corrector = Corrector(
        prior, 1.0 if calibrate else None, not pipeline.accumulates, None if by_row else np.ones(sources)
    )
    if not len(sample.labels):
        if not by_row and correction is not None:
            raise ValueError(f"The correction {correction!r} is learned from labels. Give y, or use correction='auto'.")
        return corrector
    trial_rows = int(np.clip(_TRIAL_WORK // pipeline.work(sources), *_TRIAL_ROWS))
    shuffled = np.random.default_rng(0).permutation(len(sample.labels))
    if calibrate and sources > 1:
        corrector = _sharpened(corrector, pipeline, Replay(sample.take(shuffled[:trial_rows]), replay.trust))
    if correction in (None, "discount"):
        return corrector
    probabilities = corrector.opinions(replay, sample.present).probabilities
    if correction == "contextual":
        return replace(corrector, contexts=tuple(_contexts(probabilities[:, i], sample, i) for i in range(sources)))
    confusions = _confusions(probabilities, sample)
    if correction in ("accuracy", "sincerity"):
        betas = [1.0 if c is None else c.accuracy if correction == "accuracy" else c.sincerity()[0] for c in confusions]
        return replace(corrector, reliability=np.array(betas))
    if correction == "auto":
        tested, taught = np.split(shuffled, [min(trial_rows, len(shuffled) // 2)])
        candidate = replace(corrector, confusions=_confusions(probabilities[taught], sample.take(taught)))
        if not _is_better(candidate, corrector, pipeline, Replay(sample.take(tested), replay.trust)):
            return corrector
    beta: Literal["global", "contextual"] = "contextual" if correction == "contextual_confusion" else "global"
    return replace(corrector, confusions=confusions, confusion_beta=beta)


def _sharpened(corrector: Corrector, pipeline: Pipeline, replay: Replay) -> Corrector:
    """Each rule sharpens or softens in its own way, so fit the sharpness to what it returns.

    The PCR rules rank best when their input is so soft that their probabilities are timid. Ranking matters more, so
    most of the loss is the Brier score that the answer would have if it were sharpened as best suits it.
    """
    sample = replay.sample
    truth, weights = sample.labels[:, None] == np.arange(len(sample.mix)), sample.weights / sample.weights.mean()

    def brier(probability: Floats) -> float:
        return float(weights @ ((probability - truth) ** 2).sum(axis=1))

    def loss(log_sharpness: float) -> float:
        trial = replace(corrector, prior=sample.mix, sharpness=float(np.exp(log_sharpness)))
        fused = trial.fused(pipeline, replay, sample.present)
        scores = [brier(softmax(power * np.log(fused + LEAST_MESSAGE), axis=1)) for power in _POWERS]
        return brier(fused) + _RANKING_WEIGHT * min(scores) + (log_sharpness / _SHARPNESS_SPREAD) ** 2 / 2

    return replace(corrector, sharpness=float(np.exp(minimize_scalar(loss, bounds=(-2, 3), options={"xatol": 0.03}).x)))


def _confusions(probabilities: Floats, sample: Sample) -> tuple[Confusion | None, ...]:
    decisions, shape = np.where(sample.present, rounded(probabilities).argmax(axis=2).T, -1), (len(sample.mix),) * 2
    counts = [tables.count(own, sample.labels, sample.weights, shape).T for own in decisions]
    return tuple(Confusion(own) if own.any() else None for own in counts)


def _is_better(candidate: Corrector, current: Corrector, pipeline: Pipeline, replay: Replay) -> bool:
    sample = replay.sample
    new, old = (c.fused(pipeline, replay, sample.present).argmax(axis=1) == sample.labels for c in (candidate, current))
    gains = sample.weights * (new.astype(int) - old)
    return bool(gains.sum() > _CLEAR_GAIN * np.sqrt(gains @ gains))


@kernel
def _tempered(messages: Floats, powers: Floats, log_prior: Floats, heard: Integers) -> Floats:
    """Return `softmax(power * message + log_prior / heard)` over (rows, sources), from messages by source."""
    out = np.empty((*powers.shape, len(log_prior)))
    for row, source in np.ndindex(powers.shape):
        own, message, power, share = out[row, source], messages[source, row], powers[row, source], 1 / heard[row]
        for label in range(len(own)):
            own[label] = power * message[label] + share * log_prior[label]
        peak = largest(own)
        for label in range(len(own)):
            own[label] = exp(own[label] - peak)
        scale = 1 / total_of(own)
        for label in range(len(own)):
            own[label] *= scale
    return out


def _contours(probabilities: Floats) -> Floats:
    return probabilities / np.maximum(probabilities.max(axis=1, keepdims=True), LEAST_MESSAGE)


def _contexts(probabilities: Floats, sample: Sample, source: int) -> tuple[Kind, Floats]:
    """Choose among discounting, reinforcement and negating, each half of the rows judging the other's fit."""
    heard = sample.present[source]
    contours, weights = _contours(probabilities[heard]), sample.weights[heard]
    truth, half = (
        sample.labels[heard, None] == np.arange(len(sample.mix)),
        np.random.default_rng(0).random(len(weights)) < 0.5,
    )

    def held_out_loss(kind: Kind) -> float:
        loss = 0.0
        for rows in (half, ~half):
            betas = least_squares(contours[rows], truth[rows], kind, weights[rows])
            loss += weights[~rows] @ ((corrected_contours(contours[~rows], betas, kind) - truth[~rows]) ** 2).sum(
                axis=1
            )
        return loss

    kind = min(get_args(Kind), key=held_out_loss)
    return kind, least_squares(contours, truth, kind, weights)
