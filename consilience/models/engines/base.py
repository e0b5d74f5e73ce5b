"""The interface between a fusion and its engine."""

from abc import ABC, abstractmethod

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.numerics import Booleans, Floats, Integers


class Engine(ABC):
    """Computes the answers of a fitted model. It holds no parameters of its own."""

    @abstractmethod
    def probabilities(self, batch: Batch, present: Booleans | None = None) -> Floats:
        """Return the fused (rows, classes) probabilities, and fill in the (sources, rows) array `present`."""

    @abstractmethod
    def infer(self, batch: Batch) -> xr.Dataset:
        """Return the probabilities with their explanation, as `Fusion.infer` describes them."""

    def ranked(self, batch: Batch, n: int) -> tuple[Floats, Integers]:
        """Return the probabilities, and the positions of each row's `n` best classes."""
        probability = self.probabilities(batch)
        best = probability.argmax(axis=1)[:, None] if n == 1 else np.argsort(-probability, axis=1, kind="stable")[:, :n]
        return probability, best

    def marginals(self, batch: Batch) -> dict[int, Floats]:
        """Return the posterior of each node of a declared network that is neither the class nor a source."""
        return {}
