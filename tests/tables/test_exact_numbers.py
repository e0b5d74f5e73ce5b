"""Numbers that name things keep every digit."""

from decimal import Decimal
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr
from command_line import answers, run
from numpy.testing import assert_allclose
from pyarrow import parquet

import consilience as cs
from consilience.tables.cells import Dialect
from consilience.tables.layouts import Request
from consilience.tables.reading import Roles, read_training

ROWS, LARGE = 40, 2**60 + 1
TRUTH = np.arange(ROWS) % 2
READINGS = {"a": np.random.default_rng(0).normal(3 * TRUTH), "b": np.random.default_rng(1).normal(3 * TRUTH)}
WHOLE = pa.decimal128(38, 0)
read_workbook = partial(pd.read_excel, engine="calamine")


def typed(texts, kind):
    number = Decimal if pa.types.is_decimal(kind) else int
    return pa.array([number(text) if text else None for text in texts], kind)


def write(name="table.parquet", **columns):
    parquet.write_table(pa.table(columns), name)


@pytest.mark.parametrize("output", ["out.csv", "out.xlsx", "out.nc"])
def test_ids_and_carried_columns_leave_unchanged(output):
    columns = {
        "id": ([str(LARGE + row) for row in range(ROWS)], WHOLE),
        "wide": ([str(10**50 + row) for row in range(ROWS)], pa.decimal256(60, 0)),
        "amount": (["12345678901234567.10", "", "-99999999999999999.99", ""] * 10, pa.decimal128(20, 2)),
        "tiny": (["0.00000001234567890123456789", ""] * 20, pa.decimal128(38, 26)),
        "gapped": ([str(LARGE), ""] * 20, pa.int64()),
        "unsigned": ([str(2**64 - 1), ""] * 20, pa.uint64()),
    }
    write(**READINGS, truth=TRUTH, **{name: typed(*column) for name, column in columns.items()})
    others = ",".join(list(columns)[1:])
    run(f"fuse table.parquet --target truth --ignore {others} --carry {others} -o {output}")
    if output == "out.nc":
        result = cs.load(output)
        found = result["carried"].to_pandas().assign(id=result["sample"].to_numpy())
    else:
        found = (pd.read_csv if output == "out.csv" else read_workbook)(output, dtype=str, keep_default_na=False)
    assert {name: found[name].tolist() for name in columns} == {name: texts for name, (texts, _) in columns.items()}


def test_a_short_decimal_keeps_its_zeros_in_text_and_is_a_number_in_a_workbook():
    write(**READINGS, truth=TRUTH, price=typed(["12.50000000", "0.00000000"] * 20, pa.decimal128(12, 8)))
    command = "fuse table.parquet --target truth --ignore price --carry price"
    assert answers(command)["price"][:2].tolist() == ["12.50000000", "0.00000000"]
    run(f"{command} -o out.xlsx")
    assert read_workbook("out.xlsx", dtype=object)["price"][:2].tolist() == [12.5, 0]


@pytest.mark.parametrize(("first", "kind"), [(10**17, pa.int64()), (LARGE, pa.int64()), (10**30, WHOLE)])
def test_neighbouring_large_labels_and_votes_stay_apart(first, kind):
    labels = [str(first + label) for label in TRUTH.tolist()]
    write(vote=typed([*labels[:-1], ""], kind), truth=typed(["", *labels[1:]], kind))
    assert answers("fuse table.parquet --target truth")["decision"].tolist() == [*labels[:-1], ""]


def test_decimal_readings_are_numbers_and_decimal_groups_are_names():
    sites = [str(LARGE + row % 5) for row in range(ROWS)]
    readings = typed([f"{value:.3f}" for value in READINGS["a"]], pa.decimal128(9, 3))
    write(a=readings, truth=typed(map(str, TRUTH), pa.decimal128(38, 18)), site=typed(sites, WHOLE))
    table = read_training(Request([Path("table.parquet")], dialect=Dialect(decimal=",")), Roles("truth", "site"))
    assert_allclose(table.X["a"], READINGS["a"].round(3))
    assert table.y.tolist() == TRUTH.tolist()
    assert table.groups.tolist() == sites


@pytest.mark.parametrize("kind", [pa.int64(), WHOLE])
def test_a_join_that_leaves_gaps_rounds_nothing(kind):
    ids = [str(LARGE + row) for row in range(ROWS)]
    write(id=typed(ids, kind), a=READINGS["a"], truth=TRUTH)
    write("order.parquet", id=typed(ids[1:], kind), order=typed(ids[1:], kind))
    found = answers("fuse table.parquet order.parquet --target truth --ignore order --carry order")
    assert found["id"].tolist() == ids
    assert found["order"].tolist() == ["", *ids[1:]]


def test_large_integers_with_a_fill_value_are_read_from_netcdf():
    columns = READINGS | {"truth": TRUTH, "order": np.where(TRUTH, -1, LARGE)}
    dataset = xr.Dataset({name: ("sample", values) for name, values in columns.items()})
    dataset["order"].attrs["_FillValue"] = -1
    dataset.to_netcdf("table.nc", engine="h5netcdf")
    assert answers("fuse table.nc --target truth --ignore order --carry order")["order"][:2].tolist() == [
        str(LARGE),
        "",
    ]
