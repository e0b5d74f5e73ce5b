"""Whether the raters are seen to differ, and to agree, by more than chance. If not, EM would only fit noise."""

from typing import Final

import numpy as np
from scipy.sparse import csr_array
from scipy.special import chdtrc

from consilience.core.numerics import Array, Floats, Integers
from consilience.models.constants import CLEAR_GAIN
from consilience.models.crowds.answers import Answers

#: Where the raters show no difference, the prior of their tables is this many times as strong.
MOST_CAUTION: Final = 100.0
#: It keeps its usual strength once this share of the differences among them is more than chance.
CLEAR_DIFFERENCE: Final = 0.25
#: Raters who are alike are seen to differ this often.
DIFFERENCE_LEVEL: Final = 1e-3
#: Where they agree no more than guessers do, their answer is raised to this power. It still follows the votes.
LEAST_SHARPNESS: Final = 0.25


def sureness(answers: Answers, weights: Floats) -> float:
    """Return 1 if pairs of answers agree clearly more often than guesses do, and else less."""
    answers = answers.without_repeats()
    pairs = weights @ (answers.heard * (answers.heard - 1)) / 2
    if pairs < 1:
        return 1.0
    differing = weights @ (answers.heard**2 - (answers.votes**2).sum(axis=1)) / 2
    chance = 1 / answers.classes
    standard_errors = (1 - differing / pairs - chance) * np.sqrt(pairs / (chance * (1 - chance)))
    return float(np.clip(standard_errors / (2 * CLEAR_GAIN), LEAST_SHARPNESS, 1))


def caution(answers: Answers, labels: Integers, weights: Floats) -> float:
    """Return the factor by which to strengthen the prior that the raters share, from 1 to `MOST_CAUTION`."""
    answers = answers.without_repeats()
    real = max(_seen_in_agreement(answers, weights), _seen_in_labels(answers, labels, weights))
    return float(np.clip((CLEAR_DIFFERENCE / max(real, 1e-9)) ** 2, 1, MOST_CAUTION))


def _seen_in_labels(answers: Answers, labels: Integers, weights: Floats) -> float:
    """Return the real share of the differences among the raters' hit rates on the labelled items of each class."""
    known = labels[answers.item] >= 0
    truth = labels[answers.item[known]]
    counted = weights[answers.item[known]]
    right = answers.answer[known] == truth
    usual = np.bincount(truth, counted * right) / np.maximum(np.bincount(truth, counted), 1e-9)
    errors = right - usual[truth]
    cell = answers.rater[known] * answers.classes + truth
    return _real_share(np.bincount(cell, counted * errors) ** 2, np.bincount(cell, counted * errors**2))


def _seen_in_agreement(answers: Answers, weights: Floats) -> float:
    """Return the real share of the differences among the raters, or 1 if too few of them meet to tell.

    Each answer is predicted from the other answers to its item, as if all raters were alike. The raters differ by as
    much as their errors of prediction add up to more than chance explains: in how often they agree with the others,
    or in the classes that they favour. No table enters, so EM's own overfitting cannot pass for a difference.
    """
    others = answers.heard[answers.item] - 1
    counted = weights[answers.item] * (others > 0)
    if np.count_nonzero(np.bincount(answers.rater, counted)) < 3:
        return 1.0
    others = np.maximum(others, 1)
    usual = np.bincount(answers.answer, counted, answers.classes) / counted.sum()
    # With s the shares of the other answers, these are s[answer], s @ s and s @ usual.
    alike = answers.votes[answers.item, answers.answer] - 1
    agreement = alike / others
    squares = ((answers.votes**2).sum(axis=1)[answers.item] - 2 * alike - 1) / others**2
    by_chance = ((answers.votes @ usual)[answers.item] - usual[answers.answer]) / others
    # An answer is expected to be slope * s + (1 - slope) * usual.
    along = agreement - by_chance - usual[answers.answer] + usual @ usual
    spread = squares - 2 * by_chance + usual @ usual
    slope = counted @ along / max(counted @ spread, 1e-9)
    errors = along - slope * spread

    given = np.bincount(answers.rater, counted, answers.raters)
    skill = np.bincount(answers.rater, counted * errors, answers.raters) ** 2
    skill_noise = np.bincount(answers.rater, counted * errors**2, answers.raters)
    company = csr_array((counted / others, (answers.rater, answers.item)), (answers.raters, answers.items))
    cell = answers.rater * answers.classes + answers.answer
    said = np.bincount(cell, counted * (1 + slope / others), answers.raters * answers.classes)
    expected = slope * (company @ answers.votes) + (1 - slope) * np.outer(given, usual)
    favour = ((said.reshape(expected.shape) - expected) ** 2).sum(axis=1)
    misses = 1 - 2 * usual[answers.answer] + usual @ usual - 2 * slope * along + slope**2 * spread
    favour_noise = np.bincount(answers.rater, counted * misses, answers.raters)
    return max(_real_share(skill, skill_noise), _real_share(favour, favour_noise))


def _real_share(squares: Array, noise: Array) -> float:
    """Return the share of the raters' `squares` that is clearly more than their expected `noise`."""
    if not noise.any():
        return 0.0
    # Satterthwaite's degrees of freedom. With few raters, chance alone often passes a margin of standard errors.
    freedom = noise.sum() ** 2 / (noise @ noise)
    if chdtrc(freedom, freedom * squares.sum() / noise.sum()) > DIFFERENCE_LEVEL:
        return 0.0
    return float(1 - (noise.sum() + CLEAR_GAIN * np.sqrt(2 * noise @ noise)) / squares.sum())
