"""JSON, NumPy, nested Parquet and spaced text give the table that a CSV gives, and other formats are refused."""

import gzip
import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from command_line import answers, read, run, votes, write
from numpy.testing import assert_allclose
from pyarrow import parquet

from consilience.tables import records

SCORES = np.random.default_rng(0).dirichlet([1, 1], 60)


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def spaced(table):
    return table.to_string(index=False)


FORMS = {
    "list.json": lambda table: table.to_json(orient="records", indent=1),
    "lines.jsonl": lambda table: table.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n"),
    "lines.log": lambda table: table.to_json(orient="records", lines=True),
    "wrapped.json": lambda table: json.dumps({"run": 7, "results": table.to_dict("records")}),
    "columns.json": lambda table: table.to_json(),
    "lists.json": lambda table: json.dumps(table.to_dict("list")),
    "by_id.json": lambda table: table.set_index("id").to_json(orient="index"),
    "list.jsonl": lambda table: table.to_json(orient="records", indent=1),
    "fenced.json": lambda table: f"```json\n{table.to_json(orient='records')}\n```",
    "fenced.csv": lambda table: f"```csv\n{table.to_csv(index=False)}```\n",
    "aligned.txt": spaced,
    "commented.dat": lambda table: "# " + table.to_csv(sep=" ", index=False),
    "commas.txt": lambda table: table.to_csv(sep=" ", decimal=",", index=False),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_table(name):
    table = votes(x=SCORES[:, 0].round(4))
    write(FORMS[name](table), name)
    found, expected = read(name)[0], read()[0]
    assert found.ids.tolist() == table["id"].tolist()
    assert found.y.tolist() == expected.y.tolist()
    assert pd.DataFrame(found.X).to_dict("list") == pd.DataFrame(expected.X).to_dict("list")


def test_nested_records_give_dotted_columns_and_long_ids_keep_their_digits():
    table = votes()
    rows = [
        {
            "id": 2**70 + at,
            "gold": {"label": row.truth},
            "gpt": {"answer": row.a, "confidence": 0.5 + SCORES[at, 0] / 2} if at else None,
            "panel": {"ann": row.b} | ({"bo": row.c} if at > 40 else {}),
            "net": {"scores": SCORES[at].tolist()},
        }
        for at, row in enumerate(table.itertuples())
    ]
    Path("table.jsonl.gz").write_bytes(gzip.compress(lines(rows).encode("utf-16")))
    found = read("table.jsonl.gz", target="gold.label")[0]
    assert set(found.X) == {"gpt", "panel.ann", "panel.bo", "net.scores"}
    assert (found.ids.iloc[1], found.X["panel.bo"].count()) == (str(2**70 + 1), 19)
    assert_allclose(found.X["net.scores"], SCORES)


def test_a_list_of_records_is_read_as_long_or_refused_by_name():
    rows = [
        {"id": row.id, "by": [{"who": own, "said": getattr(row, own)} for own in "abc"]} for row in votes().itertuples()
    ]
    write(lines(rows), "table.jsonl")
    with pytest.raises(ValueError, match="'by' holds several records"):
        read("table.jsonl", target=None)
    assert len(read("table.jsonl", target=None, long=("id", "by.who", "by.said"))[0].X["crowd"]) == 60


def test_json_lines_stream_and_answers_are_written_as_json(monkeypatch):
    table = votes(words=("no", "=jä"))
    run("fit table.csv --target truth -o model.nc")
    table.loc[:40, "c"] = table.loc[7, ["a", "b"]] = None
    table.to_csv("new.csv", index=False)
    write(lines(row.dropna().to_dict() for _, row in table.iterrows()), "new.jsonl")
    expected = answers("predict model.nc new.csv")
    monkeypatch.setattr("consilience.tables.formats._CHUNK_CELLS", 200)
    run("predict model.nc new.jsonl -o out.json")
    run("predict model.nc new.jsonl -o out.jsonl")
    found = json.loads(Path("out.json").read_bytes())
    assert found == list(map(json.loads, Path("out.jsonl").read_bytes().splitlines()))
    assert [row["decision"] for row in found] == [word.lstrip("'") or None for word in expected["decision"]]
    assert [row["p_no"] for row in found] == [float(p) if p else None for p in expected["p_no"]]


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", "[" * 10**6, "more than 32 levels"),
        ("a.jsonl", '{"a":' * 40 + "1" + "}" * 40, "Row 1 .*more than 32 levels"),
        ("a.jsonl", '{"a": 1}\n{"a": 1,\n', "Row 2 of a.jsonl"),
        ("a.jsonl", '{"a": "' + "x" * 2**22 + '"}', "4,194,304 characters"),
        ("a.json", "[" + '{"a": 1},' * 2**17 + "{}]", "1,048,576 characters.*JSON Lines"),
        ("a.jsonl", lines({f"k{at}": 1} for at in range(20_001)), "20,000 columns"),
        ("a.json", "[1, 2, 3]", "a record for each row"),
        ("a.json", '{"version": 1, "config": {"a": 2}}', "a record for each row"),
        ("a.json", "a,truth\nx,no\n", "not a table in JSON"),
        ("a.csv", "<!DOCTYPE html>\n<p>Sign in, please</p>", "XML or HTML"),
        ("a.yaml", "- a: 1, 2\n- a: 2, 3", "YAML"),
    ],
    ids=range(11),
)
def test_what_is_no_table_or_is_past_a_limit_is_refused(name, text, cause, monkeypatch):
    monkeypatch.setattr(records, "MOST_CHARACTERS", 2**20)
    write(text, name)
    with pytest.raises(ValueError, match=cause):
        read(name)


def test_binary_files_are_never_parsed_as_text():
    votes().to_stata("a.dta")
    Path("a.pkl").write_bytes(pickle.dumps(votes()))
    Path("a.csv").write_bytes(Path("a.dta").read_bytes())
    SCORES.tofile("a.bin")
    np.save("a.npy", np.array([{}]), allow_pickle=True)
    np.save("b.npy", np.zeros((2, 3, 4)))
    causes = {
        "a.dta": "Stata",
        "a.pkl": "pickle",
        "a.csv": "binary",
        "a.bin": "binary",
        "a.npy": "Pickled",
        "b.npy": "shape",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            read(name)


def test_arrays_are_sources_and_join_by_position():
    table = votes()
    np.save("net.npy", SCORES.astype(">f4"))
    np.savez("more.npz", tree=SCORES[::-1], truth=table["truth"].to_numpy(str))
    table[["id", "truth"]].to_csv("gold.csv", index=False)
    table[["truth"]].to_csv("bare.csv", index=False)
    for other, sources in {"more.npz": ["net", "more"], "gold.csv": ["net"], "bare.csv": ["net"]}.items():
        found = read("net.npy", other)[0]
        assert ([name.partition(".")[0] for name in found.X], found.y.tolist()) == (sources, table["truth"].tolist())
        assert_allclose(found.X["net"], SCORES, rtol=1e-6)
    table[1:].to_csv("short.csv", index=False)
    with pytest.raises(ValueError, match="60 rows and no ids"):
        read("net.npy", "short.csv")


def test_nested_parquet_is_flattened_or_refused_by_its_column():
    table = votes()
    columns = {
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(SCORES),
        "net": [{"out": {"scores": row.tolist()}} for row in SCORES],
        "tags": pa.array([[("k", 1)]] * 60, pa.map_(pa.string(), pa.int64())),
    }
    parquet.write_table(pa.table(columns | {"truth": table["truth"]}), "table.parquet")
    with pytest.raises(ValueError, match="'tags' holds"):
        read("table.parquet")
    found = read("table.parquet", ignore=["tags"])[0].X
    assert_allclose([found["tensor"], found["net.out.scores"]], [SCORES, SCORES])


@pytest.mark.parametrize("target", ["truth", None])
def test_a_logger_s_own_line_and_its_rows_of_units_are_skipped(target):
    rows = [f"2024-05-01 00:{at:02},{at},{a:.3f},{b:.3f},{at % 2}" for at, (a, b) in enumerate(SCORES)]
    write("\n".join(["LOG1,Field,X9,47,v5,prog,hourly", "when,nr,a,b,truth", "TS,RN,V,%,", ",,Min,Avg,Smp", *rows]))
    found, printed = read(target=target)
    assert (len(found.ids), list(found.X)[:2], "2 rows of units" in printed) == (60, ["a", "b"], True)
