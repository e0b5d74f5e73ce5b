"""What every fusion shares: its sources, its input, and scikit-learn's conventions."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError

from consilience.core.arguments import read_weights
from consilience.core.batch import Batch
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.wording import listing, require_count, show
from consilience.models.classes import table_priors
from consilience.models.fitting import fit_sources
from consilience.models.inputs import all_readings, read_sources
from consilience.models.provenance import first_difference, recorded_reader
from consilience.models.result import labels_variable
from consilience.models.settings import class_mix
from consilience.models.sources.base import Source
from consilience.models.sources.scores import Scores
from consilience.models.training import (
    Training,
    encode_labels,
    mix_of,
    read_groups,
    read_labels,
)
from consilience.models.trust import conformal, diagnosis
from consilience.models.trust.experience import Experience, Priors, remember
from consilience.models.trust.learning import Settings
from consilience.models.trust.memory import Memory, sample_size
from consilience.models.trust.model import Trust
from consilience.models.trust.sample import Replay, Sample

# A source that is related to the class in fewer of its reports than this says too little to be contradicted.
_WORTH_DISPUTING = 0.05
_FLAWLESS = (
    "is right on every training row. If its model was trained on these rows, it will be trusted too much: give "
    "held-out scores, such as those of cross_val_predict, or declare it as Features(classifier)."
)


def _remember(reports: list[Array], priors: Priors, training: Training, settings: Settings) -> tuple[Memory, Floats]:
    folds, nu = training.fold_numbers(np.arange(len(training.labels))), np.nan_to_num(settings.nu, nan=1.0)
    return remember(reports, priors, training.labels, training.weights, folds, training.mix, nu)


class Fusion(ClassifierMixin, BaseEstimator, ABC):
    """A classifier over named sources. An engine adds how their reports are combined."""

    sources: Mapping[str, Source] | None
    prior: Any
    calibrate: bool
    random_state: Any
    #: How the command line read the training table, if it made this model.
    table_: dict[str, Any]
    #: The image reader whose table this model was fitted on, if any, with its settings and detectors.
    reader_: dict[str, Any] | None = None
    _experience: Experience

    @abstractmethod
    def _settings(self, names: list[str], seed: int) -> Settings:
        """Check the settings, and say what is to be learned of the sources."""

    @abstractmethod
    def _build(
        self, experience: Experience, sources: dict[str, Source], classes: Array, prior: Floats, rows: Memory
    ) -> None:
        """Set the engine up from what was learned. `rows` are all the training rows at hand, not just a sample."""

    @abstractmethod
    def _probabilities(self, batch: Batch, present: Booleans | None = None) -> Floats:
        """Return the fused (rows, classes) probabilities, and fill in the (sources, rows) array `present`."""

    @abstractmethod
    def _replayed(self, replay: Replay, present: Booleans) -> Floats:
        """Return the fused probabilities of remembered rows, from the sources that are `present`."""

    @property
    def _trust(self) -> Trust:
        """The trust that the engine applies."""
        return self._experience.trust

    def _check(self, sources: int, classes: Array) -> None:
        """Refuse settings that cannot work at this size. This is called before any classifier is trained."""

    @abstractmethod
    def infer(self, X: Any) -> xr.Dataset:
        """Fuse each row, and explain the answer."""

    def _ranked(self, batch: Batch, n: int) -> tuple[Floats, Integers]:
        """Return the probabilities, and the positions of each row's `n` best classes."""
        probability = self._probabilities(batch)
        best = probability.argmax(axis=1)[:, None] if n == 1 else np.argsort(-probability, axis=1, kind="stable")[:, :n]
        return probability, best

    def fit(self, X: Any, y: Any = None, *, groups: Any = None, sample_weight: Any = None) -> Self:
        """Fit the sources, and learn how far to trust each.

        Rows whose label is None or NaN, or all rows if there is no `y`, teach through the sources' agreement.
        Rows of one of the `groups`, such as a batch, site or subject, are always held out together.
        """
        return self._fit(X, y, groups, sample_weight, None)

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        *,
        forget: float | Literal["auto"] = "auto",
        groups: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Learn trust and tables again, with more labelled rows. Classifiers and quantisers stay as they are.

        Parameters
        ----------
        classes : sequence, optional
            All the classes, for a first call whose rows may not show them all.
        forget : "auto" or float
            The share of their weight that the earlier rows lose, from 0 to 1. "auto" keeps them whole, unless the
            fusion does clearly worse on the new rows; the earlier rows of those classes are then nearly forgotten.
        """
        if forget != "auto" and not (isinstance(forget, Real) and 0 <= forget <= 1):
            raise ValueError(f"forget is {show(forget)}. Give 'auto', or a share from 0 to 1.")
        if "sources_" not in vars(self):
            return self._fit(X, y, groups, sample_weight, classes)
        if classes is not None and not set(classes) <= set(self.classes_.tolist()):
            raise ValueError(
                f"classes are {listing(classes)}, but were {listing(self.classes_)}. To add one, call fit."
            )
        old, new = self._experience, self._new_rows(X, y, groups, sample_weight)
        valid = old.still_valid(new)
        keep = valid if isinstance(forget, str) else np.full(len(valid), 1.0 - forget)
        changed = old.settings.changed or bool(((valid < 1) & (keep < 1)).any())
        settings = replace(self._settings(list(self.sources_), old.settings.seed), changed=changed)
        self._learn(
            old.memory.faded(keep) + new, old.priors, settings, old.expected_faults, self.sources_, self.classes_
        )
        return self

    def predict_proba(self, X: Any) -> Floats:
        """Return the probability of each of `classes_` in each row."""
        return self._probabilities(self._read(X))

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row."""
        best = self._ranked(self._read(X), 1)[1][:, 0]
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the labelled rows. As in `fit`, a labelled `y` is aligned by index."""
        batch = self._read(X)
        labels = read_labels(y, batch)
        known = labels.present()
        right = self.classes_[self._ranked(batch, 1)[1][known, 0]].astype(object) == labels.values[known]
        return float(np.average(right, weights=read_weights(sample_weight, batch)[known]))

    def top(self, X: Any, n: int = 5) -> xr.Dataset:
        """Return the `n` most probable classes: `label` and `probability`, over `sample` and `rank` (from 1)."""
        require_count(n, "n")
        batch = self._read(X)
        probability, order = self._ranked(batch, n)
        variables = {
            "label": labels_variable(("sample", "rank"), self.classes_[order]),
            "probability": (("sample", "rank"), np.take_along_axis(probability, order, axis=1)),
        }
        return xr.Dataset(variables, {"rank": 1 + np.arange(order.shape[1])}).assign_coords(batch.coordinate())

    def suspect(self, result: xr.Dataset) -> xr.DataArray:
        """Name the source that the others contradict in each row of a `result`, or None.

        A weak source has a high `fault` even when it agrees. So the suspect is the one whose `fault` has risen furthest
        from its usual value towards 1, if it is more than halfway there.
        """
        self._require_fitted()
        sound = (1 - self._trust.fault_rate) * (1 - self._trust.allowance)
        fault = result["fault"].transpose(..., "source")
        doubt = np.where(sound > _WORTH_DISPUTING, 1 - (1 - fault.to_numpy()) / np.where(sound > 0, sound, 1), 0)
        names = np.array([*self.sources_, None])[np.where(doubt.max(axis=-1) > 0.5, doubt.argmax(axis=-1), -1), ...]
        layout = fault.isel(source=0, drop=True)
        return xr.Dataset({"suspect": labels_variable(tuple(map(str, layout.dims)), names)}, layout.coords)["suspect"]

    def source_probabilities(self, X: Any) -> xr.DataArray:
        """Return what each source says by itself, before any calibration, over `sample`, `source` and `label`."""
        batch = self._read(X)
        sample = self._reported(batch)
        values = np.where(sample.present[..., None], sample.probabilities, np.nan).swapaxes(0, 1)
        coordinates = {"source": list(self.sources_), "label": self.classes_}
        return xr.DataArray(values, coordinates, ("sample", "source", "label")).assign_coords(batch.coordinate())

    def summary(self, X: Any = None) -> xr.Dataset:
        """Describe each source. With new rows `X`, which need no labels, also say which has begun to fail.

        Returns
        -------
        Dataset over `source`
            `kind`; the training `rows` in which it reported; its held-out `accuracy`; `nu`, with all sources present;
            `fault_rate`, as real rows show it; the `allowance` for further failure; and `gain`, the rise in held-out
            log loss without it, which is near 0 for a source that is useless or that others repeat.
            With `X`, also: the share of rows in which it is `missing`; `new_faults`, the share of its reports that
            have become unrelated to the class since training; and whether that is enough to call it `failing`.
        """
        self._require_fitted()
        experience, sample = self._experience, self._experience.sample()
        variables = {
            "kind": [type(source).__name__ for source in self.sources_.values()],
            "rows": experience.memory.rows_seen,
            **diagnosis.merits(sample, experience.trust),
            "nu": self._trust.nu_all,
            "fault_rate": self._trust.fault_rate,
            "allowance": self._trust.allowance,
        }
        if X is not None:
            variables |= diagnosis.changes(sample, self._unlabelled(self._read(X)), experience.trust)
        return xr.Dataset({k: ("source", np.array(v)) for k, v in variables.items()}, {"source": list(self.sources_)})

    def predict_set(self, X: Any, coverage: float = 0.95) -> xr.DataArray:
        """Mark, over `sample` and `label`, a set of classes that holds the true one in the share `coverage` of rows.

        These are conformal sets, calibrated on held-out training rows with the same sources missing. The promise is
        an average over rows like the training rows. The first call takes a few times as long as learning trust did.
        """
        if not (isinstance(coverage, Real) and 0 < coverage < 1):
            raise ValueError(f"coverage is {show(coverage)}. Give a share between 0 and 1, such as 0.95.")
        batch = self._read(X)
        if not (self._experience.memory.labels >= 0).any():
            raise ValueError(
                "predict_set calibrates on labelled rows, and this fusion has none. Use partial_fit(X, y)."
            )
        present = np.empty((len(self.sources_), batch.rows), dtype=bool)
        probability = self._probabilities(batch, present)
        least = conformal.thresholds(self._experience, self.prior_, present, coverage, self._replayed)
        chosen = probability >= np.minimum(least, probability.max(axis=1))[:, None]
        return xr.DataArray(chosen, {"label": self.classes_}, ("sample", "label")).assign_coords(batch.coordinate())

    def require_reader(self, identity: Mapping[str, Any] | None) -> None:
        """Refuse the `identity` of another image reader than `reader_`, whose numbers would mean other things."""
        if self.reader_ and identity and (difference := first_difference(self.reader_, identity)):
            raise ValueError(
                "This model was fitted with another image reader: {} was {!r}, and is now {!r}. Use the same "
                "detectors and settings, or fit again.".format(*difference)
            )

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """As in a Pipeline, a source is a parameter under its name, and its settings are `name__setting`."""
        params = super().get_params(deep=deep)
        if deep and isinstance(self.sources, Mapping):
            for name, source in self.sources.items():
                if isinstance(source, Source) and name not in params:
                    params[name] = source
                    params.update({f"{name}__{key}": value for key, value in source.get_params().items()})
        return params

    def set_params(self, **params: Any) -> Self:
        self.sources = params.pop("sources", self.sources)
        if isinstance(self.sources, Mapping):
            own = super().get_params(deep=False)
            if replaced := {name: params.pop(name) for name in self.sources if name in params and name not in own}:
                self.sources = {**self.sources, **replaced}
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _require_fitted(self) -> None:
        if "sources_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit(X, y) first.")

    def _read(self, X: Any) -> Batch:
        self._require_fitted()
        self.require_reader(recorded_reader(X))
        return read_sources(X, list(self.sources_), type(self).__name__)

    def _fit(self, X: Any, y: Any, groups: Any, sample_weight: Any, classes: Any) -> Self:
        steady = bool(self.calibrate)
        batch, training, sources, reports = fit_sources(
            self, X, y, groups, sample_weight, classes=classes, steady=steady
        )
        settings = self._settings(list(sources), training.seed)
        priors = table_priors(sources, training.classes, learned=steady)
        memory, faults = _remember(list(reports.values()), priors, training, settings)
        self._learn(memory, priors, settings, faults, sources, training.classes)
        self._adopt(X, batch, training, sources)
        if steady or np.isnan([settings.nu, settings.fault_rate]).any():
            for name, flawless in zip(sources, diagnosis.flawless(self._experience.sample()), strict=True):
                if flawless and isinstance(sources[name], Scores):
                    warnings.warn(f"Source {show(name)} {_FLAWLESS}", stacklevel=3)
        return self

    def _new_rows(self, X: Any, y: Any, groups: Any = None, sample_weight: Any = None) -> Memory:
        """Have the fitted sources report on labelled rows."""
        batch = self._read(X)
        experience, labels = self._experience, read_labels(y, batch)
        labels.reject(~labels.present(), "Every row needs a label here. Leave out those that have none.")
        codes, weights = encode_labels(labels, self.classes_), read_weights(sample_weight, batch)
        seed = experience.settings.seed
        training = Training(self.classes_, codes, weights, read_groups(groups, batch), seed, experience.mix)
        readings = all_readings(batch, list(self.sources_))
        reports = [source.report_held_out(readings[name]) for name, source in self.sources_.items()]
        batch.ledger.warn()
        return _remember(reports, experience.priors, training, experience.settings)[0]

    def _unlabelled(self, batch: Batch) -> Sample:
        """Have the sources report on rows without labels, or on a random sample of a long batch."""
        rows = np.random.default_rng(0).permutation(batch.rows)[: sample_size(len(self.sources_), len(self.classes_))]
        return self._reported(batch.take(np.sort(rows)))

    def _reported(self, batch: Batch) -> Sample:
        readings = all_readings(batch, list(self.sources_))
        reports = [source.report(readings[name]) for name, source in self.sources_.items()]
        batch.ledger.warn()
        return self._experience.sample_of(reports, batch.rows)

    def _learn(
        self,
        memory: Memory,
        priors: Priors,
        settings: Settings,
        faults: Floats,
        sources: dict[str, Source],
        classes: Array,
    ) -> None:
        learn_prior = isinstance(self.prior, str) and self.prior == "learn"
        mix = mix_of(memory.class_counts, steady=settings.calibrate)
        prior = mix if learn_prior else class_mix(self.prior, classes.tolist(), "prior")
        experience = Experience(memory.bounded(settings.seed), priors, settings, mix, faults)
        self._build(experience, sources, classes, prior, memory)
        self._experience, self.prior_ = experience, prior

    def _adopt(self, X: Any, batch: Batch, training: Training, sources: dict[str, Source]) -> None:
        """Become fitted. This comes last in `fit`, so that a fit that fails leaves the earlier model whole."""
        self.sources_, self.classes_ = sources, training.classes
        self.n_features_in_ = np.shape(X)[1] if isinstance(X, pd.DataFrame) else len(batch.columns)
        self.reader_ = recorded_reader(X)
        self.__dict__.pop("feature_names_in_", None)
        if isinstance(X, pd.DataFrame) and all(isinstance(header, str) for header in X.columns):
            self.feature_names_in_ = X.columns.to_numpy(dtype=object)
