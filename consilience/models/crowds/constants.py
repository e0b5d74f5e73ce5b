"""The constants of learning from agreement, each with its reason."""

#: A rater's hit rate for a class is drawn towards the typical one by this many answers, and their skill by this many.
LIKENESS = 10.0
SKILL_ANSWERS = 10.0
#: Which wrong class a rater picks is drawn towards the typical choice by this many errors for each class. With fewer,
#: one error among many classes would make itself look likely.
ERRORS_A_CLASS = 4.0
#: Before any answer, raters are expected to be right and wrong this often. That is what names the classes.
USUAL_HITS = (3.0, 1.0)
#: The tables absorb part of what raters share, so held-out answers show too little of it. In simulated crowds with
#: hard items, the correlation that suited the true class best was 1.4 to 2.4 times the one that suited those answers.
UNSEEN_SHARING = 2.0
#: A correlation must predict the answers better by this many nats, so that chance alone seldom suggests one.
SHARING_GAIN = 3.0
#: In the tables that answer, the majority's verdict on an item takes the place of at most this many of its answers.
#: It guards against a few raters who carry an item by erring alike, which many answers make less likely.
MAJORITY_ANSWERS = 7.0
#: A rater's second answer to an item is expected to repeat this share of the first, a guess worth this many pairs.
USUAL_REPETITION, REPETITION_PAIRS = 0.5, 4.0
#: A rater who names only one class is a rule, if that would happen by luck less often than this.
RULE_LUCK = 1e-3
