"""Learn a `Trust` from labelled, held-out reports: first each source separately, then all of them together."""

from dataclasses import replace
from typing import Any, Final

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import fdtri, softmax

from consilience.core.numerics import Booleans, Floats
from consilience.models.constants import AMPLE_ROWS, NOTABLE_SHARE, RARE_SHARE, STRONG_EVIDENCE
from consilience.models.data.settings import Settings
from consilience.models.data.training import FOLDS
from consilience.models.learning.failures import real_rows, simulate
from consilience.models.learning.objective import Objective
from consilience.models.learning.optimiser import Unknown, UprightShift, Values, most_probable
from consilience.models.learning.overlap import error_correlations, with_overlap
from consilience.models.learning.significance import wins
from consilience.models.trust.messages import exponents, log_messages
from consilience.models.trust.parameters import Trust
from consilience.models.trust.reports import Reports, States

#: The prior standard deviations for calibrating one classifier, on the log or logit scale.
SHARPNESS_SD: Final = 0.5
BIAS_SD: Final = 0.3
FAULT_RATE_SD: Final = 1.5
#: Scores may be far from probabilities, as those of a detector or a reweighted classifier are. Priors this much wider
#: are used if they improve the fit by twice the penalty of the Bayesian information criterion.
FAR_OFF: Final = 10.0
#: The prior standard deviations for the joint fit: of each source's own offset, and of the offset that all share. The
#: first is small, because fine differences between sources are the first to become wrong under drift.
SHARPNESS_SDS: Final = 0.15, 1.0
ALLOWANCE_SDS: Final = 0.25, 1.5
NU_SDS: Final = 0.2, 1.0
#: The prior standard deviation of the log of the factor that finally scales all exponents.
RESCALING_SD: Final = 0.3
#: A discrete source has no inverse temperature or class shift, so its exponent may differ more from the others.
TABLE_NU_SD: Final = 0.6
#: The prior standard deviation of the class shift. It is divided by the number of classifiers, whose shifts add up.
CLASS_SHIFT_SD: Final = 5.0
#: A classifier that has changed, or that mislabels a class, gets at least this standard deviation.
STRONG_CLASS_SHIFT_SD: Final = 2.5
#: The class shift is left out if it would have more parameters than this.
MOST_SHIFT_UNKNOWNS: Final = 200_000
#: The q of the generalised cross-entropy loss. Some simulated failures cannot be answered correctly, and this bounded
#: loss keeps them from lowering the confidence on all rows.
LENIENCY: Final = 0.25


def learn_trust(reports: Reports, settings: Settings, trust: Trust) -> Trust:
    """Fit the parameters that the `settings` do not fix, starting from a plain `trust`."""
    if settings.calibrate:
        floors = [
            _floor(values[present]) for values, present in zip(reports.probabilities, reports.present, strict=True)
        ]
        trust = replace(trust, floor=np.where(trust.is_classifier, floors, 0))
    reports = reports.labelled()
    effective_share = 1 / _design_effect(reports)
    trust = _fit_alone(reports, settings, trust, effective_share)
    reports = replace(reports, present=reports.present & (trust.nu_alone > 0)[:, None])
    is_open = np.isnan(settings.nu).any() or settings.robustness or (settings.calibrate and trust.is_classifier.any())
    return _fit_together(reports, settings, trust, effective_share) if is_open and len(settings.nu) > 1 else trust


def _floor(probabilities: Floats) -> float:
    """Return the floor to add to a source's probabilities. It stays low enough to keep small scores informative."""
    used = probabilities[probabilities > 0]
    return float(min(RARE_SHARE / probabilities.shape[1], max(np.quantile(used, 0.01), 1e-100) if len(used) else 1))


def _design_effect(reports: Reports) -> float:
    """Return the design effect: the number of rows that are as informative as one independent row (Kish 1965).

    Rows of one group have correlated errors, and a fold holds whole groups. The probability that the sources give the
    true class then varies more between folds than within them. The estimate is that variance ratio, within classes.
    """
    if reports.folds is None or not len(reports.labels):
        return 1.0
    success = reports.probabilities[:, np.arange(len(reports.labels)), reports.labels].mean(axis=0)
    labels, cells = (
        np.unique(key, return_inverse=True)[1] for key in (reports.labels, reports.labels * FOLDS + reports.folds)
    )
    by_label, by_cell = ((np.bincount(key, success) / np.bincount(key))[key] for key in (labels, cells))
    between, within = cells.max() - labels.max(), len(cells) - cells.max() - 1
    if min(between, within) < 1:
        return 1.0
    ratio = ((by_cell - by_label) ** 2).sum() / between / max(((success - by_cell) ** 2).sum() / within, 1e-6)
    # Only the part of the ratio that exceeds the 99% quantile of the F distribution counts.
    return float(max(ratio / fdtri(between, within, 0.99), 1))


def _effective_weights(weights: Floats) -> Floats:
    """Scale weights to sum to their effective sample size, so that the data and the priors are weighed correctly."""
    return weights * (weights.sum() / (weights @ weights) if weights.any() else 0)


def _fit_alone(reports: Reports, settings: Settings, trust: Trust, effective_share: float) -> Trust:
    """Calibrate each classifier separately and estimate its fault rate, without simulated failures."""
    sharpness, bias, fault_rate = trust.sharpness.copy(), trust.bias.copy(), trust.fault_rate.copy()
    shifts = dict[int, Floats]()
    classes = len(trust.class_shares)
    for source in np.flatnonzero(trust.is_classifier & reports.present.any(axis=1)).tolist():
        at = slice(source, source + 1)
        present = reports.present[source]
        single = replace(reports, by_source=(), probabilities=reports.probabilities[at], present=reports.present[at])
        single = single.take(present)
        # Missingness must not count as evidence, so the source's rows are reweighted to the overall class distribution.
        totals = [np.bincount(rows.labels, rows.weights, classes) for rows in (reports, single)]
        single = replace(
            single,
            weights=effective_share
            * _effective_weights(single.weights * ((totals[0] + 1) / (totals[1] + 1))[single.labels]),
        )
        if settings.calibrate or np.isnan(settings.fault_rate[source]):
            found = _calibration(single, trust.take(at), settings.calibrate, np.isnan(settings.fault_rate[source]))
            sharpness[at], bias[at], fault_rate[at] = found["sharpness"], found["bias"], found["fault_rate"]
            shifts |= {source: found["class_shift"][0]} if "class_shift" in found else {}
    trust = replace(trust, sharpness=sharpness, sharpness_alone=sharpness, bias=bias, fault_rate=fault_rate)
    if not shifts:
        return trust
    stacked = np.array([shifts.get(source, np.zeros((classes, classes))) for source in range(len(bias))])
    return replace(trust, class_shift=stacked, class_shift_alone=stacked)


def _calibration(single: Reports, trust: Trust, calibrate: bool, learn_faults: bool) -> Values:
    """Fit one classifier's inverse temperature, bias and fault rate, and a class shift if it mislabels classes."""
    objective = Objective(single.probabilities, trust, real_rows(single))
    classes = len(trust.class_shares)
    fixed = {"allowance": np.zeros(1), "nu": np.ones((2, 1)), "fault_rate": trust.fault_rate}

    # A classifier may have been trained with a rare class oversampled, so such a class gets a wider prior on its bias.
    rarity = np.maximum(-np.log(classes * trust.class_shares) - 1, 0) / 2

    def unknowns(around: Values, width: float = 1.0) -> dict[str, Unknown]:
        return {
            "sharpness": Unknown(around["sharpness"], "log", SHARPNESS_SD * width**0.5, free=calibrate),
            "bias": Unknown(around["bias"], "linear", (BIAS_SD * width + rarity)[None], free=calibrate),
        }

    start, extra = {"sharpness": trust.sharpness, "bias": trust.bias}, {}
    if calibrate:
        near, far = (most_probable(objective, fixed, unknowns(start, width)) for width in (1, FAR_OFF))
        if objective(near)[0] - objective(far)[0] > classes * np.log(single.weights.sum() + AMPLE_ROWS):
            start = far
        if classes**2 <= MOST_SHIFT_UNKNOWNS and _is_mislabelled(single, trust.class_shares):
            start = {"sharpness": trust.sharpness, "bias": trust.bias}
            extra["class_shift"] = Unknown(np.zeros((1, classes, classes)), "linear", STRONG_CLASS_SHIFT_SD)
    extra["fault_rate"] = Unknown(trust.fault_rate, "logit", FAULT_RATE_SD, free=learn_faults)
    return most_probable(objective, fixed, unknowns(start) | extra)


def _is_mislabelled(single: Reports, shares: Floats) -> bool:
    """Test whether a source consistently reports one class as another, which would otherwise look like faults.

    The classes are weighted equally, and each class's scores are centred before the vote is taken. So neither a rare
    class nor a constant bias looks like mislabelling.
    """
    weights = single.weights / shares[single.labels]
    logs = np.log(single.probabilities[0] + RARE_SHARE / len(shares))
    classes = len(shares)
    votes = (logs - np.average(logs, axis=0, weights=weights)).argmax(axis=1)
    single = replace(single, weights=weights / weights.mean())
    half = np.random.default_rng(0).random(len(votes)) < 0.5
    renamed = votes.copy()
    for rows in (half, ~half):
        counts = States(votes[rows]).counts(single.labels[rows], single.weights[rows], (classes, classes))
        renamed[~rows] = (counts + np.eye(classes) / 2).argmax(axis=0)[votes[~rows]]
    gains = (renamed == single.labels).astype(int) - (votes == single.labels)
    return wins(gains, single.weights, STRONG_EVIDENCE, margin=NOTABLE_SHARE)


def _fit_together(reports: Reports, settings: Settings, trust: Trust, effective_share: float) -> Trust:
    """Fit the exponents, contamination rates and class shifts jointly, on real rows and simulated failures."""
    reports = replace(reports, weights=effective_share * _effective_weights(reports.weights))
    free = np.isnan(settings.nu)
    tuned = trust.is_classifier & settings.calibrate
    correlations = error_correlations(reports)
    trust, classes = with_overlap(trust, correlations), len(trust.class_shares)
    # A source with exponent 0 has been marked as missing, so any positive exponent can stand in for it here.
    given = np.where(settings.nu > 0, settings.nu, 1)
    # With few groups, differences in redundancy may be accidental, so they are shrunk by the design effect.
    redundancy = effective_share * correlations.sum(axis=1) + (1 - effective_share) * correlations.sum(axis=1).mean()
    nu = np.where(free, [np.minimum(1 / (1 + redundancy), trust.nu_all), given], given)
    apart = np.where(trust.is_classifier, NU_SDS[0], TABLE_NU_SD)
    allowance = np.full(len(free), settings.robustness / 4)
    unknowns = {
        "sharpness": Unknown(trust.sharpness, "log", *SHARPNESS_SDS, free=tuned),
        "allowance": Unknown(allowance, "logit", *ALLOWANCE_SDS, free=settings.robustness > 0),
        "nu": Unknown(nu, "log", apart, NU_SDS[1], free=free),
    }
    values = {"bias": trust.bias, "fault_rate": trust.fault_rate * trust.is_classifier}
    values |= {name: unknown.centre for name, unknown in unknowns.items()}
    if len(reports.labels):
        if 0 < tuned.sum() * classes**2 <= MOST_SHIFT_UNKNOWNS:
            if not trust.class_shift_alone.size:
                trust = replace(trust, class_shift_alone=np.zeros((len(free), classes, classes)))
            spread = max(CLASS_SHIFT_SD / tuned.sum(), STRONG_CLASS_SHIFT_SD * settings.changed)
            centre = (trust.class_shift_alone * nu[0, :, None, None])[tuned]
            # Unless a source is known to mislabel or to have changed, its report of a class must not count against that
            # class.
            upright = ~centre.any(axis=(1, 2)) & (not settings.changed)
            unknowns["class_shift"] = UprightShift(centre, "linear", spread, upright=upright, shares=trust.class_shares)
        rng = np.random.default_rng(settings.seed)
        scenarios = simulate(reports, trust.is_classifier, settings.robustness, settings.order, rng)
        leniency = LENIENCY if settings.robustness else 0.0
        values = most_probable(Objective(reports.probabilities, trust, scenarios, leniency), values, unknowns)
    shift = trust.class_shift_alone.copy()
    if "class_shift" in values:
        shift[tuned] = values["class_shift"] / values["nu"][0, tuned, None, None]
    nu_all, nu_few = np.where(free, values["nu"], settings.nu)
    trust = replace(
        trust,
        sharpness=values["sharpness"],
        allowance=values["allowance"],
        class_shift=shift,
        nu_all=nu_all,
        nu_few=nu_few,
    )
    return _rescale(reports, trust, free) if settings.robustness and free.any() else trust


def _rescale(reports: Reports, trust: Trust, free: Booleans) -> Trust:
    """Scale the `free` exponents to fit the real rows, because simulated failures miscalibrate clean rows.

    The criterion is the Brier score. The log loss would be dominated by a few confident errors, and would leave all
    other rows underconfident.
    """
    reports = reports.take(reports.present.sum(axis=0) > 1)
    nu, alone = exponents(trust, reports.present)
    truth = reports.labels[:, None] == np.arange(len(trust.class_shares))

    def best_scale(trial: Trust) -> Any:
        messages = log_messages(trial, reports.probabilities, alone)
        scaled, rest = (np.einsum("sr,srk->rk", nu * part[:, None], messages) for part in (free, ~free))

        def loss(log_scale: float) -> float:
            errors = softmax(np.log(trust.class_shares) + rest + np.exp(log_scale) * scaled, axis=1) - truth
            return float(2 * reports.weights @ (errors**2).sum(axis=1) + (log_scale / RESCALING_SD) ** 2 / 2)

        return minimize_scalar(loss, bounds=(-2, 2), options={"xatol": 1e-4})

    # Each inverse temperature is also moved back towards its separately fitted value, if that fits significantly
    # better.
    back = trust.sharpness_alone / trust.sharpness
    trials = [
        replace(trust, sharpness=trust.sharpness * back**step) for step in ([0, 0.5, 1] if np.any(back != 1) else [0])
    ]
    found = list(map(best_scale, trials))
    best = int(np.argmin([one.fun + steps * np.log(1 + reports.weights.sum()) for steps, one in enumerate(found)]))
    scale = np.where(free, np.exp(found[best].x), 1)
    return replace(trials[best], nu_all=trust.nu_all * scale, nu_few=trust.nu_few * scale)
