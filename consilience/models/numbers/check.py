"""Check each fault hypothesis of a row against pgmpy's `LinearGaussianBayesianNetwork`."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import multivariate_normal

from consilience.core.numerics import Floats
from consilience.inference.student import RULED_OUT, log_density
from consilience.models.numbers.model import NumberModel

# pgmpy rounds covariances to eight decimals, so values are scaled up by this factor first.
_UNIT = 1e4


def _network(covariance: Floats) -> Any:
    """Factorise a centred Gaussian: each node, named by its position, is a regression on all earlier ones."""
    from pgmpy.factors.continuous import LinearGaussianCPD
    from pgmpy.models import LinearGaussianBayesianNetwork

    network = LinearGaussianBayesianNetwork([(a, b) for b in range(len(covariance)) for a in range(b)])
    for node in range(len(covariance)):
        slopes = np.linalg.solve(covariance[:node, :node], covariance[:node, node])
        deviation = np.sqrt(covariance[node, node] - slopes @ covariance[:node, node])
        network.add_cpds(LinearGaussianCPD(node, [0, *slopes], deviation * _UNIT, list(range(node))))
    return network


def hypothesis_errors(model: NumberModel, values: Floats) -> dict[str, Floats]:
    """Return each row's largest error, over its hypotheses, in the number's mean and variance and in the log density.

    The comparison uses Gaussian tails and standardised units. The error of a log density beyond ±1 is relative.
    """
    sources, covariances = model.sources, model.covariances
    count = len(sources.names)
    variance = model.weights @ covariances + model.noise
    network = _network(np.block([[sources.scatter, covariances[:, None]], [covariances, variance]]))
    # All earlier nodes are parents, so there is only one topological order.
    joint = network.to_joint_gaussian()[1] / _UNIT**2
    readings, present, _ = sources.standardised(values)
    found = sources.hypotheses(readings, present, covariances[:, None])
    forms = found.forms
    determinants = forms.log_determinant + np.linalg.slogdet(sources.scatter)[1]
    densities = log_density(forms.distance, determinants, forms.columns, np.inf, count)
    errors = np.zeros((len(values), 3))
    for row, hypothesis in np.argwhere((found.log_weight > RULED_OUT) & (forms.columns > 0)):
        turn, source = divmod(hypothesis, 1 + count)
        kept = np.flatnonzero(present[row] & ~found.left_out[turn][row] & (np.arange(count) != source - 1))
        given = pd.DataFrame([readings[row, kept] * _UNIT], columns=kept.tolist())
        nodes, means, scatter = network.predict_probability(given)
        at = nodes.index(count)
        density = multivariate_normal.logpdf(readings[row, kept], cov=joint[np.ix_(kept, kept)])
        differences = (
            forms.cross[row, hypothesis, 0] - means[0, at] / _UNIT,
            variance - forms.norm[row, hypothesis, 0] - scatter[at, at] / _UNIT**2,
            (densities[row, hypothesis] - density) / max(abs(density), 1),
        )
        errors[row] = np.maximum(errors[row], np.abs(differences))
    return dict(zip(("mean_error", "variance_error", "log_likelihood_error"), errors.T, strict=True))
