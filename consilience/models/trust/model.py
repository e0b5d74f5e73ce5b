"""What is learned about the sources, and how it turns their reports into evidence and exponents."""

from dataclasses import dataclass

import numpy as np

from consilience.core.kernels import exp, inline, kernel, largest, log, total_of
from consilience.core.numerics import Booleans, Floats, Integers

# BLAS does a product of up to this many terms on the calling thread. Its own threads would fight with ours.
_BLAS_WORK = 250_000


@dataclass(frozen=True)
class Overlap:
    """How much of each source the others repeat: a sparse matrix, and a share `spread` for any other source.

    Each row of the matrix, with its spread, sums to 1.
    """

    bounds: Integers
    others: Integers
    shares: Floats
    spread: Floats

    def of(self, heard: Booleans) -> Floats:
        """Return the share of each source's overlap that is among those `heard`. Both are (sources, rows)."""
        out = np.empty(heard.shape)
        _overlap_heard(np.ascontiguousarray(heard), self.bounds, self.others, self.shares, self.spread, out)
        return out


@dataclass(frozen=True)
class Trust:
    """The trust in each of S sources about K classes. Every array but `mix` has the sources as its first axis.

    A classifier's probabilities p become the evidence e, in company with other sources, by

        r = softmax(sharpness * log(p + floor) + bias) / mix
        e = ((1 - allowance) * r + allowance * mean(r)) * exp((p - mix) @ confusion)

    With no other source to check it against, there is no allowance, and the `_alone` values hold. A source that
    reports states has only the `allowance`.

    The exponent of a source, of whose overlap the share s is heard, is

        1 / nu = s / nu_all + (1 - s) / nu_few

    so that each of n copies gets 1 / n. Alone, it is `nu_alone`.
    """

    mix: Floats
    fault_rate: Floats
    floor: Floats
    bias: Floats
    sharpness_alone: Floats
    sharpness: Floats
    allowance: Floats
    confusion_alone: tuple[Floats | None, ...]
    confusion: tuple[Floats | None, ...]
    nu_all: Floats
    nu_few: Floats
    nu_alone: Floats
    overlap: Overlap

    def exponents(self, heard: Booleans, alone: Booleans) -> Floats:
        """Return the (sources, rows) exponents, given who is `heard` and the rows in which at most one source is."""
        nu = self.overlap.of(heard)
        _interpolate(nu, alone, self.nu_all, self.nu_few, self.nu_alone)
        return nu

    def changes_scores(self, source: int) -> bool:
        return bool(self.floor[source] or self.allowance[source])

    def calibrate(
        self, source: int, likelihoods: Floats, column: int, alone: Booleans, undoubted: Floats | None = None
    ) -> None:
        """Replace a classifier's likelihoods, from `column` on, by its evidence, scaled so that `mix @ e` is 1.

        `undoubted` receives what the evidence would be without the allowance, which takes little more work.
        """
        matrices = self.confusion_alone[source], self.confusion[source]
        lone, joint = (np.empty((0, len(self.mix))) if matrix is None else matrix for matrix in matrices)
        _calibrate(
            likelihoods,
            column,
            alone,
            self.mix,
            self.floor[source],
            self.bias[source],
            self.sharpness_alone[source],
            self.sharpness[source],
            self.allowance[source],
            lone,
            joint,
            np.empty((0, len(self.mix))) if undoubted is None else undoubted,
        )


@kernel
def are_alone(heard: Booleans) -> Booleans:
    """Mark the rows of (sources, rows) in which at most one source is heard."""
    count = np.zeros(heard.shape[1], np.int32)
    for source in range(len(heard)):
        for row in range(len(count)):
            count[row] += heard[source, row]
    return count <= 1


@kernel
def _overlap_heard(
    heard: Booleans, bounds: Integers, others: Integers, shares: Floats, spread: Floats, out: Floats
) -> None:
    sources, rows = heard.shape
    count = np.zeros(rows)
    for source in range(sources):
        for row in range(rows):
            count[row] += heard[source, row]
    for source in range(sources):
        each = spread[source] / max(sources - 1, 1)
        for row in range(rows):
            out[source, row] = each * (count[row] - heard[source, row])
        for cell in range(bounds[source], bounds[source + 1]):
            share, other = shares[cell], others[cell]
            for row in range(rows):
                out[source, row] += share * heard[other, row]


@kernel
def _interpolate(shares: Floats, alone: Booleans, nu_all: Floats, nu_few: Floats, nu_alone: Floats) -> None:
    for source in range(len(shares)):
        most, few, single = nu_all[source], nu_few[source], nu_alone[source]
        for row in range(len(alone)):
            among = most if most == few else most * few / (most + shares[source, row] * (few - most))
            shares[source, row] = single if alone[row] else among


@kernel
def _calibrate(
    likelihoods: Floats,
    column: int,
    alone: Booleans,
    mix: Floats,
    floor: float,
    bias: Floats,
    sharpness_alone: float,
    sharpness: float,
    allowance: float,
    confusion_alone: Floats,
    confusion: Floats,
    undoubted: Floats,
) -> None:
    classes, inverse = len(mix), 1 / mix
    block = max(1, _BLAS_WORK // classes**2)
    centred, r, terms = np.empty((min(block, len(alone)), classes)), np.empty(classes), np.empty(classes)
    for first in range(0, len(alone), block):
        rows = min(block, len(alone) - first)
        for row in range(rows):
            own, lone = likelihoods[first + row, column:], alone[first + row]
            for label in range(classes):
                terms[label] = own[label] * mix[label]
            scale, power = 1 / total_of(terms), sharpness_alone if lone else sharpness
            if np.isnan(scale):
                centred[row] = 0.0
                continue
            for label in range(classes):
                centred[row, label] = terms[label] * scale - mix[label]
                r[label] = power * log(terms[label] * scale + floor) + bias[label]
            peak, doubt = largest(r), 0.0 if lone else allowance
            for label in range(classes):
                r[label] = exp(r[label] - peak) * inverse[label]
            level = doubt * total_of(r) / classes
            for label in range(classes):
                own[label] = (1 - doubt) * r[label] + level
            for label in range(classes if len(undoubted) else 0):
                undoubted[first + row, label] = r[label]
        shifts = centred[:rows] @ confusion if len(confusion) else centred[:0]
        lone_shifts = centred[:rows] @ confusion_alone if len(confusion_alone) else centred[:0]
        for row in range(rows):
            own, chosen = likelihoods[first + row, column:], lone_shifts if alone[first + row] else shifts
            for label in range(classes):
                r[label] = 1.0
            for label in range(classes if len(chosen) else 0):
                r[label] = exp(chosen[row, label])
            _shift(own, r, mix, terms)
            if len(undoubted):
                _shift(undoubted[first + row], r, mix, terms)


@inline
def _shift(evidence: Floats, factors: Floats, mix: Floats, terms: Floats) -> None:
    for label in range(len(mix)):
        terms[label] = evidence[label] * factors[label] * mix[label]
    scale = 1 / total_of(terms)
    for label in range(len(mix)):
        evidence[label] *= factors[label] * scale
