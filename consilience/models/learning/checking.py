"""Check a fitted trust on held-out rows: against its best source, against the prior, and for false alarms."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final

import numpy as np
from scipy.special import entr

from consilience.core.numerics import Booleans, Floats
from consilience.core.wording import show
from consilience.models.constants import NOTABLE_SHARE, TELLING_ROWS
from consilience.models.learning.significance import wins
from consilience.models.learning.state import TrainingState
from consilience.models.model import FittedModel
from consilience.models.trust.explanation import Sent, doubt, explain, with_terms
from consilience.models.trust.messages import Messages
from consilience.models.trust.parameters import Parameters, Trust
from consilience.models.trust.reports import Reports

#: The fraction of training rows in which `suspect` may name a source. It is low, since new rows usually raise more.
FALSE_ALARMS: Final = 0.035

# An exponent that keeps a source present, but with a negligible effect.
_FAINT = 1e-3
_FLAWLESS = (
    "is right on every training row. If its model was trained on these rows, it will be trusted too much: give "
    "held-out scores, such as those of cross_val_predict, or declare it as Features(classifier). If it is a copy of "
    "the label, leave it out."
)
_USELESS = (
    "On held-out rows the fusion does no better than the class prior alone, so its answers say little. Check that the "
    "labels belong to these rows."
)


def better_source(parameters: Parameters, reports: Reports) -> int | None:
    """Return the best source, if it is significantly better than the fusion. The prior answers where it is missing."""
    messages = Messages(parameters, reports)
    rows = np.arange(len(reports.labels))
    alone = (
        np.where(reports.present, messages.alone[:, rows, reports.labels], 0) + np.log(parameters.prior)[reports.labels]
    )
    best = int((alone @ reports.weights).argmax())
    gains = alone[best] + messages.losses(reports.present)
    return best if wins(gains, reports.weights) else None


def following(trust: Trust, best: int) -> Trust:
    """Make the `best` source decide every row in which it reports. The others are fused only where it is missing."""
    is_best = np.arange(len(trust.nu_all)) == best
    count = len(trust.nu_all)
    return replace(
        trust,
        nu_all=np.where(is_best, 1, _FAINT),
        nu_few=np.where(is_best, 1, trust.nu_all),
        overlap_with=np.full((count, 1), best),
        overlap=np.ones((count, 1)),
        overlap_spread=np.zeros(count),
        allowance=np.where(is_best, 0, trust.allowance),
        sharpness=np.where(is_best, trust.sharpness_alone, trust.sharpness),
        class_shift=np.where(is_best[:, None, None], trust.class_shift_alone, trust.class_shift),
    )


def remarks_on(model: FittedModel, state: TrainingState) -> Iterator[str]:
    """Yield the warnings about a fit."""
    sample = state.held_out().labelled()
    for (name, source), flawless in zip(model.sources.items(), _copies_the_label(sample), strict=True):
        # A source whose reports were made out of fold cannot have leaked, and may simply be that good.
        if flawless and not source.ordered and not source.reports_held_out:
            yield f"Source {show(name)} {_FLAWLESS}"
    # Rows that were selected for being hard show no gain, however good the fusion is.
    if state.settings.calibrate and not state.chosen and _is_uninformative(model.parameters, sample):
        yield _USELESS


def _is_uninformative(parameters: Parameters, reports: Reports) -> bool:
    """Tell whether the gain over the prior is not significant, and is significantly less than a large gain."""
    shares = parameters.trust.class_shares
    gains = -np.log(shares)[reports.labels] - Messages(replace(parameters, prior=shares), reports).losses(
        reports.present
    )
    enough = len(gains) >= TELLING_ROWS and np.ptp(reports.labels) > 0
    large = NOTABLE_SHARE * entr(shares).sum()
    return bool(enough) and not wins(gains, reports.weights) and wins(large - gains, reports.weights)


def _copies_the_label(reports: Reports) -> Booleans:
    """Mark the sources that are right on nearly every row of every class, over enough rows to be suspicious."""
    truth = reports.labels[:, None] == np.arange(reports.probabilities.shape[2])
    right = reports.present & (reports.probabilities.argmax(axis=2) == reports.labels)
    seen, right = reports.present @ truth.astype(float), right @ truth.astype(float)
    varied = seen.sum(axis=1) - seen.max(axis=1) >= TELLING_ROWS / 5
    return (right >= 0.999 * seen).all(axis=1) & (seen.sum(axis=1) >= TELLING_ROWS) & varied


def alarm_levels(parameters: Parameters, reports: Reports) -> Floats:
    """Return each source's threshold on `doubt`, set so that few rows like these have a suspect."""
    messages, nu = Messages(parameters, reports).sent(reports.present)
    sent = Sent(messages.swapaxes(0, 1), reports.present.T, nu.T, np.log(parameters.prior))
    unranked = np.zeros(nu.shape[1], np.intp)
    fault = explain(sent, parameters.trust, unranked, unranked)[2]
    doubts = doubt(with_terms(fault, parameters.terms, reports.numbers, sent, reports.folds), parameters.trust)
    weights = np.broadcast_to(reports.weights[:, None], doubts.shape)
    level = 1 - FALSE_ALARMS / len(nu)
    return np.maximum(
        np.quantile(doubts, level, axis=0, weights=weights, method="inverted_cdf"), parameters.trust.alarm
    )
