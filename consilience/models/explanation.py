"""Say who drove and who disputed each answer, from the messages that the sources send about the class."""

import numpy as np

from consilience.core.kernels import exp, kernel, largest, log, total_of
from consilience.core.numerics import Booleans, Floats, Integers


@kernel
def rank(probability: Floats, best: Integers, second: Integers, entropy: Floats) -> None:
    """Write each row's most probable class, its runner-up and its entropy. Ties go to the earlier class."""
    terms = np.empty(probability.shape[1])
    for row in range(len(probability)):
        p = probability[row]
        top, next_best = (0, 1) if p[0] >= p[1] else (1, 0)
        for label in range(2, len(p)):
            if p[label] > p[next_best]:
                top, next_best = (label, top) if p[label] > p[top] else (top, label)
        for label in range(len(p)):
            terms[label] = -p[label] * log(p[label]) if p[label] > 0 else 0.0
        best[row], second[row], entropy[row] = top, next_best, max(total_of(terms), 0.0)


@kernel
def explain(
    messages: Floats,
    present: Booleans,
    nu: Floats,
    fault_rate: Floats,
    allowance: Floats,
    mix: Floats,
    log_prior: Floats,
    best: Integers,
    second: Integers,
    conflict: Floats,
    support: Floats,
    fault: Floats,
) -> None:
    """Write `conflict` (rows,), and `support` and `fault` (rows, sources).

    `messages` is (rows, sources, classes): log m, untempered. `present` and `nu` are (rows, sources), and
    `log_prior` is (rows, classes). Over the n
    sources that are present with nu > 0, with d the `best` class and r the `second`:

        support_i = nu_i * (log m_i[d] - log m_i[r])
        conflict  = 1 - (max_c prod_i (m_i[c] / max m_i) ** nu_i) ** (1 / (n - 1))
        fault_i   = (fault_rate_i * mix @ m_i + (1 - fault_rate_i) * allowance_i * mean(m_i)) / (others_i @ m_i)

    `others_i` is the posterior without source i, and `mix` the classes' shares under which a faulty report is drawn.
    The allowance is 0 for a source that is alone, and `fault` is cut off at 1.
    """
    sources, classes = messages.shape[1:]
    total, vetoes = np.empty(classes), np.empty(classes)
    own, others, terms = np.empty(classes), np.empty(classes), np.empty(classes)
    peaks = np.empty(sources)
    for row in range(len(messages)):
        # Zeros are counted apart from the sum of logarithms, so that one source can be taken out again exactly.
        total[:], vetoes[:], voices = 0.0, 0.0, 0
        for source in range(sources):
            support[row, source] = fault[row, source] = 0.0
            if not present[row, source]:
                continue
            message, weight = messages[row, source], nu[row, source]
            peak = peaks[source] = largest(message)
            if weight > 0:
                voices += 1
                for label in range(classes):
                    zero = message[label] == -np.inf
                    total[label] += 0.0 if zero else weight * (message[label] - peak)
                    vetoes[label] += 1.0 if zero else 0.0
                if message[best[row]] != message[second[row]]:
                    support[row, source] = weight * (message[best[row]] - message[second[row]])
        for label in range(classes):
            terms[label] = -np.inf if vetoes[label] > 0 else total[label]
        conflict[row] = 1 - exp(largest(terms) / (voices - 1)) if voices > 1 else 0.0

        for source in range(sources):
            rate, doubt = fault_rate[source], allowance[source] if voices > 1 else 0.0
            if not present[row, source] or rate + doubt == 0:
                continue
            message, weight, peak = messages[row, source], nu[row, source], peaks[source]
            for label in range(classes):
                zero = message[label] == -np.inf
                rest = log_prior[row, label] + total[label] - (0.0 if zero else weight * (message[label] - peak))
                others[label] = -np.inf if vetoes[label] > (1.0 if zero and weight > 0 else 0.0) else rest
            top = largest(others)
            for label in range(classes):
                own[label] = exp(message[label] - peak)
                others[label] = exp(others[label] - top)
                terms[label] = others[label] * own[label]
            predicted = total_of(terms) / total_of(others)
            for label in range(classes):
                terms[label] = (rate * mix[label] + (1 - rate) * doubt / classes) * own[label]
            # Where the others contradict each other, they say nothing of this source.
            fault[row, source] = min(total_of(terms) / predicted, 1.0) if top > -1e308 else rate
