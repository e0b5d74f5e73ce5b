"""Compare new labelled rows with the earlier ones, to tell a change in a source from selection bias.

People select which rows to label. Selection by the readings, as in active learning, changes P(reports | class) but not
P(class | reports). Selection by the label does the opposite. So a source counts as changed only if both differ.
"""

from dataclasses import replace
from typing import Final, NamedTuple

import numpy as np
from scipy.special import chdtri, log_softmax, softmax

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.constants import AMPLE_ROWS, FEW_SHARE, MOST_SHARE, NOTABLE_SHARE, STRONG_EVIDENCE
from consilience.models.learning.significance import wins
from consilience.models.trust.messages import LEAST_MESSAGE, Messages, combine
from consilience.models.trust.parameters import Parameters
from consilience.models.trust.reports import Reports

#: The significance level of the test for selection bias.
CHOICE_LEVEL: Final = 0.01
#: A source has changed only if it does worse than would be expected with this fraction of its weight removed.
DISCOUNT: Final = 0.5


class Comparison(NamedTuple):
    """How new rows compare with the earlier ones.

    Attributes
    ----------
    weaker, stale : (sources,) boolean arrays
        Whether a source's log loss has risen significantly, and whether selection bias cannot explain that rise.
    chosen : bool
        Whether the new rows differ in any way from the earlier rows of their classes.
    posterior : (rows, classes) array
        The earlier model's posterior for the new rows.
    """

    weaker: Booleans
    stale: Booleans
    chosen: bool
    posterior: Floats


class _Scored(NamedTuple):
    """Labelled rows, their posterior, and (sources + 1, rows, classes) log messages.

    `messages` has what each source would send as the only source, and `sent` has the tempered messages that enter the
    posterior. The last entry of each is the combined effect of the terms and of any dependence between sources.
    """

    reports: Reports
    posterior: Floats
    messages: Floats
    sent: Floats

    @classmethod
    def of(cls, parameters: Parameters, reports: Reports) -> "_Scored":
        messages = Messages(parameters, reports)
        sent = messages.sent(reports.present)
        fused = combine(parameters, reports, *sent)
        joint = fused - combine(replace(parameters, terms=(), dependent=None), reports, *sent)
        joint = np.maximum(log_softmax(joint, axis=1), np.log(LEAST_MESSAGE))
        return cls(
            reports,
            np.exp(fused),
            np.concatenate([messages.alone, joint[None]]),
            np.concatenate([sent[1][..., None] * sent[0], joint[None]]),
        )

    @property
    def weights_by_source(self) -> Floats:
        """The (sources + 1, rows) weights, which are 0 where a source is missing."""
        return np.vstack([self.reports.present, self.reports.present.sum(axis=0) > 1]) * self.reports.weights

    @property
    def wrong(self) -> Booleans:
        return np.asarray(self.posterior.argmax(axis=1) != self.reports.labels)

    def of_label(self, values: Floats) -> Floats:
        return values[..., np.arange(len(self.reports.labels)), self.reports.labels]


def compare(parameters: Parameters, old: Reports, new: Reports, judged: int = 0) -> Comparison:
    """Compare labelled, held-out `new` rows with the `old` ones, from which the `parameters` were learned.

    The first `judged` rows of `new` were tested in an earlier call. They count only as evidence of a change.
    """
    before, after = _Scored.of(parameters, old), _Scored.of(parameters, new)
    fresh = _Scored.of(parameters, new.take(np.arange(judged, len(new.labels)))) if judged else after
    if min(len(old.labels), len(new.labels)) < AMPLE_ROWS:
        nothing = np.zeros(len(old.present), dtype=bool)
        return Comparison(nothing, nothing, False, fresh.posterior)
    # A batch of mostly mistakes is taken to be corrections, and is compared with the earlier mistakes.
    are_corrections = after.wrong.mean() >= MOST_SHARE and before.wrong.sum() >= AMPLE_ROWS
    strata = [2 * rows.reports.labels + rows.wrong * are_corrections for rows in (before, after)]
    losses = [-rows.of_label(rows.messages) for rows in (before, after)]
    rise, variance, counts = _differences(losses, [before.weights_by_source, after.weights_by_source], strata)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    least = np.maximum(STRONG_EVIDENCE * np.sqrt((shares**2 * variance).sum(axis=1)), NOTABLE_SHARE)
    weaker = ((shares * rise).sum(axis=1) > least) & (counts.sum(axis=1) >= AMPLE_ROWS)
    # No model is exactly calibrated on unusual rows, so the expected loss is computed with the source discounted.
    discounted = softmax(np.log(after.posterior + LEAST_MESSAGE) - DISCOUNT * after.sent, axis=2)
    unexpected = losses[1] + (discounted * after.messages).sum(axis=2)
    stale = weaker & [
        wins(excess, weights, STRONG_EVIDENCE, margin=FEW_SHARE)
        for excess, weights in zip(unexpected, after.weights_by_source, strict=True)
    ]
    # Sources that drift together mask each other. So all weaker sources count as changed if the fusion itself is
    # significantly overconfident. Unless some source is already known to have changed, that test is discounted too.
    logs = np.log(after.posterior + LEAST_MESSAGE)
    expected = (softmax(logs * (1 if stale.any() else 1 - DISCOUNT), axis=1) * logs).sum(axis=1)
    if not are_corrections and wins(expected - after.of_label(logs), new.weights, margin=NOTABLE_SHARE):
        stale = weaker
    if stale[-1] and not stale[:-1].any():
        stale[:-1] = _drive_terms(parameters, after)
    return Comparison(weaker[:-1], stale[:-1], _look_selected(before, fresh), fresh.posterior)


def _differences(values: list[Floats], weights: list[Floats], strata: list[Integers]) -> tuple[Floats, Floats, Floats]:
    """Return the new rows' mean minus the old rows' mean, the variance of that difference, and the new rows' count.

    Each argument lists the old rows and then the new. `values` and `weights` are (statistics, rows), and the results
    are (statistics, strata). The count is 0 where a stratum has fewer than two old rows.
    """
    count = 1 + max(own.max() for own in strata)
    means, sizes, squares = [], [], []
    for value, weight, stratum in zip(values, weights, strata, strict=True):
        member = np.eye(count)[stratum]
        total = np.maximum(weight @ member, LEAST_MESSAGE)
        means.append((weight * value) @ member / total)
        sizes.append(total**2 / np.maximum(weight**2 @ member, LEAST_MESSAGE))
        squares.append((weight * (value - means[-1][:, stratum]) ** 2) @ member / total * sizes[-1])
    # A stratum may have few rows, so its variance is shrunk towards the pooled variance.
    square, size = np.add(*squares), np.add(*sizes)
    pooled = square.sum(axis=1, keepdims=True) / np.maximum(size.sum(axis=1, keepdims=True), 1)
    spread = (square + AMPLE_ROWS * pooled + LEAST_MESSAGE) / (size + AMPLE_ROWS)
    variance = spread * sum(1 / np.maximum(own, 1) for own in sizes)
    return means[1] - means[0], variance, sizes[1] * (sizes[0] > 1.5) * (sizes[1] > 0.5)


def _look_selected(before: _Scored, after: _Scored) -> bool:
    """Test, class by class, the first two moments of the probability that each source and the fusion give the label."""
    values, weights = [], []
    for rows in (before, after):
        right = rows.of_label(np.concatenate([rows.reports.probabilities, rows.posterior[None]]))
        values.append(np.vstack([right, right * (1 - right)]))
        weights.append(np.tile(rows.weights_by_source, (2, 1)))
    difference, variance, counts = _differences(values, weights, [before.reports.labels, after.reports.labels])
    statistic = (difference**2 / variance * (counts > 0)).sum(axis=1)
    return bool((statistic > chdtri(np.maximum((counts > 0).sum(axis=1), 1), CHOICE_LEVEL / len(statistic))).any())


def _drive_terms(parameters: Parameters, rows: _Scored) -> Booleans:
    """Mark the sources on which the terms' message mostly depends, by permutation importance."""
    sources, count = rows.reports.present.shape
    own, shuffled = np.arange(count), np.random.default_rng(0).permutation(count)
    effects = np.empty(sources)
    for source in range(sources):
        donors = np.where(np.arange(sources)[:, None] == source, shuffled, own)
        permuted = _Scored.of(parameters, rows.reports.from_donors(donors))
        effects[source] = np.abs(np.exp(permuted.messages[-1]) - np.exp(rows.messages[-1])).mean()
    return np.asarray(effects >= effects.max() / 2)
