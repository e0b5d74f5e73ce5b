import datetime

import pandas as pd
import pytest
from python_calamine import CalamineWorkbook

from consilience.core.sheets import write_workbook


def read_back(values, path):
    write_workbook([pd.DataFrame({"value": values})], path, "answers")
    with CalamineWorkbook.from_path(str(path)) as book:
        return [cell for (cell,) in book.get_sheet_by_name("answers").to_python()[1:]]


def test_a_whole_number_that_a_sheet_would_round_is_written_as_text(tmp_path):
    assert read_back([10**15 - 1, 10**18 + 1, -(10**18) - 1], tmp_path / "a.xlsx") == [
        10**15 - 1,
        "1000000000000000001",
        "-1000000000000000001",
    ]


def test_a_date_before_the_calendar_of_a_sheet_is_written_as_text(tmp_path):
    early, late = datetime.date(1850, 1, 2), datetime.date(1901, 1, 2)
    assert read_back([early, late], tmp_path / "a.xlsx") == ["1850-01-02", late]


def test_text_that_a_cell_would_cut_short_is_refused(tmp_path):
    assert read_back(["a" * 32_767], tmp_path / "a.xlsx") == ["a" * 32_767]
    with pytest.raises(ValueError, match=r"'value' has 32,768 characters in row 2.*Write a \.csv"):
        read_back(["a", "a" * 32_768], tmp_path / "a.xlsx")
