"""A target that is a number to estimate, and not a class."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import refusal

from consilience.tables.layouts import Request
from consilience.tables.reading import Roles, read_training


def thermometers(rows=60, digits=2):
    rng = np.random.default_rng(0)
    truth = rng.normal(50, 15, rows)
    table = pd.DataFrame({name: truth + rng.normal(size=rows) for name in ("room.a", "room.b", "truth")})
    table.round(digits).to_csv("table.csv", index=False, sep=";", decimal=",")
    return table.round(digits)


def read(**roles):
    return read_training(Request([Path("table.csv")]), Roles(**roles))


@pytest.mark.parametrize("target", ["truth", None])
def test_a_numeric_target_and_its_sources_are_read_as_floats(target):
    table, found = thermometers(), read(target=target, numeric=True)
    read_back = pd.DataFrame(found.X | ({"truth": found.y} if target else {}))
    pd.testing.assert_frame_equal(read_back.reset_index(drop=True), table)
    assert found.classes is None


@pytest.mark.parametrize(("rows", "digits"), [(60, 2), (300, 0), (12, 1)])
def test_many_different_numbers_are_not_taken_for_classes(rows, digits):
    thermometers(rows, digits)
    assert "--engine number" in refusal("fuse table.csv --target truth")


@pytest.mark.parametrize("negative", ["({})", "{}-"])
def test_an_accountant_s_negatives_do_not_make_a_column_of_ids(negative):
    table = thermometers()
    table.assign(a=[negative.format(value) for value in table["truth"]]).to_csv("table.csv", index=False)
    with pytest.raises(ValueError, match=r"'a' has .* not a number"):
        read(target="truth", numeric=True)


def test_many_whole_numbers_are_classes_if_the_user_says_so():
    codes = sorted(set(thermometers(300, 0)["truth"].astype(int)))
    assert read(target="truth", classes=list(map(str, codes))).classes == codes
    assert sorted(set(read(target="truth", numeric=False).y)) == codes


def test_unlabelled_numbers_are_pointed_to_their_engine():
    thermometers()[["room.a", "room.b"]].set_axis(["a", "b"], axis=1).to_csv("table.csv", index=False)
    assert "--engine number" in refusal("fuse table.csv")
