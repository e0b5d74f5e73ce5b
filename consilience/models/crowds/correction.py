"""Correct the opinion pool with labels, by a ridge multinomial logistic regression.

The regression is discriminative: it models the label given the reports. It therefore stays valid when the labelled rows
were selected by their reports, whereas confusion matrices counted on such rows have a selection bias.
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

#: Standard deviations of the normal priors on the coefficients in `pool.py`: alpha and beta, M, b, a source's weight,
#: and its cells. The last two are divided by the square root of the number of sources in a row, whose contributions add
#: up.
POWER_SDS: Final = 0.5, 0.3
SHARE_SD: Final = 1.0
CLASS_BIAS_SD: Final = 0.5
SOURCE_SD: Final = 1.0
CELL_SD: Final = 0.5
#: Cross-validation chooses one of these factors to scale all the standard deviations.
PRIOR_WIDTHS: Final = 0.3, 1.0, 3.0
#: In rows unlike the labelled ones, the correction has the mixture weight 1 - exp(-REACH * gain), where gain is its
#: held-out gain in nats per row. A pool that fails on the labelled rows is thus trusted less elsewhere too.
REACH: Final = 2.0
#: With randomly sampled labels, the uncorrected pool keeps the mixture weight UNREFUTED_SHARE * exp(-gain /
#: REFUTING_GAIN), where gain is the correction's total held-out gain in nats.
UNREFUTED_SHARE: Final = 0.35
REFUTING_GAIN: Final = 8.0
#: The mixture weight of the supervised tables is shrunk towards one half by this many pseudo-rows on each side.
EVEN_ROWS: Final = 10.0

# With more unknowns than this, the cells and M are left out.
_MOST_UNKNOWNS = 100_000


@dataclass(frozen=True, kw_only=True, eq=False)
class Cells:
    """The sources' reports as a sparse (rows, cells) design matrix.

    A cell is one source's vote or score for one class. Each has its `source`, and the class `named`, which is -1 for a
    feature that names no class.
    """

    values: csr_array
    source: Integers
    named: Integers
    sources: int

    def take(self, rows: Integers) -> Self:
        return replace(self, values=self.values[rows])

    def parts(self, correction: Correction) -> Floats:
        """Return the (rows, classes) sum of the sources' contributions to the logits."""
        table = correction.by_source[self.source, None] * (self.named[:, None] == np.arange(len(correction.bias)))
        return self.values @ (table + correction.by_cell if len(correction.by_cell) else table)


class Labelled(NamedTuple):
    """The training data of the correction."""

    opinions: Opinions
    cells: Cells
    labels: Integers
    weights: Floats
    folds: Integers

    def take(self, rows: Integers) -> "Labelled":
        kept = (self.labels[rows], self.weights[rows], self.folds[rows])
        return Labelled(self.opinions.take(rows), self.cells.take(rows), *kept)


class CrossFit(NamedTuple):
    """The correction fitted without each fold, the out-of-fold probabilities, and the scale of the prior."""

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
    """Fit the correction on the labelled `rows`, and choose its mixture weights by testing for selection bias.

    `opinions`, `labelled` and `weights` cover all rows. `trained` is as in `looks_chosen`.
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
    """Cross-validate the correction under each scale of the prior, and return the best."""
    held = {fold: np.flatnonzero(rows.folds == fold) for fold in np.unique(rows.folds).tolist()}
    splits = {fold: (rows.take(np.flatnonzero(rows.folds != fold)), rows.take(own)) for fold, own in held.items()}

    def under(width: float) -> CrossFit:
        found = CrossFit({}, np.empty_like(rows.opinions.pooled), width)
        for fold, (train, test) in splits.items():
            correction = found.by_fold[fold] = fit_correction(train, width)
            found.held_out[held[fold]] = correction.probabilities(test.opinions, test.cells.parts(correction))
        return found

    def log_posterior(found: CrossFit) -> float:
        right = found.held_out[np.arange(len(rows.labels)), rows.labels]
        return float(rows.weights @ np.log(right + 1e-12) - np.log(found.width) ** 2 / 2)

    return max(map(under, PRIOR_WIDTHS), key=log_posterior)


def fit_correction(rows: Labelled, width: float) -> Correction:
    """Return the maximum a posteriori correction, under zero-mean normal priors scaled by `width`."""
    opinions, cells = rows.opinions, rows.cells
    classes = opinions.pooled.shape[1]
    is_free = (len(cells.source) + classes) * classes <= _MOST_UNKNOWNS
    names = np.flatnonzero(cells.named >= 0)
    root_sources = np.sqrt(max(cells.values[:, names].sum() / max(len(rows.labels), 1), 1))
    cell_sds = np.where(cells.named >= 0, CELL_SD / root_sources, SOURCE_SD)
    sds = {
        "powers": np.array(POWER_SDS),
        "by_source": np.full(cells.sources, SOURCE_SD / root_sources),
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
    """Return the weight of `by_tables` that minimises the log loss of its mixture with `corrected`, out of fold."""
    truth = np.arange(len(labels)), labels
    shares = np.linspace(0, 1, 51)[1:-1]
    mixed = np.outer(shares, by_tables[truth]) + np.outer(1 - shares, corrected[truth])
    return float(shares[np.argmax(np.log(mixed + 1e-12) @ weights + EVEN_ROWS * np.log(shares * (1 - shares)))])


def imputed_classes(
    pool: Pool, opinions: Opinions, corrected: Floats, agreed: Floats, labels: Integers, weights: Floats
) -> Floats:
    """Return each row's class distribution, for the prevalence and the raters' rates: its label, or a posterior.

    Where the labels say little, that is the Dawid-Skene posterior `agreed`, because the flatter pool would bias the
    rates.
    """
    labelled = labels >= 0
    count = weights @ labelled
    covered = pool.covered(opinions)
    share = (covered + (1 - covered) * pool.reach) * min(count / AMPLE_ROWS, 1)
    beliefs = share * corrected + (1 - share) * agreed
    beliefs[labelled] = np.eye(beliefs.shape[1])[labels[labelled]]
    return beliefs


def unlabelled_share(labelled: float, unlabelled: float, classes: int, *, chosen: bool) -> float:
    """Return the weight of an unlabelled row in the tables, given a typical rater's number of answers of each kind.

    Randomly sampled labels soon outweigh any number of unlabelled rows. Labels that were selected non-randomly
    (`chosen`) need those rows at full weight, to undo the selection bias.
    """
    if chosen or not labelled * unlabelled:
        return 1.0
    return float(min((AMPLE_ROWS / 2 * classes) ** 3 / (labelled**2 * unlabelled), 1))
