"""Say who drove and who disputed each answer, from the messages that the sources send about the class."""

from typing import NamedTuple

import numpy as np
from scipy.special import entr

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.trust.messages import KERNELS
from consilience.models.trust.numbers import Trust

_LOWEST = -1e308


class Sent(NamedTuple):
    """(rows, sources, classes) untempered log `messages`, and what broadcasts to (rows, sources) or (rows, classes)."""

    messages: Floats
    present: Booleans
    nu: Floats
    log_prior: Floats


def rank(probability: Floats) -> tuple[Integers, Integers, Floats]:
    """Return each row's most probable class, its runner-up and its entropy. Ties go to the earlier class."""
    if kernels := KERNELS.for_work(probability.size):
        (best, second), entropy = np.empty((2, len(probability)), dtype=np.intp), np.empty(len(probability))
        kernels.rank(probability, best, second, entropy)
        return best, second, entropy
    order = np.argsort(-probability, axis=1, kind="stable")
    return order[:, 0], order[:, 1], np.maximum(entr(probability).sum(axis=1), 0)


def explain(sent: Sent, trust: Trust, best: Integers, second: Integers) -> tuple[Floats, Floats, Floats]:
    """Return `conflict` (rows,), and `support` and `fault` (rows, sources).

    Over the n sources that are present with nu > 0, with d the `best` class and r the `second`:

        support_i = nu_i * (log m_i[d] - log m_i[r])
        conflict  = 1 - (max_c prod_i (m_i[c] / max m_i) ** nu_i) ** (1 / (n - 1))
        fault_i   = (fault_rate_i * shares @ m_i + (1 - fault_rate_i) * allowance_i * mean(m_i)) / (others_i @ m_i)

    `others_i` is the posterior without source i. The allowance is 0 for a source that is alone, and `fault` is cut
    off at 1.
    """
    messages, present = sent.messages, np.ascontiguousarray(sent.present)
    nu, log_prior = np.broadcast_to(sent.nu, present.shape), np.broadcast_to(sent.log_prior, messages.shape[::2])
    if kernels := KERNELS.for_work(messages.size):
        answers = np.empty(len(present)), np.empty(present.shape), np.empty(present.shape)
        known = trust.fault_rate, trust.allowance, trust.class_shares, log_prior
        kernels.explain(np.ascontiguousarray(messages), present, nu, *known, best, second, *answers)
        return answers

    rows, voiced = np.arange(len(present)), present & (nu > 0)
    company = voiced.sum(axis=1) - 1
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        first, runner_up = messages[rows, :, best], messages[rows, :, second]
        support = np.where(voiced & (first != runner_up), nu * (first - runner_up), 0)
        scaled = messages - messages.max(axis=2, keepdims=True, initial=_LOWEST)
        # Zeros are counted apart from the sum of logarithms, so that one source can be taken out again exactly.
        vetoes = voiced[..., None] & np.isneginf(messages)
        terms = np.where(voiced[..., None] & ~vetoes, nu[..., None] * scaled, 0)
        agreement = np.where(vetoes.any(axis=1), -np.inf, terms.sum(axis=1)).max(axis=1)
        conflict = np.where(company > 0, 1 - np.exp(agreement / company), 0)

        others = (log_prior + terms.sum(axis=1))[:, None] - terms
        others[vetoes.sum(axis=1, keepdims=True) > vetoes] = -np.inf
        peak = others.max(axis=2)
        others, scaled = np.exp(others - peak[..., None]), np.exp(scaled)
        rate, doubt = trust.fault_rate, trust.allowance * (company > 0)[:, None]
        unrelated = rate * (scaled @ trust.class_shares) + (1 - rate) * doubt * scaled.mean(axis=2)
        fault = np.minimum(unrelated * others.sum(axis=2) / (others * scaled).sum(axis=2), 1)
    # Where the others contradict each other, they say nothing of this source.
    return conflict, support, np.where(present & (rate + doubt > 0), np.where(peak > _LOWEST, fault, rate), 0)
