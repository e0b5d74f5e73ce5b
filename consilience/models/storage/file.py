"""`save` and `load`."""

import json
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

import h5netcdf
import numpy as np
import xarray as xr
from sklearn.exceptions import InconsistentVersionWarning
from xarray.backends import H5NetCDFStore

from consilience import __version__
from consilience.core.aliases import FilePath
from consilience.core.files import replacing
from consilience.core.hdf5 import write_shielded
from consilience.core.records import require_consistent
from consilience.inference.graph import Graph
from consilience.models.fusion import Fusion
from consilience.models.number import NumberFusion
from consilience.models.plans.plan import Plan
from consilience.models.storage import results, version1
from consilience.models.storage.codec import Decoder, Encoder
from consilience.models.storage.schema import RECORDS
from consilience.models.time.stream import Stream

FORMAT_VERSION = 3
_GROUP = "consilience"
_CHUNK_VALUES = 2**16


def save(obj: Fusion | NumberFusion | Plan | Stream | Graph | xr.Dataset | xr.DataArray, path: FilePath) -> None:
    """Write a fitted model or a result as one netCDF4 file, without pickle.

    The write is atomic: if it fails, an existing file is left intact. A saved fusion holds a sample of its training
    rows' reports and labels, so treat the file as you would the data. To publish a model, use `export`.

    Parameters
    ----------
    obj : fusion, Plan, Stream, Graph, xarray.Dataset or xarray.DataArray
        What to save. A fusion must be fitted.
    path : str or path-like
        The file to write, by convention with the suffix `.nc`.

    Examples
    --------
    >>> import tempfile, consilience as cs
    >>> fusion = cs.BayesFusion().fit({"height": [17, 19, 18, 25, 27, 26]}, ["elm"] * 3 + ["oak"] * 3)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     cs.save(fusion, f"{folder}/model.nc")
    ...     loaded = cs.load(f"{folder}/model.nc")
    >>> loaded.predict({"height": [26]}).tolist()
    ['oak']
    """
    with replacing(path) as partial:
        write_shielded(partial, _write, *_groups(obj))


def save_rows(parts: Iterable[xr.Dataset], path: FilePath) -> None:
    """Save a result that arrives in chunks of rows, and may not fit in memory."""
    parts = iter(parts)
    with replacing(path) as partial:
        write_shielded(partial, _write, *_groups(next(parts)), ["sample"])
        for part in parts:
            write_shielded(partial, results.append, results.flatten(part)[0])


def _groups(obj: Any) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the root group, which other programs can read, and the group from which `load` restores the object."""
    stored: Any = obj
    if isinstance(obj, xr.Dataset | xr.DataArray):
        root, stored = results.flatten(obj if isinstance(obj, xr.Dataset) else obj.to_dataset(name="values"))
        stored["name"] = getattr(obj, "name", None) if isinstance(obj, xr.DataArray) else None
    elif type(obj) is Graph:
        root = xr.Dataset(coords={"node": list(map(str, obj.network.names))})
    elif type(obj) is Stream:
        root = xr.Dataset(coords={"source": list(obj.model.sources)})
    elif type(obj) is Plan:
        root = obj.curve()
    elif type(obj) is NumberFusion:
        root = obj.summary()
    elif isinstance(obj, Fusion) and type(obj).__name__ in RECORDS:
        coordinates = {"source": list(obj.sources_), "label": list(map(str, obj.classes_))}
        trust = obj.model_.trust
        variables = {"nu": ("source", trust.nu_all), "fault_rate": ("source", trust.fault_rate)}
        root = xr.Dataset(variables | {"prior": ("label", obj.prior_)}, coordinates)
    else:
        raise TypeError(
            f"save takes a fitted fusion, a plan, a stream, a graph or a result, not a {type(obj).__name__}."
        )
    encoder = Encoder(RECORDS)
    manifest = json.dumps(encoder.encode(stored)).encode()
    pools = encoder.pools() | {"manifest": np.frombuffer(manifest, np.uint8)}
    root.attrs |= {"consilience_format": FORMAT_VERSION, "consilience_kind": type(obj).__name__}
    root.attrs |= {"consilience_version": __version__, "scikit_learn_version": version("scikit-learn")}
    return root, xr.Dataset({name: (f"{name}_position", pool) for name, pool in pools.items()})


def _write(target: IO[bytes], root: xr.Dataset, contents: xr.Dataset, unlimited: list[str] | None = None) -> None:
    with h5netcdf.File(target, "w") as file:
        store = H5NetCDFStore(file, None, "w")
        root.dump_to_store(store, encoding=_encoding(root, compress=False), unlimited_dims=unlimited)
        contents.dump_to_store(H5NetCDFStore(file, _GROUP, "w"), encoding=_encoding(contents, compress=True))


def _encoding(dataset: xr.Dataset, *, compress: bool) -> dict[Any, Any]:
    encoding = {}
    for name, variable in dataset.variables.items():
        if variable.ndim and variable.size and variable.dtype.kind in "fiub":
            rows = max(1, min(variable.shape[0], _CHUNK_VALUES * variable.shape[0] // variable.size))
            encoding[name] = {"fletcher32": True, "zlib": compress, "chunksizes": (rows, *variable.shape[1:])}
    return encoding


def load(path: FilePath, *, trusted: Collection[str] = ()) -> Any:
    """Read a file that `save` wrote, in this or an earlier format. No code in the file is run.

    Parameters
    ----------
    path : str or path-like
        The file to read.
    trusted : collection of str, default ()
        The full names of types to load although skops does not know them to be safe. Your own classes need this, and so
        do scikit-learn's trees, forests and boosting. Loading such a type imports its module.

    Returns
    -------
    object
        The fusion, plan, stream, graph or result that was saved.

    Raises
    ------
    ValueError
        If the file is damaged, has a newer format, or holds a type that is not trusted. The message lists such types.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with _reported_as(f"{path} is not a whole netCDF4 file: it is cut short, damaged, or no consilience file"):
        root = xr.load_dataset(path, engine="h5netcdf", phony_dims="sort", decode_timedelta=True)
    written = root.attrs.get("consilience_format")
    if not isinstance(written, int | np.integer):
        raise ValueError(f"{path} is a netCDF file, but not one that consilience saved.")
    if written > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {written}, from a newer consilience ({root.attrs.get('consilience_version')}). "
            f"This one, {__version__}, reads up to version {FORMAT_VERSION}: upgrade it."
        )
    with _reported_as(f"{path} is damaged"):
        pools = {str(k): v.to_numpy() for k, v in xr.load_dataset(path, group=_GROUP, engine="h5netcdf").items()}
        manifest = json.loads(pools["manifest"].tobytes())
        decoder = Decoder(
            version1.RECORDS if written == 1 else RECORDS, pools, [trusted] if isinstance(trusted, str) else trusted
        )
        untrusted = sorted(decoder.untrusted(manifest))
    if untrusted:
        raise ValueError(
            f"{path} holds types that are not known to be safe. If you trust its maker, load it with "
            f"trusted={untrusted}, or on the command line with --trust {','.join(untrusted)}."
        )
    saved_with = root.attrs.get("scikit_learn_version")
    installed = version("scikit-learn")
    advice = "" if saved_with == installed else f". Install scikit-learn {saved_with}, which saved it, or fit it again"
    with _reported_as(f"{path} cannot be restored", advice), warnings.catch_warnings():
        # Each classifier is checked against its stored answers as it is restored, which is a stricter test.
        warnings.simplefilter("ignore", InconsistentVersionWarning)
        stored = decoder.decode(manifest)
        kind = root.attrs["consilience_kind"]
        if kind not in ("Dataset", "DataArray"):
            require_consistent(stored)
            return stored
        result = results.restore(root, stored)
        return result if kind == "Dataset" else result["values"].rename(stored["name"])


@contextmanager
def _reported_as(problem: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    except (
        AttributeError,
        BadZipFile,
        ImportError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise ValueError(f"{problem} ({reason}){advice}.") from error
