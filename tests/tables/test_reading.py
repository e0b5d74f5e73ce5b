"""What cells, rows and columns are taken to mean."""

import os
import warnings
from pathlib import Path

import h5netcdf
import numpy as np
import pandas as pd
import pytest
from command_line import votes, write
from numpy.testing import assert_allclose, assert_array_equal
from openpyxl import Workbook

from consilience.tables.cells import Dialect
from consilience.tables.layouts import Request
from consilience.tables.manifests import read_manifest
from consilience.tables.prices import read_prices
from consilience.tables.reading import Roles, read_training

ABC = ["a", "b", "c"]


def read(*names, target="truth", classes=(), **dialect):
    """Return the table, and all that would be printed of its reading."""
    request = Request(list(map(Path, names or ["table.csv"])), dialect=Dialect(**dialect))
    return read_training(request, Roles(target=target, classes=classes)), " ".join(request.journal.lines())


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["-", "+", "++"], ["-", "+", "++"]),
        (["\u2212", "1+", "2+"], ["\u2212", "1+", "2+"]),
        (["-", "red", "blue"], [None, "red", "blue"]),
        (["None", "mild", "severe"], ["None", "mild", "severe"]),
        (["None", "yes", "no"], [None, "yes", "no"]),
        (["NA", "red", "#DIV/0!"], [None, "red", None]),
        (["-", "None", "1.5"], [np.nan, np.nan, 1.5]),
        (["<0.5", "> 200", "≤7", "7"], [0.4995, 200.2, 7, 7]),
        (["<18", "18-65", ">65"], ["<18", "18-65", ">65"]),
        (["\uff11\uff12.5", "\u22123", "1 234.5", "50%"], [12.5, -3, 1234.5, 0.5]),
    ],
)
def test_a_cell_s_meaning_depends_on_its_column(cells, expected):
    votes(x=np.resize(cells, 60))
    found = read()[0].X["x"][: len(cells)].tolist()
    assert found == (
        expected if found[0] is None or isinstance(found[0], str) else pytest.approx(expected, nan_ok=True)
    )


def test_whatever_is_blanked_or_skipped_is_counted():
    text = votes(x=["n/a", "-", "-", "-999", *np.arange(56) / 8]).to_csv(index=False)
    write("Survey\n" + text + "\n,,,,,\n" + text.splitlines()[0] + "\nTotal,,,,,3\n")
    table, printed = read(missing=("-999",))
    assert (len(table.ids), table.X["x"].isna().sum()) == (60, 4)
    for part in ("'-' in 2 cells", "'n/a' in 1 cell", "'-999' in 1", "above the table (row 1)", "2 rows with nothing"):
        assert part in printed
    assert "like the header (row 65)" in printed
    assert "of totals (row 66)" in printed


@pytest.mark.parametrize("word", ["entf.", "Außer Betrieb"])
def test_any_listed_word_is_a_gap_among_numbers(word):
    votes(x=[word, *np.arange(59) / 8])
    assert_array_equal(read(missing=(word,))[0].X["x"][:2], [np.nan, 0])


def test_codes_that_differ_only_in_case_are_asked_about():
    table = votes(words=("AA", "Aa", "aa"))
    with pytest.raises(ValueError, match=r"'AA', 'Aa', 'aa'.*--case matters"):
        read()
    assert read(case="matters")[0].y.tolist() == table["truth"].tolist()
    votes(words=("Oak", "oak", "OAK", "elm"))
    assert read()[0].y.nunique() == 2


@pytest.mark.parametrize("slip", ["yse", "ye", "yess", "y", "yed"])
def test_a_mistyped_label_is_stopped_with_its_row(slip):
    table = votes()
    table.loc[9, "truth"] = slip
    table.to_csv("table.csv", index=False)
    with pytest.raises(ValueError, match=f"'{slip}' is in row 11"):
        read()
    assert slip in read(keep=(slip,))[0].y.tolist()


@pytest.mark.parametrize("words", [("N1", "N2", "N3"), ("A", "B", "C"), ("cat", "dog", "fox")])
def test_a_rare_class_is_no_slip(words):
    votes(words=words[:2], truth=[words[2], *np.resize(words[:2], 59)])
    assert read()[0].y.nunique() == 3


def test_a_row_unlike_all_others_is_asked_about():
    write(votes().drop(columns="id").to_csv(index=False) + "31,29,33,30\n")
    with pytest.raises(ValueError, match="row 62 has '31', '29'"):
        read()


@pytest.mark.parametrize("ending", ["Mean,,,,,3.7\nSD,,,,,2.2\n", ",,,,,221.25\n", "Summe,,,,,221.25\n"])
def test_summaries_below_the_table_are_skipped(ending):
    write(votes(x=np.arange(60) / 8).to_csv(index=False) + ending)
    table, printed = read()
    assert (len(table.ids), "of totals" in printed) == (60, True)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [([f"{n / 8} mg" for n in range(60)], "with its unit"), (["<LOD", *np.arange(59) / 8], "Write the limit")],
)
def test_numbers_with_words_are_never_taken_for_categories(cells, cause):
    votes(x=cells)
    with pytest.raises(ValueError, match=cause):
        read()


def test_a_long_table_under_any_names_is_noticed():
    votes().melt(["id", "truth"], var_name="who", value_name="said")[::2].sample(frac=1, random_state=0).to_csv(
        "table.csv", index=False
    )
    with pytest.raises(ValueError, match="--long id,who,said"):
        read()


def test_all_problems_come_in_one_message():
    votes(x=["tall", *np.arange(59) / 8], z=[*np.arange(59) / 8, "12 cm"], truth=["yse", *np.resize(["no", "yes"], 59)])
    with pytest.raises(ValueError, match=r"3 problems.*'yse'.*'tall' in row 2.*'12 cm' in row 61"):
        read()


def test_the_order_of_rows_changes_nothing():
    rng = np.random.default_rng(0)
    table = votes(
        cells=rng.choice(5000, 60, replace=False), colour=["Green", "green", "blue", "blue"] * 15, n0=range(60)
    )
    found = []
    for rows in (table, table.sort_values("cells"), table[::-1]):
        rows.to_csv("table.csv", index=False)
        own = read()[0]
        found.append(pd.DataFrame(own.X).set_axis(own.ids).sort_index())
    assert list(found[0]) == [*ABC, "cells", "colour"]
    for other in found[1:]:
        pd.testing.assert_frame_equal(other, found[0])


@pytest.mark.parametrize(
    ("headers", "sources"),
    [
        (["cam.no", "cam.yes"], ["cam"]),
        (["net v1.2.no", "net v1.2.yes", "net v1.3.no", "net v1.3.yes"], ["net v1.2", "net v1.3"]),
        (["PM2.5.mean", "PM2.5.max", "PM10"], ["PM2.5", "PM10"]),
        (["x", "x.1", "x.2"], ["x", "x.1", "x.2"]),
    ],
)
def test_dots_part_a_source_from_its_fields_only_in_a_vector(headers, sources):
    votes(**dict(zip(headers, np.random.default_rng(0).random((4, 60)), strict=False)))
    assert list(read()[0].X) == ABC + sources


def test_an_answer_and_its_confidence_are_one_source():
    votes(**{"gpt-4.1.answer": ["YES", "no"] * 30, "gpt-4.1.confidence": "90%"})
    assert read()[0].X["gpt-4.1"].iloc[0].to_dict() == {"answer": "yes", "confidence": 0.9}


@pytest.mark.parametrize(
    "cells", ["2024-03-{:02}", "{}/3/2024", "{} Mar 2024", "March {}, 2024", "10:{:02}", "2024-03-01T10:{:02}:00Z"]
)
def test_dates_are_no_source(cells):
    votes(seen=[cells.format(1 + row % 9) for row in range(60)])
    assert read()[0].notes["carried"] == ["seen"]


def test_long_distinct_numbers_and_placeholders_draw_a_warning():
    rng = np.random.default_rng(0)
    votes(chart=rng.integers(10**5, 10**6, 60), temp=[-999, *rng.random(59)])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        read()
    assert ["--id" in str(caught[0].message), "--missing=-999" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('a,truth\nx,no\n"y,yes\nx,no\n', "Row 3.*quotation mark"),
        ("temp,truth\n20,5,no\n21,5,yes\n22,0,no\n", "one cell more than its header"),
        ("S1,yes,no\nS2,no,no\nS3,yes,yes\n", "--header"),
        ("a,label\nx,no\ny,yes\n", "--target label"),
        ("a,b\nsick,1\nwell,0\n", "no answers in common"),
    ],
)
def test_an_ambiguous_file_is_stopped_with_its_cause(text, cause):
    write(text)
    with pytest.raises(ValueError, match=cause):
        read(target="truth" if "truth" in text else None)


def test_files_with_no_id_in_common_are_not_joined():
    table = votes()
    table[:30].to_csv("march.csv", index=False)
    table[30:].to_csv("april.csv", index=False)
    with pytest.raises(ValueError, match="parts of one table"):
        read("march.csv", "april.csv")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8"])
def test_a_long_file_is_not_cut_in_mid_character(encoding):
    table = votes(4000, ("frêne", "érable 上"), remarks="é" * 300)
    Path("table.csv").write_text(table.to_csv(index=False), encoding)
    assert Path("table.csv").stat().st_size > 2**21
    assert read()[0].y.tolist() == table["truth"].tolist()


def workbook(rows):
    book = Workbook()
    for row in rows:
        book.active.append(row)
    return book


def test_a_typed_cell_is_never_parsed_again():
    rows = [[2.125, "0,5", 2.125, "no"], [None, "1,5", "0,5", "yes"], [3.5, "2,25", 7, "no"]]
    workbook([["x", "y", "z", "truth"], *rows]).save("table.xlsx")
    assert_array_equal(pd.DataFrame(read("table.xlsx")[0].X), [[2.125, 0.5, 2.125], [np.nan, 1.5, 0.5], [3.5, 2.25, 7]])


def test_merged_cells_errors_and_hidden_sheets():
    book = workbook([["Trial"], ["x", "truth"], [1.5, "no"], ["#DIV/0!", None], [2.5, "yes"], ["#N/A", None]])
    for cells in ("A1:B1", "B3:B4", "B5:B6"):
        book.active.merge_cells(cells)
    book.copy_worksheet(book.active).sheet_state = "hidden"
    book.save("table.xlsx")
    table, printed = read("table.xlsx")
    assert table.y.tolist() == ["no", "no", "yes", "yes"]
    assert_array_equal(table.X["x"], [1.5, np.nan, 2.5, np.nan])
    assert "'#DIV/0!' in 1 cell of 'x'" in printed
    assert "passed over 'Sheet Copy'" in printed


def test_unset_values_in_netcdf_are_missing():
    with h5netcdf.File("table.nc", "w") as file:
        file.dimensions = {"sample": 4}
        file.create_variable("x", ("sample",), "f4", data=[1.5, 9.969209968386869e36, 2.5, 3.5])
        file.create_variable("truth", ("sample",), "i4", data=[0, 1, 1, -2147483647])
    table = read("table.nc")[0]
    assert_array_equal(table.X["x"], [1.5, np.nan, 2.5, 3.5])
    assert table.y.tolist() == [0, 1, 1, None]


@pytest.mark.parametrize("index", [pd.RangeIndex(100, 124, name="tag"), pd.Index(np.arange(24) ** 2, name="tag")])
def test_parquet_lists_indexes_and_parts(index):
    vectors = np.random.default_rng(0).random((24, 3))
    table = pd.DataFrame({"v": [None, *vectors[1:]], "truth": ["no", "yes"] * 12}, index)
    table.to_parquet("table.parquet")
    Path("parts").mkdir()
    for part in range(12):
        table[2 * part : 2 * part + 2].to_parquet(f"parts/part.{part}.parquet")
    for name in ("table.parquet", "parts"):
        found = read(name)[0]
        assert (list(found.X), found.ids.name, found.ids.tolist()) == (["v"], "tag", list(map(str, index)))
        assert_allclose(found.X["v"], [[np.nan] * 3, *vectors[1:]])
    table.to_parquet("by_class", partition_cols=["truth"])
    assert read("by_class")[0].y.value_counts().to_dict() == {"no": 12, "yes": 12}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="there are no named pipes")
def test_a_pipe_is_refused_since_its_first_rows_would_be_lost():
    os.mkfifo("table.csv")
    with pytest.raises(ValueError, match="Save it as a file"):
        read()


def test_a_price_whose_mark_is_in_doubt_is_asked_about():
    write("source;price\na;1,250\nb;2\n", "prices.csv")
    with pytest.raises(ValueError, match=r"'1,250' in row 2.*--decimal"):
        read_prices(Path("prices.csv"), ABC, "table")
    assert read_prices(Path("prices.csv"), ABC, "table", ",") == {"a": 1.25, "b": 2}


def test_a_manifest_without_rows_says_so():
    write("leaf,truth\n")
    with pytest.raises(ValueError, match="has a header, but no rows"):
        read_manifest(Request([Path("table.csv")]), ["leaf"], "truth", training=True)
