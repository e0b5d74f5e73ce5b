"""The coverage of the raters' 90% credible intervals, on crowds drawn from `RaterModel`."""

import numpy as np
import pandas as pd
import pyro
from reporting import mean_and_error, table

import consilience as cs

# Items, raters, answers per item, classes and trials.
SIMULATED = [(300, 5, 5, 2, 30), (400, 40, 4, 3, 10)]


def true_rates(confusion, prevalence):
    """Return the rates that (raters, classes, answers) confusion matrices imply."""
    sensitivity = np.diagonal(confusion, axis1=1, axis2=2)
    false_positives = np.einsum("k,rka->ra", prevalence, confusion) - prevalence * sensitivity
    return {"prevalence": prevalence, "sensitivity": sensitivity, "specificity": 1 - false_positives / (1 - prevalence)}


def coverage(items, raters, each, classes, seed):
    """Draw a crowd from the Pyro model, and return the coverage of the 90% intervals for each rate."""
    rng, item = np.random.default_rng(seed), np.repeat(np.arange(items), each)
    rater = np.concatenate([rng.choice(raters, each, replace=False) for _ in range(items)])
    pyro.set_rng_seed(seed)
    drawn = {name: value.numpy() for name, value in cs.RaterModel(item, rater, classes)().items()}
    answers = pd.DataFrame({"item": item, "rater": rater, "answer": drawn["answer"]})
    fusion = cs.BayesFusion().fit(answers)
    bounds = fusion.intervals(fusion.posterior(answers)).sortby("rater")
    truth = true_rates(drawn["confusion"], drawn["prevalence"])
    lower, upper = bounds.sel(bound="lower"), bounds.sel(bound="upper")
    return {name: float(((lower[name] <= truth[name]) & (truth[name] <= upper[name])).mean()) for name in truth}


def tables(data):
    # Validating every distribution takes much of the time, and changes no draw.
    pyro.enable_validation(False)
    rows = {}
    for *design, trials in SIMULATED:
        name = "{} items, {} raters, {} answers per item, {} classes".format(*design)
        rows[name] = mean_and_error([coverage(*design, seed) for seed in range(trials)])
    yield "crowd intervals", table(rows, "")
