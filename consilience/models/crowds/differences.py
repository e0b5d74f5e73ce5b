"""Test whether the raters differ, and whether they agree, by more than chance. If not, EM would only fit noise."""

from typing import Final

import numpy as np
from scipy.sparse import csr_array
from scipy.special import chdtrc

from consilience.core.numerics import Array, Floats, Integers
from consilience.models.constants import CLEAR_GAIN
from consilience.models.crowds.answers import Answers

#: If the raters do not differ significantly, the prior of their confusion matrices is this many times as strong.
MOST_CAUTION: Final = 100.0
#: The prior has its usual strength once this fraction of the variance among raters is beyond chance.
CLEAR_DIFFERENCE: Final = 0.25
#: The significance level of the test for differences among raters.
DIFFERENCE_LEVEL: Final = 1e-3
#: The pool's inverse temperature when agreement is at chance level. The decision still follows the votes.
LEAST_SHARPNESS: Final = 0.25


def agreement_sharpness(answers: Answers, weights: Floats) -> float:
    """Return the pool's inverse temperature: 1 if answers agree significantly more than guesses would, else less."""
    answers = answers.without_repeats()
    pairs = weights @ (answers.totals * (answers.totals - 1)) / 2
    if pairs < 1:
        return 1.0
    differing = weights @ (answers.totals**2 - (answers.votes**2).sum(axis=1)) / 2
    chance = 1 / answers.classes
    standard_errors = (1 - differing / pairs - chance) * np.sqrt(pairs / (chance * (1 - chance)))
    return float(np.clip(standard_errors / (2 * CLEAR_GAIN), LEAST_SHARPNESS, 1))


def caution(answers: Answers, labels: Integers, weights: Floats) -> float:
    """Return the factor by which to strengthen the prior that the raters share, from 1 to `MOST_CAUTION`."""
    answers = answers.without_repeats()
    excess = max(_seen_in_agreement(answers, weights), _seen_in_labels(answers, labels, weights))
    return float(np.clip((CLEAR_DIFFERENCE / max(excess, 1e-9)) ** 2, 1, MOST_CAUTION))


def _seen_in_labels(answers: Answers, labels: Integers, weights: Floats) -> float:
    """Return the fraction of the variance of the raters' hit rates on labelled items that is beyond chance."""
    known = labels[answers.item] >= 0
    truth = labels[answers.item[known]]
    counted = weights[answers.item[known]]
    right = answers.answer[known] == truth
    usual = np.bincount(truth, counted * right) / np.maximum(np.bincount(truth, counted), 1e-9)
    errors = right - usual[truth]
    cell = answers.rater[known] * answers.classes + truth
    return _excess_fraction(np.bincount(cell, counted * errors) ** 2, np.bincount(cell, counted * errors**2))


def _seen_in_agreement(answers: Answers, weights: Floats) -> float:
    """Return the fraction of the variance among raters that is beyond chance, or 1 if too few of them overlap.

    Each answer is regressed on the other answers to its item, under the null hypothesis that all raters are alike. The
    residuals are summed by rater in two ways: for how often the rater agrees with the others, and for which classes the
    rater favours. No confusion matrix is used, so overfitting by EM cannot look like a difference.
    """
    others = answers.totals[answers.item] - 1
    counted = weights[answers.item] * (others > 0)
    if np.count_nonzero(np.bincount(answers.rater, counted)) < 3:
        return 1.0
    others = np.maximum(others, 1)
    usual = np.bincount(answers.answer, counted, answers.classes) / counted.sum()
    # With s the vote shares of the other answers, the next three are s[answer], s @ s and s @ usual.
    alike = answers.votes[answers.item, answers.answer] - 1
    agreement = alike / others
    squares = ((answers.votes**2).sum(axis=1)[answers.item] - 2 * alike - 1) / others**2
    by_chance = ((answers.votes @ usual)[answers.item] - usual[answers.answer]) / others
    # Fit by least squares: the expected one-hot answer is slope * s + (1 - slope) * usual.
    along = agreement - by_chance - usual[answers.answer] + usual @ usual
    spread = squares - 2 * by_chance + usual @ usual
    slope = counted @ along / max(counted @ spread, 1e-9)
    errors = along - slope * spread

    given = np.bincount(answers.rater, counted, answers.raters)
    skill = np.bincount(answers.rater, counted * errors, answers.raters) ** 2
    skill_noise = np.bincount(answers.rater, counted * errors**2, answers.raters)
    item_weights = csr_array((counted / others, (answers.rater, answers.item)), (answers.raters, answers.items))
    cell = answers.rater * answers.classes + answers.answer
    observed = np.bincount(cell, counted * (1 + slope / others), answers.raters * answers.classes)
    expected = slope * (item_weights @ answers.votes) + (1 - slope) * np.outer(given, usual)
    favour = ((observed.reshape(expected.shape) - expected) ** 2).sum(axis=1)
    misses = 1 - 2 * usual[answers.answer] + usual @ usual - 2 * slope * along + slope**2 * spread
    favour_noise = np.bincount(answers.rater, counted * misses, answers.raters)
    return max(_excess_fraction(skill, skill_noise), _excess_fraction(favour, favour_noise))


def _excess_fraction(squares: Array, noise: Array) -> float:
    """Return the fraction of the summed `squares` that significantly exceeds their expectation, `noise`."""
    if not noise.any():
        return 0.0
    # A chi-squared test with Satterthwaite's degrees of freedom. With few raters, a normal test rejects too often.
    freedom = noise.sum() ** 2 / (noise @ noise)
    if chdtrc(freedom, freedom * squares.sum() / noise.sum()) > DIFFERENCE_LEVEL:
        return 0.0
    return float(1 - (noise.sum() + CLEAR_GAIN * np.sqrt(2 * noise @ noise)) / squares.sum())
