"""The modelling constants, each with its reason. They shape learning only: a fitted model holds its own numbers."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    # Classes and held-out rows
    folds: int = 5
    #: A class that a source names but no label shows counts as this many rows, so that it stays possible.
    unseen_class_rows: float = 0.5
    #: With this many rows a class, the classes' shares are taken as they are. With fewer labels than half of it, the
    #: labels may have missed a class, and rows without one count in full.
    ample_rows: int = 20
    #: The kept rows hold about this many (row, source, class) cells, within these bounds, which bounds learning's time.
    kept_cells: int = 1_500_000
    kept_rows: tuple[int, int] = (500, 10_000)

    #: Rows that agree in every reading are copies, and are merged, if at least this share of the rows
    #: differ and at least this share of the repeats have one label. Otherwise they agree by chance.
    distinct_share: float = 0.1
    copied_label_share: float = 0.95
    #: A value that would be in none of the labels with less than this chance, were it a class, is an abstention.
    abstention_chance: float = 0.01

    # Sensor models
    #: A source whose values are some of the classes is a rule if it is right by this many standard errors over chance.
    rule_errors: float = 3.0
    #: A measurement has as many levels as the square root of its labelled rows, within these bounds. A confidence has
    #: fewer, since each answer splits them again.
    levels: tuple[int, int] = (10, 64)
    confidence_rows: int = 50
    most_confidence_levels: int = 12
    #: A reading is unfamiliar if its fields lie a whole span beyond the training range, and this many times as far as
    #: this share of the training rows lie beyond the rest.
    familiar_margin: float = 3.0
    familiar_share: float = 0.999

    # Tables
    #: A class's bell starts from this many rows of the pooled shares, and keeps this share of them to have tails.
    bell_rows: float = 1.0
    bell_floor: float = 0.01
    #: A fault rate is read from the least likely cells that would hold this share of unrelated reports, and from any
    #: cell within this many standard errors of their rate.
    unlikely_share: float = 0.1
    same_rate_errors: float = 2.5

    # One classifier alone
    #: The fault rate expected before any row is seen, and how many rows that expectation counts as.
    usual_fault_rate: float = 0.02
    usual_fault_rows: int = 10
    #: A probability of exactly 0 is raised by at most this much, shared among the classes.
    floor: float = 0.01
    #: The priors' standard deviations, on the log or logit scale.
    alone_sharpness: float = 0.5
    alone_bias: float = 0.3
    alone_fault_rate: float = 1.5
    #: Scores may be far from probabilities, as a detector's or a reweighted classifier's are. Priors this much wider
    #: are used if they fit better by twice what the Bayesian information criterion asks.
    far_off: float = 10.0
    #: Votes are mislabelled if renaming them gains this much accuracy on other rows, and this many standard errors.
    renaming_gain: float = 0.1
    renaming_errors: float = 3.0

    # All sources together
    #: The priors' standard deviations, for each source by itself and for all in common. Sources move freely together
    #: but little apart: they drift, and fine differences between them are the first thing to go stale.
    sharpness: tuple[float, float] = (0.15, 1.0)
    allowance: tuple[float, float] = (0.25, 1.5)
    nu: tuple[float, float] = (0.2, 1.0)
    rescaling: float = 0.3
    #: A source with a table has no sharpness or shift of its own, so its exponent may move further from the others.
    table_nu: float = 0.6
    #: That of the class shift is shared among the classifiers, since their shifts add up. One that has changed, or
    #: mistakes one class for another, gets the strong one to itself.
    class_shift: float = 5.0
    strong_class_shift: float = 2.5
    #: The class shift is left out where it would have more unknowns than this.
    most_shift_unknowns: int = 200_000
    #: A correlation of errors counts if it is this many standard errors above 0. Each source keeps its closest few, so
    #: that the exponents cost no more than the messages. What was too weak to see is taken to add up to the last.
    overlap_errors: float = 2.5
    closest_sources: int = 16
    unseen_overlap: float = 0.2

    # Simulated failures
    robustness: float = 0.5
    #: Few rows are copied until there are this many, within these bounds, so that the luck of the draw matters little.
    simulated_rows: int = 4000
    simulated_copies: tuple[int, int] = (2, 20)
    #: The weight of rows with sources left out, from which the exponents for few sources are learned.
    dropout_share: float = 0.1
    #: The share of a classifier's failures in which it is wholly certain of the other row's class.
    certain_share: float = 0.2
    #: Failures make some rows hopeless. With this leniency the fit gives up on those, and does not hedge on all.
    leniency: float = 0.25

    # The joint term
    #: It is tried only with this many labelled rows, and with no more sources times classes than this.
    joint_rows: int = 300
    most_joint_inputs: int = 1000
    #: The hidden layers; Adam's rate, weight decay and most steps; and the share of each step in the running mean.
    joint_widths: tuple[int, ...] = (48, 32)
    joint_rate: float = 0.015
    joint_decay: float = 0.4
    joint_steps: int = 3000
    joint_averaging: float = 0.02
    #: The weight of rows with one wrong source, against 1 for sound rows, for each unit of `robustness`.
    joint_failures: float = 0.6
    #: It must win by this many standard errors, fewer than `clear_gain` since the networks do better together than in
    #: their trials. It must also take this share of the prior's entropy off the loss, to be worth its risk under drift.
    joint_errors: float = 1.5
    joint_worth: float = 0.01
    #: Before the last fold, the bar is this many standard errors lower for each fold still to come.
    joint_leeway: float = 0.5

    # Checks
    #: A part that is optional, or a fall back, must win on held-out rows by this many standard errors.
    clear_gain: float = 2.0
    #: If one source beats the fusion, `robustness` is first multiplied by this.
    fallback_robustness: float = 0.1
    #: With fewer rows, a good source may well be right on all of them, or show no clear gain.
    telling_rows: int = 50
    #: The share of training rows in which `suspect` may name a source, which leaves room for new rows to differ.
    false_alarms: float = 0.035

    # Change
    #: New rows show a change if their loss is above the old rows' by this many standard errors, and this many nats.
    change_errors: float = 3.0
    change_nats: float = 0.1
    #: Fewer rows than this show nothing, since people pick out the odd ones. Nor does a batch of which this share are
    #: mistakes, unless they are worse than the usual mistakes.
    change_rows: int = 20
    corrections_share: float = 0.75
    #: After a change, the old rows of a class count as this many.
    stale_rows: float = 1.0
    #: A source is failing if at least this share of its reports have gone bad, and that is this many standard errors.
    failing_share: float = 0.1
    failing_errors: float = 3.0

    # Time
    #: Whole recordings are held out if there are this many, and if no more than the last share of the rows lie in a
    #: recording that has the middle share of all rows of their class.
    fewest_recordings: int = 3
    most_held_out: float = 0.75
    untaught_share: float = 0.05
    #: Held-out recordings are cut to this length, which bounds the turns of learning's loops.
    lane_rows: int = 128
    #: The novelties that are tried, and what holds when there are too few labels to try any.
    novelties: tuple[float, ...] = (0.15, 0.3, 0.45, 0.6, 0.8, 1.0)
    usual_novelty: float = 0.5
    usual_reliance: float = 0.5
    #: A new recording may have lasting errors unlike any of the n held out. So a row's own posterior keeps 1 / n of
    #: the answer, within these bounds, and the chain can never take more than the rest from the true class.
    own_share: tuple[float, float] = (0.05, 1 / 3)
    #: Time must lower the held-out loss by this many standard errors, and cost no more than this much accuracy.
    time_gain: float = 1.0
    accuracy_to_spare: float = 0.002
    #: The chance in each step that a source turns unrelated, that it freezes, and that a failed one recovers. Freezing
    #: is taken to be rare, since a steady source looks a little like it all the time.
    failure_rate: float = 0.002
    freezing_rate: float = 0.0001
    recovery_rate: float = 0.02
    #: A source whose chance of being sound is below the first is left out. Above the second, which is just under the
    #: chance that these rates give before any evidence, it counts in full.
    soundness: tuple[float, float] = (0.1, 0.9)
    #: No change of report is taken to be more surprising than one in ten, or one false jump could carry the class.
    most_steadiness: float = 0.9
    #: The suspicions that are tried, the weight of rows with simulated failures, and the price of a wrong verdict.
    suspicions: tuple[float, ...] = (0.0, 0.15, 0.3, 0.5, 0.75, 1.0)
    replayed_share: float = 0.5
    false_alarm_nats: float = 0.3
    missed_failure_nats: float = 0.05
    #: The odds that a run of equal readings ends are expected to fall by this each time its length doubles, and that
    #: expectation counts as this many rows.
    run_ageing: float = 0.62
    run_rows: float = 2.0
    #: A lone run in training is a failure if it is this many times as long as all but a hundredth of the source's runs.
    frozen_run: float = 10.0

    # Belief functions
    #: The standard deviation of the logarithm of the masses' sharpness, and how much more their ranking counts than
    #: their probabilities.
    mass_sharpness: float = 0.5
    ranking_weight: float = 8.0


CONSTANTS = Constants()
