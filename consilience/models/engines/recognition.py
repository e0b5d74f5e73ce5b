"""Open-set recognition: whether a row is of any class that the model knows, judged from its embeddings."""

from dataclasses import dataclass, replace

import numpy as np
import xarray as xr
from scipy.special import entr

from consilience.core.batch import Batch
from consilience.core.exponents import Exponents
from consilience.core.numerics import Booleans, Floats
from consilience.models.model import FittedModel
from consilience.models.sources.embedding import judged

_UNLIKE = "is unlike every training picture in {rows}, which may show none of the classes."


@dataclass(frozen=True)
class Recognition:
    """`known` is each row's probability of being of some class. `unlike` marks the sources that refuse each row."""

    known: Floats
    unlike: Booleans

    @property
    def refused(self) -> Booleans:
        return np.asarray(self.unlike.any(axis=1))

    def spread(self, probability: Floats) -> Floats:
        """Spread the probability of an unknown class evenly over the classes, which are on the second axis."""
        known = np.expand_dims(self.known, tuple(range(1, probability.ndim)))
        return known * probability + (1 - known) / probability.shape[1]


def recognise(model: FittedModel, batch: Batch, given: Exponents | None = None) -> Recognition | None:
    """Note the refused rows, or return None if no source can tell. A row's pictures are independent evidence.

    That evidence is tempered by any exponent below 1, whether fitted or `given`.
    """
    judges = {at: name for at, (name, source) in enumerate(model.sources.items()) if source.recognises}
    if not judges:
        return None
    odds, least = np.zeros((2, batch.rows, len(model.sources)))
    # The engine has already noted whatever else is wrong with these readings.
    quiet = replace(batch, ledger=replace(batch.ledger, notes=[]))
    for at, name in judges.items():
        if name in batch.columns:
            odds[:, at], least[:, at] = model.sources[name].recognition(quiet.readings(name))
    nu = model.trust.nu_alone[:, None]
    nu = nu if given is None else given.over(nu, list(model.sources), slice(0, batch.rows))
    known, unlike = judged(odds, least, nu.T)
    for at, name in judges.items():
        batch.ledger.note(name, _UNLIKE, unlike[:, at], 0)
    return Recognition(known, unlike)


def allowing_for_unknown(probability: Floats, model: FittedModel, batch: Batch) -> Floats:
    return probability if (found := recognise(model, batch)) is None else found.spread(probability)


def with_recognition(result: xr.Dataset, model: FittedModel, batch: Batch, given: Exponents | None) -> xr.Dataset:
    """Add `known` and `recognised` to a result, and mark the pictures that are refused as `unfamiliar`."""
    if (found := recognise(model, batch, given)) is None:
        return result
    probability = found.spread(result["probability"].to_numpy())
    return result.assign(
        probability=(("sample", "label"), probability),
        entropy=("sample", entr(probability).sum(axis=1)),
        known=("sample", found.known),
        recognised=("sample", ~found.refused),
        unfamiliar=(("sample", "source"), found.unlike | np.asarray(result.get("unfamiliar", False))),
    )
