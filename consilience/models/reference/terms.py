"""Each term for one row, written out from the pages in docs/theory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, gammaln, logsumexp, softmax

from consilience.core.numerics import Floats


class SourceInRow(NamedTuple):
    """One source in one row: its report, single-source posterior, tempered log message, presence and raw readings."""

    report: Any
    posterior: Floats
    tempered: Floats
    presence: float
    numbers: Any = None


def interactions(term: Any, sources: Sequence[SourceInRow], shares: Floats, earlier: Floats) -> tuple[Floats, float]:
    evidence = np.sum([source.tempered for source in sources], axis=0)
    fused = softmax(evidence + np.log(shares))
    features = [np.log(source.posterior / shares + 0.02) * source.presence / 2 for source in sources]
    features += [np.log(fused / shares + 0.02) / 2, 2 * fused]
    for source, description in zip(sources, term.descriptions, strict=True):
        if description is not None:
            features.append(description[source.report] * source.presence)
    message = np.zeros(len(shares))
    for network in range(len(term.folds)):
        values = np.concatenate(features)
        for depth, (weights, biases) in enumerate(zip(term.weights, term.biases, strict=True)):
            values = (np.maximum(values, 0) if depth else values) @ weights[network] + biases[network, 0]
        message += values[: len(shares)]
        for source, weight in zip(sources, values[len(shares) :], strict=True):
            message += weight * np.maximum(source.tempered, -8)

    presence = np.array([source.presence for source in sources])
    agreement = np.exp((evidence.max() - sum(source.tempered.max() for source in sources)) / max(presence.sum() - 1, 1))
    usual = term.expected @ presence if term.expected.any() else 1
    others = presence.sum() - 1 if term.expected.all() else presence.sum()
    return message / len(term.folds), np.clip(others, 0, 1) * min(usual, 1) ** 2 * (1 + agreement) / 2


def pool(term: Any, sources: Sequence[SourceInRow], shares: Floats, earlier: Floats) -> tuple[Floats, float]:
    voices, numbers, correction = term.voices, term.pool, term.pool.correction
    classes = len(shares)
    product = softmax(np.sum([source.tempered for source in sources], axis=0) + np.log(shares) + earlier)
    votes = np.full(classes, max(voices.spare, 1e-9) / classes)
    of_raters = np.zeros(classes)
    of_others = np.zeros(classes)
    parts = np.zeros(classes)
    raters = 0.0
    for at, source in enumerate(sources):
        if not source.presence:
            continue
        if voices.meanings[at] is None:
            scores = source.report * voices.shares[at] + 1e-9 / classes
            vote = source.presence * scores / scores.sum()
            logs = np.log((1 - voices.fault_rate[at]) * vote / voices.shares[at] + voices.fault_rate[at])
        else:
            vote = source.presence * voices.meanings[at][source.report]
            logs = voices.logs[at][source.report]
        has_vote, is_rater, _ = voices.roles[at]
        votes += has_vote * vote
        logs = source.tempered if term.uses_messages else voices.nu[at] * source.presence * logs
        if is_rater:
            of_raters += logs
            raters += vote.sum()
        else:
            of_others += logs
        if correction is not None:
            parts += correction.by_source[at] * vote
            parts += vote @ correction.by_cell[at * classes :][:classes] if len(correction.by_cell) else 0

    votes /= votes.sum()
    present = sum(source.presence for source in sources)
    shared = voices.correlation * max(raters - 1, 0)
    of_raters *= 1 + shared / 2 if term.uses_messages else 1
    dawid_skene = softmax((np.log(voices.prior) + of_raters) / (1 + shared) + of_others)
    dawid_skene = min(present, 1) * dawid_skene + (1 - min(present, 1)) * votes
    answer = pooled = softmax(
        numbers.sharpness * np.log(numbers.weight * dawid_skene + (1 - numbers.weight) * votes + 1e-300)
    )
    if correction is not None:
        logits = (1 + correction.powers[0]) * np.log(pooled + 1e-3) + correction.bias + parts
        logits += correction.powers[1] * np.log((dawid_skene + 1e-3) / (pooled + 1e-3))
        corrected = softmax(logits + (votes @ correction.by_share if len(correction.by_share) else 0))
        covered = 1.0
        if numbers.propensity is not None:
            *slopes, intercept, rate = numbers.propensity
            described = [*votes, votes.max(), votes.max() ** 2, pooled.max()]
            covered = min(2 * expit(np.dot(slopes, described) + intercept) / rate, 1)
        supervised = numbers.table_share * product + (1 - numbers.table_share) * corrected
        answer = covered * (numbers.unrefuted * pooled + (1 - numbers.unrefuted) * supervised)
        answer += (1 - covered) * (numbers.reach * corrected + (1 - numbers.reach) * pooled)
    exponent = 1.0 if voices.roles[:, 2].any() else np.clip(present - 1, 0, 1)
    return np.log(answer + 1e-300) - np.log(product + 1e-300), exponent


def fading(term: Any, sources: Sequence[SourceInRow], shares: Floats, earlier: Floats) -> tuple[Floats, float]:
    fused = softmax(np.log(shares) + np.sum([source.tempered for source in sources], axis=0) + earlier)
    present = sum(source.presence for source in sources)
    logs = [np.log(source.posterior + min(0.01, 0.08 / len(shares))) for source in sources]
    by_class = []
    for label in range(len(shares)):
        squares = []
        for source, own, means, precision in zip(sources, logs, term.means, term.precisions, strict=True):
            squares.append(source.presence * precision * np.sum((own - own.mean() - means[label]) ** 2))
        by_class.append(sum(sorted(squares)[:-1]) / max(present - 1, 1))
    weight = (min(by_class) ** 3 + term.least * term.reach**3) / (min(by_class) ** 3 + term.reach**3)
    mean = sum(source.presence * own for source, own in zip(sources, logs, strict=True)) / max(present, 1)
    answer = (1 - weight) * fused + weight * softmax(term.sharpness * mean)
    return np.log(answer + 1e-300) - np.log(np.maximum(fused, np.exp(-100))), np.clip(present - 1, 0, 1)


class Hypotheses(NamedTuple):
    """The covariance term's class posterior, retained class separation, exponent, and each source's fault."""

    posterior: Floats
    retained: float
    exponent: float
    faults: Floats


def _log_t(errors: Floats, scatter: Floats, dof: float) -> tuple[float, float]:
    """Return the log density of Student's t, and the squared distance."""
    size, distance = len(errors), float(errors @ np.linalg.solve(scatter, errors))
    constant = gammaln((dof + size) / 2) - gammaln(dof / 2) - size * np.log(dof * np.pi) / 2
    return constant - np.linalg.slogdet(scatter)[1] / 2 - (dof + size) / 2 * np.log1p(distance / dof), distance


def covariance_hypotheses(term: Any, sources: Sequence[SourceInRow]) -> Hypotheses:
    """Evaluate each fault hypothesis by solving with its own block of the scatter matrix."""
    owners = np.repeat(term.numeric, term.widths)
    readings = np.full(len(owners), np.nan)
    for at in term.numeric:
        readings[owners == at] = sources[at].numbers[0] if sources[at].presence else np.nan
    readings = (readings - term.centre) / term.scale
    present = [at for at in term.numeric if (np.abs(readings[owners == at]) < 1e4).all()]
    faults = np.zeros(len(sources))
    if len(present) < 2:
        return Hypotheses(term.shares, 0.0, 0.0, faults)
    root, own_root, means = np.linalg.inv(term.whitening[-1]), np.linalg.inv(term.own), term.means[-1].T
    scatter, own = root @ root.T, own_root @ own_root.T

    def separation(kept: Any) -> float:
        return term.shares @ [mean[kept] @ np.linalg.solve(scatter[np.ix_(kept, kept)], mean[kept]) for mean in means]

    logs, posteriors, retained, surprise = [], [], [], []
    for unrelated in [-1, *present]:
        kept, failing = np.isin(owners, present) & (owners != unrelated), owners == unrelated
        block = scatter[np.ix_(kept, kept)]
        by_class, distances = np.transpose([_log_t((readings - mean)[kept], block, term.dof) for mean in means])
        block = own[np.ix_(failing, failing)]
        failed = _log_t(readings[failing], block, term.dof)[0], _log_t(readings[failing], 9 * block, 1)[0]
        marginal = logsumexp(by_class, b=term.shares) + logsumexp(failed, b=[0.9, 0.1])
        logs.append(term.fault_sharpness * marginal + term.log_odds * failing.any())
        posteriors.append(softmax(term.sharpness * by_class + np.log(term.shares)))
        retained.append(separation(kept) / separation(owners >= 0))
        surprise.append(distances.min() / kept.sum())
    chances = softmax(logs)
    exponent = min(term.reach / (chances @ surprise), 1)
    faults[present] = exponent * chances[1:]
    return Hypotheses(chances @ posteriors, chances @ retained, exponent, faults)


def covariance(term: Any, sources: Sequence[SourceInRow], shares: Floats, earlier: Floats) -> tuple[Floats, float]:
    found = covariance_hypotheses(term, sources)
    counted = np.maximum([earlier, *(sources[at].tempered for at in term.numeric)], -20).sum(axis=0)
    message = np.log(found.posterior / term.shares + 1e-6) - term.replaced * np.sqrt(found.retained) * counted
    return message, found.exponent * min(sources[at].presence or 1 for at in term.numeric)


#: The reference for each term, by name. It takes the term, the sources, the class distribution and the tempered log
#: messages of the earlier terms, and returns the term's log message and exponent.
PLAIN_TERMS = {"joint": interactions, "pool": pool, "covariance": covariance, "fading": fading}
