"""Cross-validate a grid of data sets, models and seeds, saving each cell as it finishes."""

import io
import os
import pickle
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path
from types import FunctionType
from typing import Any

import joblib
import numpy as np
import xarray as xr
from rich.console import Console
from rich.progress import track
from threadpoolctl import threadpool_limits

import consilience
from consilience.core.aliases import FilePath
from consilience.experiments.folds import Study
from consilience.experiments.validation import cross_validate
from consilience.models.storage.file import load, save

Cell = tuple[str, str, int]
Outcome = tuple[Cell, xr.Dataset | str]


def run_grid(
    datasets: Mapping[str, tuple[Any, ...]],
    models: Mapping[str, Any],
    folder: FilePath,
    *,
    seeds: Sequence[int] = (0,),
    folds: int = 5,
    client: Any = None,
    n_jobs: int = -1,
    progress: bool = True,
) -> xr.Dataset:
    """Cross-validate each model on each data set with each seed, in parallel and resumably.

    Each cell of the grid is saved under a hash of its data, model, settings and code. An interrupted run therefore
    resumes where it stopped, and anything that has changed is run again. A model that holds a class or function from
    outside an installed library is always run again, because a change to that code cannot be detected.

    Parameters
    ----------
    datasets : mapping from str to tuple
        Each data set as `(X, y)` or `(X, y, groups)`.
    models : mapping from str to classifier
        As in `cross_validate`.
    folder : path
        Where the cells are saved. It is created if need be.
    seeds : sequence of int, default (0,)
        The seeds of the splits.
    folds : int, default 5
        The number of folds in each cell.
    client : distributed.Client, optional
        A Dask cluster on which to run the cells. By default they run in local processes.
    n_jobs : int, default -1
        The number of local processes; -1 means one for each core.
    progress : bool, default True
        Whether to show a progress bar.

    Returns
    -------
    xarray.Dataset
        `score` over (dataset, model, seed, fold, condition, metric), with the baselines among the models. `error` over
        (dataset, model, seed) has the message of each cell that failed. Such a cell raises a warning, and the next run
        tries it again.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    code = [path.read_bytes() for path in sorted(Path(consilience.__file__).parent.rglob("*.py"))]
    common = joblib.hash([code, folds, *map(version, ("numpy", "scipy", "scikit-learn"))])
    data_keys = {name: _fingerprint(data) for name, data in datasets.items()}
    model_keys = {name: _model_key(model) for name, model in models.items()}
    cells = list(product(datasets, models, seeds))
    paths = {
        (data, model, seed): folder / f"{joblib.hash([common, data_keys[data], model_keys[model], model, seed])}.nc"
        for data, model, seed in cells
        if model_keys[model] is not None
    }
    done: dict[Cell, xr.Dataset | str] = {}
    for cell, path in paths.items():
        with suppress(FileNotFoundError, ValueError):
            done[cell] = load(path)
    pending = [cell for cell in cells if cell not in done]
    outcomes = _run(pending, datasets, models, folds, client, n_jobs)
    for cell, outcome in track(outcomes, "Cells", len(pending), console=Console(stderr=True), disable=not progress):
        done[cell] = outcome
        if cell in paths and not isinstance(outcome, str):
            save(outcome, paths[cell])
    return _gathered({cell: done[cell] for cell in cells}, list(datasets), list(models), list(seeds))


def _unpacked(data: tuple[Any, ...]) -> tuple[Any, Any, Any]:
    """Return X, y and the groups, if there are any."""
    return data[0], data[1], data[2] if len(data) > 2 else None


def _fingerprint(data: tuple[Any, ...]) -> str:
    """Hash the parsed rows, so that the result does not depend on how pandas stores them."""
    try:
        with warnings.catch_warnings(action="ignore"):
            study = Study.of(*_unpacked(data), None)
    except (TypeError, ValueError):
        return joblib.hash(data)
    values = [(name, list(getattr(own, "columns", ())), np.ascontiguousarray(own)) for name, own in study.X.items()]
    plain = [(name, fields, repr(array.tolist()) if array.dtype == object else array) for name, fields, array in values]
    return joblib.hash([plain, study.truth, study.groups, repr(study.classes.tolist())])


def _model_key(model: Any) -> str | None:
    """Hash a model with its libraries' versions, or return None if it holds code from outside those libraries."""
    finder = _PackageFinder()
    try:
        finder.dump(model)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    names = sorted(finder.packages - sys.stdlib_module_names - {"consilience"})
    packages = [sys.modules.get(name) for name in names]
    if not all(_is_installed_release(package) for package in packages):
        return None
    return joblib.hash([model, [str(vars(package)["__version__"]) for package in packages]])


def _is_installed_release(package: Any) -> bool:
    folders = Path(getattr(package, "__file__", None) or "").parts
    return bool({"site-packages", "dist-packages"}.intersection(folders)) and "__version__" in vars(package)


class _PackageFinder(pickle.Pickler):
    """A pickler that records the packages whose classes and functions an object holds."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.packages: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        code = value if isinstance(value, type | FunctionType) else type(value)
        self.packages.add(code.__module__.partition(".")[0])
        return NotImplemented


def _cell(cell: Cell, data: tuple[Any, ...], model: Any, folds: int) -> Outcome:
    _, name, seed = cell
    try:
        # The cells already keep every core busy.
        with threadpool_limits(1):
            X, y, groups = _unpacked(data)
            return cell, cross_validate(X, y, {name: model}, groups=groups, folds=folds, seed=seed)
    except Exception as error:  # noqa: BLE001 - whatever a user's model raises must not lose the other cells.
        return cell, f"{type(error).__name__}: {error}"


def _run(
    cells: list[Cell], datasets: Mapping[str, Any], models: Mapping[str, Any], folds: int, client: Any, n_jobs: int
) -> Iterable[Outcome]:
    calls = {cell: partial(_cell, cell, datasets[cell[0]], models[cell[1]], folds) for cell in cells}
    if client is None:
        return joblib.Parallel(n_jobs, return_as="generator_unordered")(
            joblib.delayed(call)() for call in calls.values()
        )
    return _on_cluster(calls, client)


def _on_cluster(calls: Mapping[Cell, Any], client: Any) -> Iterator[Outcome]:
    from distributed import as_completed

    futures = {client.submit(call, key=f"cell-{os.urandom(8).hex()}"): cell for cell, call in calls.items()}
    for future in as_completed(futures):
        yield future.result() if future.status != "error" else (futures[future], repr(future.exception()))


def _gathered(
    done: Mapping[Cell, xr.Dataset | str], datasets: list[str], models: list[str], seeds: list[int]
) -> xr.Dataset:
    failed = {cell: outcome for cell, outcome in done.items() if isinstance(outcome, str)}
    for (data, model, seed), message in failed.items():
        warnings.warn(f"The cell {data!r}, {model!r}, seed {seed} failed with {message}", stacklevel=3)
    results = {cell: outcome for cell, outcome in done.items() if not isinstance(outcome, str)}
    if not results:
        raise ValueError(f"No cell of the grid succeeded. {next(iter(failed.values()), 'It is empty.')}")
    first = next(iter(results.values()))
    names = list(dict.fromkeys([*models, *(name for result in results.values() for name in result.indexes["model"])]))
    shape = first["score"].isel(model=0, repeat=0, drop=True)
    score = xr.full_like(shape, np.nan).expand_dims(dataset=datasets, model=names, seed=seeds).copy()
    cells = {"dataset": datasets, "model": names, "seed": seeds}
    error = xr.DataArray(np.full(score.shape[:3], "", dtype=object), cells, list(cells))
    # Every cell also scores the baselines. Writing the first model's cells last makes its figures the ones kept.
    for (data, _, seed), result in reversed(results.items()):
        score.loc[data, result.indexes["model"], seed] = result["score"].isel(repeat=0).to_numpy()
    for cell, message in failed.items():
        error.loc[cell] = message
    return xr.Dataset({"score": score, "error": error}, attrs={key: first.attrs[key] for key in ("folds", "versions")})
