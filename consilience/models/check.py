"""`cross_check`, which compares a model's answers with those of pgmpy."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.aliases import ExponentsLike, RowValues, SourceData, Times
from consilience.core.batch import Batch
from consilience.core.exponents import Exponents
from consilience.core.numerics import Booleans, Floats
from consilience.core.readings import Ledger
from consilience.inference.check import check_graph
from consilience.inference.graph import Graph
from consilience.inference.tempering import Normalisation
from consilience.models.bayes import BayesFusion
from consilience.models.model import CLASS_NODE
from consilience.models.number import NumberFusion, values_of
from consilience.models.numbers.check import hypothesis_errors
from consilience.models.reference.rows import PlainRow, message_network
from consilience.models.time.check import plain_probabilities
from consilience.models.time.engine import TimeEngine, require_fitted_exponents


def cross_check(
    model: BayesFusion | NumberFusion | Graph,
    X: SourceData,
    nu: "ExponentsLike | None" = None,
    *,
    normalise: Normalisation | None = None,
    smoothing: float = 0.0,
    sequences: "RowValues | None" = None,
    times: "Times | None" = None,
    look_ahead: bool = True,
) -> xr.Dataset:
    """Recompute a model's answers with pgmpy, one row at a time, and return the differences.

    pgmpy takes milliseconds for each query, so pass only a sample of a long batch. What is compared depends on the
    model:

    - `Graph`: the posterior and the forward message of every node, and the log-likelihood.
    - `BayesFusion`: `probability`, `fault` and `log_likelihood` from `infer`, and the results of `impute` and
      `marginals`. The check starts from the readings, or from a classifier's raw output. A recording of up to 50 rows
      is unrolled, and its `probability` is checked given the sources' health.
    - `NumberFusion`: the mean, variance and Gaussian log-likelihood under each fault hypothesis, against a
      `LinearGaussianBayesianNetwork`.

    Parameters
    ----------
    model : BayesFusion, NumberFusion or Graph
        A fitted fusion, or the result of `compile`.
    X : SourceData
        The readings, or a graph's evidence.
    nu : ExponentsLike, optional
        Tempering exponents to use instead of the fitted ones, as in `infer`.
    normalise : {"rest", "all"}, optional
        How to rescale the exponents, as in `infer`.
    smoothing : float, default 0
        For a graph only: the probability that an observed state is wrong, as in `Graph.infer`.
    sequences, times : array-like of shape (rows,), optional
        Each row's recording and time stamp. With either, the rows are fused over time.
    look_ahead : bool, default True
        Over time, whether later rows inform earlier ones.

    Returns
    -------
    xarray.Dataset
        `max_error` is the largest absolute difference. Above about 1e-10, something is wrong. `posterior_error`,
        `forward_error` and `fault_error` (sample, node) and `log_likelihood_error` (sample) locate it; a `NumberFusion`
        has `mean_error`, `variance_error` and `log_likelihood_error`. `checked` (sample) is False where a row's
        probability underflows in pgmpy. Such rows are left out of `max_error`, with a warning.

    Examples
    --------
    >>> import consilience as cs
    >>> X = {"height": [17, 19, 18, 25, 27, 26], "ranger": ["elm", "elm", "oak", "oak", "oak", "oak"]}
    >>> fusion = cs.BayesFusion().fit(X, ["elm"] * 3 + ["oak"] * 3)
    >>> bool(cs.cross_check(fusion, {"height": [26], "ranger": ["elm"]})["max_error"] < 1e-10)
    True
    """
    over_time = sequences is not None or times is not None
    if isinstance(model, Graph):
        if over_time:
            raise ValueError("A graph answers row by row. Leave out sequences and times.")
        return check_graph(model, X, nu, normalise, smoothing)
    if isinstance(model, NumberFusion):
        if over_time or smoothing or nu is not None or normalise is not None:
            raise ValueError("A NumberFusion has no exponents, smoothing or time. Give cross_check only X.")
        with model._read(X) as batch:
            errors = hypothesis_errors(model.model_, values_of(batch, model.sources_, slice(0, batch.rows)))
        return _differences(errors, model.sources_, np.ones(batch.rows, dtype=bool), batch).drop_vars("node")
    if not isinstance(model, BayesFusion):
        raise TypeError(
            f"cross_check takes a BayesFusion, a NumberFusion or the graph from compile, not a {type(model).__name__}."
        )
    if smoothing:
        raise ValueError("A fusion's smoothing is set on its sources, as in Category(smoothing=1e-5).")
    with model._read(X) as batch:
        # The reference reads the same rows again, so its warnings would be duplicates.
        quiet = replace(batch, ledger=Ledger("Source", batch.ledger.index, quiet=True))
        if not over_time:
            return _check_rows(model, batch, quiet, nu, normalise)
        require_fitted_exponents(nu, normalise)
        theirs = plain_probabilities(TimeEngine.of(model._engine, quiet, sequences, times, look_ahead), quiet)
        ours = model.predict_proba(batch, sequences=sequences, times=times, look_ahead=look_ahead)
    errors = {"posterior_error": np.abs(ours - theirs).max(axis=1, keepdims=True)}
    return _differences(errors, [CLASS_NODE], np.ones(batch.rows, dtype=bool), batch)


def _check_rows(
    fusion: BayesFusion, batch: Batch, quiet: Batch, nu: Any, normalise: Normalisation | None
) -> xr.Dataset:
    model = fusion.model_
    names = list(fusion.sources_)
    result = fusion.infer(batch, nu, normalise=normalise)
    imputed = fusion.impute(quiet, nu, normalise=normalise)
    given = Exponents(nu, names, batch, "source").over(
        np.full((len(names), batch.rows), np.nan), names, slice(0, batch.rows)
    )
    # `marginals` takes no exponents.
    marginals = fusion.marginals(quiet) if model.hidden and nu is None and normalise is None else xr.Dataset()
    others = [name for name in marginals if not (model.hierarchy and name in model.hierarchy.levels)]
    network = message_network(model)
    posterior, forward, fault = np.zeros((3, batch.rows, 1 + len(names) + len(others)))
    likelihood, checked = np.zeros(batch.rows), np.ones(batch.rows, dtype=bool)
    for row, ours in enumerate(result["log_likelihood"].to_numpy()):
        plain = PlainRow(model, network, quiet, row, given[:, row], normalise, np.ones(len(names)))
        checked[row] = not plain.underflows(ours)
        if not checked[row]:
            continue
        theirs = plain.log_likelihood()
        likelihood[row] = 0 if ours == theirs else abs(ours - theirs)
        posterior[row, 0] = abs(result["probability"].values[row] - plain.allowing_for_unknown(plain.posterior())).max()
        for at, node in enumerate(others if ours > -np.inf else (), start=1 + len(names)):
            posterior[row, at] = abs(marginals[node].values[row] - plain.marginal(node)).max()
        for at, name in enumerate(names):
            predicted, at_fault = plain.forward_and_fault(at)
            # pgmpy returns NaN where the other sources rule out every class, or this source's report.
            if not np.isnan(predicted).any():
                forward[row, 1 + at] = abs(imputed[name].values[row] - predicted).max()
            if not np.isnan(at_fault):
                fault[row, 1 + at] = abs(result["fault"].values[row, at] - at_fault)
    if not checked.all():
        batch.ledger.remarks.append(f"{(~checked).sum()} rows are too improbable for pgmpy to compute; see `checked`.")
    errors = {"posterior_error": posterior, "forward_error": forward, "fault_error": fault}
    nodes = [model.network.names[node] for node in (0, *model.leaves)] + others
    return _differences(errors | {"log_likelihood_error": likelihood}, nodes, checked, batch)


def _differences(errors: dict[str, Floats], nodes: list[Any], checked: Booleans, batch: Batch) -> xr.Dataset:
    """Collect the errors in a Dataset. An error of NaN counts as infinite."""
    variables: dict[str, Any] = {name: (("sample", "node")[: error.ndim], error) for name, error in errors.items()}
    result = xr.Dataset(variables, {"node": nodes}).fillna(np.inf).where(xr.DataArray(checked, dims="sample"))
    worst = max(result[name].values[checked].max() for name in errors) if checked.any() else np.nan
    return result.assign(max_error=worst, checked=("sample", checked)).assign_coords(batch.coordinate())
