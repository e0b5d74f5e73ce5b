"""The public check against pgmpy."""

import warnings
from typing import Any

import xarray as xr

from consilience.inference.check import check_graph, compare
from consilience.inference.graph import Graph
from consilience.inference.tempering import Normalisation
from consilience.models.bayes import BayesFusion
from consilience.models.bridges.unrolled_check import check_recordings
from consilience.models.engines.bayes import BayesEngine, Tempering
from consilience.models.engines.over_time import TimeEngine, require_fitted_exponents
from consilience.models.model import CLASS_NODE


def cross_check(
    model: BayesFusion | Graph,
    X: Any,
    nu: Any = None,
    *,
    normalise: Normalisation | None = None,
    smoothing: float = 0.0,
    sequences: Any = None,
    times: Any = None,
    look_ahead: bool = True,
) -> xr.Dataset:
    """Put the same questions to pgmpy's VariableElimination, and return the differences.

    The arguments are those of the model's `infer`. For a graph, the questions are the posterior and the forward message
    of every node; for a fusion, the class posterior and the forward message of every source. Both include the
    log-likelihood. pgmpy takes milliseconds for each question, so give it a sample of a long batch.
    Recordings of up to 50 rows are unrolled, and checked for the class posterior, given the sources' health.

    Returns
    -------
    Dataset
        `max_error` is the largest absolute difference; above about 1e-10, something is wrong. `posterior_error` and
        `forward_error` (sample, node) and `log_likelihood_error` (sample) say where. `checked` is False in a row
        whose probability is too small for pgmpy's floats. Such rows are left out of `max_error`, with a warning.
    """
    over_time = sequences is not None or times is not None
    if isinstance(model, Graph):
        if over_time:
            raise ValueError("A graph answers row by row. Leave out sequences and times.")
        return check_graph(model, X, nu, normalise, smoothing)
    if not isinstance(model, BayesFusion):
        raise TypeError(f"cross_check takes a BayesFusion or the graph from compile, not a {type(model).__name__}.")
    if smoothing:
        raise ValueError("A fusion's smoothing is set on its sources, as in Category(smoothing=1e-5).")
    if over_time:
        require_fitted_exponents(nu, normalise)
        batch = model.model_.read(X)
        return check_recordings(TimeEngine.of(BayesEngine(model.model_), batch, sequences, times, look_ahead), batch)
    result = model.infer(X, nu, normalise=normalise)
    with warnings.catch_warnings():
        # Whatever there is to say about these rows, infer has said.
        warnings.simplefilter("ignore", UserWarning)
        # Unlike `impute`, a forward message in the network hears the joint term too.
        imputed = BayesEngine(model.model_).impute(model.model_.read(X), Tempering(nu, normalise))
        given = model.evidence(X, nu, normalise=normalise)
    forwards = {leaf: imputed[name].to_numpy() for leaf, name in zip(given.evidence, model.sources_, strict=False)}
    # The network knows only its classes, so the chance of none of them is taken out again.
    known = result.get("known", 1)
    posteriors = {CLASS_NODE: ((result["probability"] - (1 - known) / result.sizes["label"]) / known).to_numpy()}
    return compare(model.graph_, given.evidence, given.nu, posteriors, forwards, result["log_likelihood"])
