"""Learn a `Trust` from labelled, held-out reports: first each source alone, then all of them together."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.trust import tables
from consilience.models.trust.model import Trust
from consilience.models.trust.objective import Objective
from consilience.models.trust.optimiser import Unknown, most_probable
from consilience.models.trust.overlap import error_correlations, overlap_of
from consilience.models.trust.sample import Replay, Sample
from consilience.models.trust.scenarios import real_rows, simulate

DEFAULT_ROBUSTNESS = 0.5
# The fault rate expected of a classifier before any row is seen.
USUAL_FAULT_RATE = 0.02
# A probability of exactly 0 is raised by at most this much, shared among the classes.
_FLOOR = 0.01
# The class-by-class term is left out where it would need more numbers than this.
_MAX_CONFUSION = 200_000
# Simulated failures make some rows hopeless. With this leniency the fit gives up on them, and does not hedge on all.
_LENIENCY = 0.25

# The priors' standard deviations, on the log or logit scale. In the joint fit the sources move freely together, but
# little apart: they drift, and fine differences between them are the first thing to go stale.
_ALONE = {"sharpness": 0.5, "bias": 0.3, "fault_rate": 1.5}
_COMMON = {"sharpness": 1.0, "allowance": 1.5, "nu": 1.0, "rescaling": 0.3}
_OWN = {"sharpness": 0.15, "allowance": 0.25, "nu": 0.2}
# That of the class-by-class term is shared among the classifiers, since their terms add up.
_CONFUSION = 5.0
# A source that is known to have changed, or to mistake one class for another, gets at least this much to itself.
_STRONG_CONFUSION = 2.5
# Votes are mislabelled if renaming them gains this much accuracy on other rows, and this many standard errors.
_RENAMING_GAIN, _RENAMING_ERRORS = 0.1, 3.0


@dataclass(frozen=True)
class Settings:
    """What the user fixed. `nu` and `fault_rate` are NaN where they are to be learned.

    `order` ranks the sources by name, and `seed` seeds the simulated faults. `changed` says that the sources were seen
    to change after they were trained, so that large corrections are to be expected.
    """

    nu: Floats
    fault_rate: Floats
    calibrate: bool
    robustness: float
    order: Integers
    seed: int
    changed: bool = False


def plain_trust(mix: Floats, nu: Floats, fault_rate: Floats) -> Trust:
    """Take every report as it comes, with the given exponents and fault rates."""
    count = len(nu)
    zeros, ones, bias, apart = np.zeros(count), np.ones(count), np.zeros((count, len(mix))), np.zeros((count, count))
    return Trust(
        mix, fault_rate, zeros, bias, ones, ones, zeros, (None,) * count, (None,) * count, nu, nu, nu, overlap_of(apart)
    )


def learn(sample: Sample, settings: Settings, expected_faults: Floats) -> Trust:
    """Fit what `settings` leave open to the labelled rows of `sample`, starting from the `expected_faults`."""
    fault_rate = np.where(np.isnan(settings.fault_rate), expected_faults, settings.fault_rate)
    trust = plain_trust(sample.mix, np.nan_to_num(settings.nu, nan=1.0), fault_rate)
    if settings.calibrate:
        floors = [
            _floor(p[heard], len(sample.mix)) for p, heard in zip(sample.probabilities, sample.present, strict=True)
        ]
        trust = replace(trust, floor=np.where(sample.soft, floors, 0))
    sample = sample.take(sample.labels >= 0)
    trust = _fit_alone(sample, settings, trust)
    sample = replace(sample, present=sample.present & (trust.nu_alone > 0)[:, None])
    is_open = np.isnan(settings.nu).any() or settings.robustness or (settings.calibrate and sample.soft.any())
    return _fit_together(sample, settings, trust) if is_open and len(sample.soft) > 1 else trust


def _floor(probabilities: Floats, classes: int) -> float:
    """Keep the floor under the smallest scores that the source uses, which may well be informative."""
    used = probabilities[probabilities > 0]
    return float(min(_FLOOR / classes, max(np.quantile(used, 0.01), 1e-100) if len(used) else 1))


def _counted(weights: Floats) -> Floats:
    """Scale weights to sum to their effective number of rows, which is what the priors must be weighed against."""
    return weights * (weights.sum() / (weights @ weights) if weights.any() else 0)


def _fit_alone(sample: Sample, settings: Settings, trust: Trust) -> Trust:
    """Calibrate each classifier by itself, and find its fault rate. Only real rows count here."""
    sharpness, bias, fault_rate = trust.sharpness.copy(), trust.bias.copy(), trust.fault_rate.copy()
    confusion, classes = list(trust.confusion), len(sample.mix)
    fixed = {"allowance": np.zeros(1), "nu": np.ones((2, 1))}
    for source in np.flatnonzero(sample.soft & sample.present.any(axis=1)):
        at, heard = slice(source, source + 1), sample.present[source]
        own = replace(sample, probabilities=sample.probabilities[at], present=sample.present[at], soft=sample.soft[at])
        own = replace(own.take(heard), weights=_counted(sample.weights[heard]))
        unknowns = {
            "sharpness": Unknown(sharpness[at], "log", _ALONE["sharpness"], free=settings.calibrate),
            "bias": Unknown(bias[at], "linear", _ALONE["bias"], free=settings.calibrate),
            "fault_rate": Unknown(
                fault_rate[at], "logit", _ALONE["fault_rate"], free=np.isnan(settings.fault_rate[source])
            ),
        }
        if settings.calibrate and classes**2 <= _MAX_CONFUSION and _is_mislabelled(own):
            unknowns["confusion"] = Unknown(np.zeros((1, classes, classes)), "linear", _STRONG_CONFUSION)
        objective = Objective(own, trust.floor[at], real_rows(own), np.ones(own.present.shape))
        found = most_probable(objective, fixed, unknowns)
        sharpness[at], bias[at], fault_rate[at] = found["sharpness"], found["bias"], found["fault_rate"]
        confusion[source] = found["confusion"][0] if "confusion" in found else None
    trust = replace(trust, sharpness=sharpness, sharpness_alone=sharpness, bias=bias, fault_rate=fault_rate)
    return replace(trust, confusion=tuple(confusion), confusion_alone=tuple(confusion))


def _is_mislabelled(own: Sample) -> bool:
    """Tell whether one source reliably gives a class another's name, which would otherwise pass for faults."""
    classes, votes = len(own.mix), own.probabilities[0].argmax(axis=1)
    half = np.random.default_rng(0).random(len(votes)) < 0.5
    renamed = votes.copy()
    for rows in (half, ~half):
        counts = tables.count(votes[rows], own.labels[rows], own.weights[rows], (classes, classes))
        renamed[~rows] = (counts + np.eye(classes) / 2).argmax(axis=0)[votes[~rows]]
    gains = own.weights * ((renamed == own.labels).astype(int) - (votes == own.labels))
    return bool(gains.sum() > max(_RENAMING_GAIN * own.weights.sum(), _RENAMING_ERRORS * np.sqrt(gains @ gains)))


def _fit_together(sample: Sample, settings: Settings, trust: Trust) -> Trust:
    """Fit the exponents, the allowance and the class-by-class term, on real rows and simulated failures."""
    sample = replace(sample, weights=_counted(sample.weights))
    free, tuned = np.isnan(settings.nu), sample.soft & settings.calibrate
    correlations = error_correlations(sample)
    overlap = overlap_of(correlations)
    # A silenced source is absent from the sample, so any exponent serves for it here.
    given = np.where(settings.nu > 0, settings.nu, 1)
    nu = np.where(free, [1 / (1 + correlations.sum(axis=1)), given], given)
    allowance = np.full(len(free), settings.robustness / 4)
    unknowns = {
        "sharpness": Unknown(trust.sharpness, "log", _OWN["sharpness"], _COMMON["sharpness"], free=tuned),
        "allowance": Unknown(allowance, "logit", _OWN["allowance"], _COMMON["allowance"], free=settings.robustness > 0),
        "nu": Unknown(nu, "log", _OWN["nu"], _COMMON["nu"], free=free),
    }
    classifiers, classes = int(tuned.sum()), len(sample.mix)
    if 0 < classifiers * classes**2 <= _MAX_CONFUSION:
        alone = [np.zeros((classes, classes)) if own is None else own for own in compress(trust.confusion, tuned)]
        spread = max(_CONFUSION / classifiers, _STRONG_CONFUSION * settings.changed)
        unknowns["confusion"] = Unknown(np.array(alone) * nu[0, tuned, None, None], "linear", spread)
    values = {"bias": trust.bias, "fault_rate": trust.fault_rate * sample.soft}
    if len(sample.labels):
        rng = np.random.default_rng(settings.seed)
        padded, scenarios = simulate(sample, settings.robustness, settings.order, rng)
        leniency = _LENIENCY if settings.robustness else 0.0
        objective = Objective(padded, trust.floor, scenarios, overlap.of(scenarios.donors >= 0), leniency)
        values = most_probable(objective, values, unknowns)
    else:
        values |= {name: unknown.centre for name, unknown in unknowns.items() if name != "confusion"}
    matrices = dict(zip(np.flatnonzero(tuned), values.get("confusion", ()), strict=False))
    matrices = {source: matrix / values["nu"][0, source] for source, matrix in matrices.items()}
    nu_all, nu_few = np.where(free, values["nu"], settings.nu)
    trust = replace(
        trust,
        sharpness=values["sharpness"],
        allowance=values["allowance"],
        confusion=tuple(matrices.get(source, alone) for source, alone in enumerate(trust.confusion)),
        nu_all=nu_all,
        nu_few=nu_few,
        overlap=overlap,
    )
    return _rescale(sample, trust, free) if settings.robustness and free.any() else trust


def _rescale(sample: Sample, trust: Trust, free: Booleans) -> Trust:
    """Expecting failures puts the confidence out on sound rows, so scale the `free` exponents to fit the real ones.

    The measure is the Brier score. The log loss would heed a few confident errors, and leave all other rows timid.
    """
    sample = sample.take(sample.present.sum(axis=0) > 1)
    messages, nu = Replay(sample, trust).sent(sample.present)
    scaled, rest = (np.einsum("sr,srk->rk", nu * part[:, None], messages) for part in (free, ~free))
    truth = sample.labels[:, None] == np.arange(len(sample.mix))

    def loss(log_scale: float) -> float:
        errors = softmax(np.log(sample.mix) + rest + np.exp(log_scale) * scaled, axis=1) - truth
        return float(2 * sample.weights @ (errors**2).sum(axis=1) + (log_scale / _COMMON["rescaling"]) ** 2 / 2)

    scale = np.where(free, np.exp(minimize_scalar(loss, bounds=(-2, 2)).x), 1)
    return replace(trust, nu_all=trust.nu_all * scale, nu_few=trust.nu_few * scale)
