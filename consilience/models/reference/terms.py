"""Each term for one row, written out from docs/mathematics.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from consilience.core.numerics import Floats


class SourceInRow(NamedTuple):
    """A source's report, its posterior by itself, its tempered log message and its presence, from 0 to 1."""

    report: Any
    posterior: Floats
    tempered: Floats
    presence: float


def interactions(term: Any, sources: Sequence[SourceInRow], shares: Floats) -> tuple[Floats, float]:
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
    company = presence.sum() - 1 if term.expected.all() else presence.sum()
    return message / len(term.folds), np.clip(company, 0, 1) * min(usual, 1) ** 2 * (1 + agreement) / 2


#: By the name of each term: from it, the sources and the classes' shares, to its log message and its exponent.
PLAIN_TERMS = {"joint": interactions}
