"""What is learned about the sources, and how it turns their reports into evidence and exponents."""

from dataclasses import dataclass

import numpy as np

from consilience.core.numerics import Booleans, Floats, Integers, exp, kernel, largest, log, total_of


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

    def calibrate(self, source: int, likelihoods: Floats, column: int, alone: Booleans) -> None:
        """Replace a classifier's likelihoods, from `column` on, by its evidence, scaled so that `mix @ e` is 1."""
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
) -> None:
    classes = len(mix)
    p, r, shift, inverse = np.empty(classes), np.empty(classes), np.empty(classes), 1 / mix
    for row in range(len(likelihoods)):
        own = likelihoods[row, column:]
        if np.isnan(own[0]):
            continue
        for label in range(classes):
            p[label] = own[label] * mix[label]
        scale, power = 1 / total_of(p), sharpness_alone if alone[row] else sharpness
        for label in range(classes):
            p[label] *= scale
            r[label] = power * log(p[label] + floor) + bias[label]
        peak = largest(r)
        for label in range(classes):
            r[label] = exp(r[label] - peak) * inverse[label]
        if not alone[row]:
            level = allowance * total_of(r) / classes
            for label in range(classes):
                r[label] = (1 - allowance) * r[label] + level
        matrix = confusion_alone if alone[row] else confusion
        if len(matrix):
            _shift(p, mix, matrix, shift)
            for label in range(classes):
                r[label] *= exp(shift[label])
        for label in range(classes):
            p[label] = r[label] * mix[label]
        scale = 1 / total_of(p)
        for label in range(classes):
            own[label] = r[label] * scale


@kernel
def _shift(p: Floats, mix: Floats, confusion: Floats, out: Floats) -> None:
    """Write (p - mix) @ confusion. BLAS would start threads of its own inside ours."""
    classes = len(p)
    out[:] = 0.0
    for group in range(classes // 4):
        i, j, k, m = 4 * group, 4 * group + 1, 4 * group + 2, 4 * group + 3
        a, b, c, d = p[i] - mix[i], p[j] - mix[j], p[k] - mix[k], p[m] - mix[m]
        for to in range(classes):
            out[to] += a * confusion[i, to] + b * confusion[j, to] + c * confusion[k, to] + d * confusion[m, to]
    for rest in range(classes // 4 * 4, classes):
        a = p[rest] - mix[rest]
        for to in range(classes):
            out[to] += a * confusion[rest, to]
