"""The constants of the rater model, each with its reason."""

#: Prior strengths, in pseudo-answers. The first shrinks a rater's hit rate for one class towards the rate that their
#: overall skill predicts. The second shrinks that skill towards the typical rater's.
LIKENESS = 10.0
SKILL_ANSWERS = 10.0
#: The distribution of a rater's errors is shrunk towards the typical one by this many pseudo-errors per class. With
#: fewer, a single error among many classes would be overfitted.
ERRORS_A_CLASS = 4.0
#: The prior counts of right and wrong answers. Favouring right answers prevents label switching.
USUAL_HITS = (3.0, 1.0)
#: The fitted correlation of errors is multiplied by this, because the confusion matrices absorb part of it. In
#: simulated crowds with hard items, the correlation that predicted the true class best was 1.4 to 2.4 times the one
#: that predicted held-out answers best.
UNSEEN_SHARING = 2.0
#: A nonzero correlation must raise the held-out log likelihood by this many nats, which chance seldom does.
SHARING_GAIN = 3.0
#: In the confusion matrices that predict, the majority vote replaces at most this many of an item's answers. It guards
#: against a few raters who decide an item by making the same error, which is unlikely among many answers.
MAJORITY_ANSWERS = 7.0
#: The prior correlation between one rater's repeated answers to an item, and its strength in pairs of answers.
USUAL_REPETITION, REPETITION_PAIRS = 0.5, 4.0
#: A rater who gives only one class is treated as a labelling rule if the probability of that is below this.
RULE_LUCK = 1e-3
