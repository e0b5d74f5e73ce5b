"""Learn from labels how to correct the pool.

The regression models the label given the reports. So it holds however the rows were chosen from their reports, which
tables of reports given the label do not.
"""

from dataclasses import dataclass, replace
from typing import Final, NamedTuple, Self

import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array

from consilience.core.numerics import Booleans, Floats, Integers
from consilience.models.constants import AMPLE_ROWS
from consilience.models.crowds.agreement import normalised
from consilience.models.crowds.pool import Correction, Opinions, Pool
from consilience.models.learning.rows import KEPT_ROWS
from consilience.models.learning.selection import fit_propensity, looks_chosen, traits

#: The prior's standard deviations: of the two powers, of M, of the bias, and of a lone source's weight and cells.
#: Those of a source shrink with the square root of the number of sources in a row, since their parts add up.
POWER_SDS: Final = 0.5, 0.3
SHARE_SD: Final = 1.0
CLASS_BIAS_SD: Final = 0.5
SOURCE_SD: Final = 1.0
CELL_SD: Final = 0.5
#: Cross-validation chooses one of these factors on all the deviations.
PRIOR_WIDTHS: Final = 0.3, 1.0, 3.0
#: Beyond the labelled rows the correction has the share 1 - exp(-REACH * gain), with its held-out gain in nats a row.
#: A pool that the labels refute where they are is not believed elsewhere either.
REACH: Final = 2.0
#: Beside random labels the pool keeps this share, which falls by a factor of e for so many nats of held-out gain.
UNREFUTED_SHARE: Final = 0.35
REFUTING_GAIN: Final = 8.0
#: The tables' share in the answer is drawn towards one half by so many rows on either side.
EVEN_ROWS: Final = 10.0

# With more unknowns than this, the cells and M are left out.
_MOST_UNKNOWNS = 100_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Cells:
    """What each source says, as a (rows, cells) matrix. Each cell has a `source`, and the class `named` or -1."""

    values: csr_array
    source: Integers
    named: Integers
    sources: int

    def take(self, rows: Integers) -> Self:
        return replace(self, values=self.values[rows])

    def parts(self, correction: Correction) -> Floats:
        """Return the (rows, classes) sum of the sources' parts."""
        table = correction.by_source[self.source, None] * (self.named[:, None] == np.arange(len(correction.bias)))
        return self.values @ (table + correction.by_cell if len(correction.by_cell) else table)


class Labelled(NamedTuple):
    """Some labelled rows."""

    opinions: Opinions
    cells: Cells
    labels: Integers
    weights: Floats
    folds: Integers

    def take(self, rows: Integers) -> "Labelled":
        kept = (self.labels[rows], self.weights[rows], self.folds[rows])
        return Labelled(self.opinions.take(rows), self.cells.take(rows), *kept)


class CrossFit(NamedTuple):
    """The correction that each fold did not help to fit, its probabilities on that fold, and the prior's width."""

    by_fold: dict[int, Correction]
    held_out: Floats
    width: float


def teaching_rows(labels: Integers, weights: Floats) -> Integers:
    """Return the positions of the labelled rows, thinned evenly if there are very many."""
    rows = np.flatnonzero((labels >= 0) & (weights > 0))
    return rows[:: 1 + (len(rows) - 1) // KEPT_ROWS[1]] if len(rows) else rows


def corrected_pool(
    pool: Pool, opinions: Opinions, rows: Labelled, labelled: Booleans, weights: Floats, trained: float = 0.0
) -> tuple[Pool, CrossFit]:
    """Fit the correction on some `rows`. The `opinions`, and which rows are `labelled`, are of all rows.

    `trained` is as in `looks_chosen`.
    """
    found = cross_fit(rows)
    pool = replace(pool, correction=fit_correction(rows, found.width))
    described = traits(opinions.shares, opinions.pooled)
    truth = np.arange(len(rows.labels)), rows.labels
    gain = max(rows.weights @ (np.log(found.held_out[truth] + 1e-12) - rows.opinions.features()[0][truth]), 0)
    if not looks_chosen(described, labelled, weights, trained):
        return replace(pool, unrefuted=float(UNREFUTED_SHARE * np.exp(-gain / REFUTING_GAIN))), found
    reach = 1 - np.exp(-REACH * gain / rows.weights.sum())
    return replace(pool, propensity=fit_propensity(described, labelled, weights), reach=float(reach)), found


def cross_fit(rows: Labelled) -> CrossFit:
    """Hold each fold out in turn, under the width of the prior that predicts the labels best."""
    held = {fold: np.flatnonzero(rows.folds == fold) for fold in np.unique(rows.folds).tolist()}
    splits = {fold: (rows.take(np.flatnonzero(rows.folds != fold)), rows.take(own)) for fold, own in held.items()}

    def under(width: float) -> CrossFit:
        found = CrossFit({}, np.empty_like(rows.opinions.pooled), width)
        for fold, (taught, tested) in splits.items():
            correction = found.by_fold[fold] = fit_correction(taught, width)
            found.held_out[held[fold]] = correction.probabilities(tested.opinions, tested.cells.parts(correction))
        return found

    def log_posterior(found: CrossFit) -> float:
        right = found.held_out[np.arange(len(rows.labels)), rows.labels]
        return float(rows.weights @ np.log(right + 1e-12) - np.log(found.width) ** 2 / 2)

    return max(map(under, PRIOR_WIDTHS), key=log_posterior)


def fit_correction(rows: Labelled, width: float) -> Correction:
    """Return the most probable correction, under normal priors round none."""
    opinions, cells = rows.opinions, rows.cells
    classes = opinions.pooled.shape[1]
    is_free = (len(cells.source) + classes) * classes <= _MOST_UNKNOWNS
    names = np.flatnonzero(cells.named >= 0)
    company = np.sqrt(max(cells.values[:, names].sum() / max(len(rows.labels), 1), 1))
    cell_sds = np.where(cells.named >= 0, CELL_SD / company, SOURCE_SD)
    sds = {
        "powers": np.array(POWER_SDS),
        "by_source": np.full(cells.sources, SOURCE_SD / company),
        "by_cell": np.outer(cell_sds if is_free else [], np.ones(classes)),
        "by_share": np.full((classes * is_free, classes), SHARE_SD),
        "bias": np.full(classes, CLASS_BIAS_SD),
    }
    scale = width * np.concatenate([sd.ravel() for sd in sds.values()])
    ends = np.cumsum([sd.size for sd in sds.values()])
    truth = rows.labels[:, None] == np.arange(classes)
    features = np.reshape(opinions.features(), (2, -1))
    transposed = cells.values.T.tocsr()

    def unpacked(x: Floats) -> Correction:
        values = zip(sds.items(), np.split(x * scale, ends[:-1]), strict=True)
        return Correction(**{name: part.reshape(sd.shape) for (name, sd), part in values})

    def loss(x: Floats) -> tuple[float, Floats]:
        correction = unpacked(x)
        probability = normalised(correction.logits(opinions, cells.parts(correction)))
        errors = rows.weights[:, None] * (probability - truth)
        by_cell = transposed @ errors
        by_source = np.bincount(cells.source[names], by_cell[names, cells.named[names]], cells.sources)
        free = [by_cell.ravel(), (opinions.shares.T @ errors).ravel()] if is_free else []
        gradient = np.concatenate([features @ errors.ravel(), by_source, *free, errors.sum(axis=0)])
        return x @ x / 2 - rows.weights @ np.log(probability[truth] + 1e-300), gradient * scale + x

    if not len(rows.labels):
        return unpacked(np.zeros_like(scale))
    return unpacked(minimize(loss, np.zeros_like(scale), jac=True, method="L-BFGS-B", options={"ftol": 1e-7}).x)


def table_share(by_tables: Floats, corrected: Floats, labels: Integers, weights: Floats) -> float:
    """Return the share of the tables in the mixture of two held-out (rows, classes) answers that predicts best."""
    truth = np.arange(len(labels)), labels
    shares = np.linspace(0, 1, 51)[1:-1]
    mixed = np.outer(shares, by_tables[truth]) + np.outer(1 - shares, corrected[truth])
    return float(shares[np.argmax(np.log(mixed + 1e-12) @ weights + EVEN_ROWS * np.log(shares * (1 - shares)))])


def imputed_classes(
    pool: Pool, opinions: Opinions, corrected: Floats, agreed: Floats, labels: Integers, weights: Floats
) -> Floats:
    """Return each row's class, for the prevalence and the raters' rates: its label, or else a belief.

    Where labels are silent, that is the `agreed` belief, since the caution of the pool would blur the rates.
    """
    labelled = labels >= 0
    count = weights @ labelled
    covered = pool.covered(opinions)
    share = (covered + (1 - covered) * pool.reach) * min(count / AMPLE_ROWS, 1)
    beliefs = share * corrected + (1 - share) * agreed
    beliefs[labelled] = np.eye(beliefs.shape[1])[labels[labelled]]
    return beliefs


def unlabelled_share(labelled: float, unlabelled: float, classes: int, *, chosen: bool) -> float:
    """Return what a row without a label counts as in the tables, given a typical rater's answers of each kind.

    Random labels soon outweigh those rows, however many there are. Chosen labels need them all, to undo the choice.
    """
    if chosen or not labelled * unlabelled:
        return 1.0
    return float(min((AMPLE_ROWS / 2 * classes) ** 3 / (labelled**2 * unlabelled), 1))
