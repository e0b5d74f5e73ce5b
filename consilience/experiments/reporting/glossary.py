"""Definitions of the terms in a report's findings. The summary box shows those that its findings use."""

import re
from collections.abc import Iterable

from consilience.experiments.discriminant import ALL_COLUMNS

MEANINGS = {
    "BayesFusion": "combines the sources by Bayes' rule, weighting each by its learned reliability.",
    "BeliefFusion": "combines the sources by Dempster-Shafer theory, in which a source can express ignorance.",
    "NumberFusion": "weighs the sources by their errors, and leaves out any that the others contradict.",
    "source": "a classifier, sensor or rater, in one column or several.",
    "baseline": "a simpler method, evaluated for comparison.",
    "mean": "the baseline that averages the sources' outputs.",
    "median": "the baseline that takes the median of the sources' outputs.",
    "product": "the baseline that multiplies the sources' probabilities, as naive Bayes does.",
    "stacking": "the baseline that fits a regression to the sources' outputs.",
    ALL_COLUMNS: "linear discriminant analysis, a classifier that sees all columns at once.",
    "accuracy": "the fraction of rows that are classified correctly.",
    "average precision": "the fraction of alarms that are true, averaged over all thresholds.",
    "leak": "a column that reveals the label, and will not be available at prediction time.",
    "drift": "a gradual change in a source's readings over time.",
    "false alarm": "a false positive: a row that is wrongly assigned to a rare class.",
    "threshold": "the probability at or above which a class is decided, even if another is more probable.",
    "point": "one percentage point.",
    "silently wrong": "a simulated fault, in which a source repeats its reading from another row.",
    "fold": "one of the parts into which the rows are split. Each is predicted by a model fitted on the others.",
    "prevalence": "the proportion of each class among all rows.",
    "interval": "a range that should contain the true value as often as its percentage says.",
    "skill": "0 for a rater who guesses, and 1 for one who is never wrong.",
    "Krippendorff's alpha": "agreement on a scale from 0, for no more than chance gives, to 1.",
    "looking ahead": "smoothing: using later rows of a recording to classify an earlier one.",
    "frozen": "a source repeats one reading.",
    "unrelated": "a source's readings have nothing to do with the truth.",
    "plan": "a rule for which source to ask next in each row, and when to stop.",
}


def terms_in(findings: Iterable[str]) -> dict[str, str]:
    """Return the definition of each term in the `findings`, in order of appearance. Quoted names are ignored."""
    text = re.sub(r"(?<!\w)'[^']*'", "", " ".join(findings))
    found = {term: re.search(rf"\b{re.escape(term)}s?\b", text, re.IGNORECASE) for term in MEANINGS}
    places = {term: match.start() for term, match in found.items() if match}
    return {term: MEANINGS[term] for term in sorted(places, key=places.__getitem__)}
