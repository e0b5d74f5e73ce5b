"""A file whose arrays do not fit each other is refused, whichever array it is."""

import json
from copy import deepcopy
from pathlib import Path

import pytest
import xarray as xr

import consilience as cs
from consilience.core.records import require_consistent
from consilience.models.storage.codec import Decoder
from consilience.models.storage.schema import RECORDS

STORED = Path(__file__).parents[1] / "stored"
# No other array depends on the length of these, or on the classes that an embedding's refusal has seen.
FREE = {"digests", "headers", "abstentions", "log_likelihoods_", "state"}


def contents(path):
    pools = {name: pool.to_numpy() for name, pool in xr.load_dataset(path, group="consilience").items()}
    return json.loads(pools["manifest"].tobytes()), pools


def arrays(value, path=()):
    """Yield each array in a manifest, with the keys that lead to it."""
    if isinstance(value, dict) and "pool" in value:
        yield path, value
    elif isinstance(value, dict | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from arrays(part, (*path, key))


def is_refused(manifest, pools):
    try:
        require_consistent(Decoder(RECORDS, pools, []).decode(manifest))
    except (LookupError, ValueError):
        return True
    return False


@pytest.mark.parametrize(
    "name", ["bayes", "belief", "crowd", "embedding", "graph", "joint", "latent", "plan", "stream"]
)
def test_any_array_that_is_cut_short_on_any_axis_is_refused(name):
    manifest, pools = contents(STORED / f"{name}-2.nc")
    assert not is_refused(manifest, pools)
    taken = []
    for path, array in arrays(manifest):
        for axis, length in enumerate(array["shape"]):
            if (
                length > 1
                and (path[-1], axis) != ("points", 0)
                and FREE.isdisjoint(path)
                and (path[-3:], axis) != (("likeness", "parts", "dual"), 1)
            ):
                array["shape"][axis] -= 1
                taken += [] if is_refused(manifest, pools) else [(path, axis)]
                array["shape"][axis] += 1
    assert taken == []


@pytest.mark.parametrize("part", ["overlap_with", "repeat_rows", "labels", "order"])
def test_a_position_out_of_range_is_refused_by_load(part, tmp_path):
    manifest, pools = contents(STORED / "time-2.nc")
    pools = deepcopy(pools)
    pools["integers"][next(array["start"] for path, array in arrays(manifest) if path[-1] == part)] = 10**9
    xr.load_dataset(STORED / "time-2.nc").to_netcdf(tmp_path / "model.nc", engine="h5netcdf")
    inside = xr.Dataset({name: (f"{name}_position", pool) for name, pool in pools.items()})
    inside.to_netcdf(tmp_path / "model.nc", "a", group="consilience", engine="h5netcdf")
    with pytest.raises(ValueError, match=r"cannot be restored.*not fit"):
        cs.load(tmp_path / "model.nc")


@pytest.mark.parametrize("name", ["bayes", "belief", "crowd", "embedding", "joint", "plan", "stream"])
def test_every_stored_key_of_format_2_is_still_written(name, tmp_path):
    def keys(value):
        parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
        own = {(value["record"], key) for key in value["parts"]} if "record" in value else set()
        return own.union(*(keys(part) for part in parts if isinstance(part, dict | list)))

    cs.save(cs.load(STORED / f"{name}-2.nc"), tmp_path / "again.nc")
    assert keys(contents(STORED / f"{name}-2.nc")[0]) <= keys(contents(tmp_path / "again.nc")[0])
