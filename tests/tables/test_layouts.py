"""Long tables, bookkeeping columns, and logs that are merged by time."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from command_line import answers, read, refusal, run, votes, write

import consilience as cs
from consilience.tables.cells import Dialect


def long_table(items, raters, each, words=("ham", "spam", "eggs"), seed=0):
    rng = np.random.default_rng(seed)
    item = np.repeat(np.arange(items), each)
    truth = rng.integers(len(words), size=items)[item]
    said = np.where(rng.random(len(item)) < 0.8, truth, rng.integers(len(words), size=len(item)))
    who = np.concatenate([rng.permutation(raters)[:each] for _ in range(items)])
    return pd.DataFrame({"Arzt": who, "Fall": item, "Urteil": np.array(words)[said], "truth": np.array(words)[truth]})


@pytest.mark.parametrize("target", ["truth", None])
@pytest.mark.parametrize("shape", [(12, 30, 30), (60, 3, 3), (300, 60, 3), (40, 5, 4, (0, 1))])
def test_a_long_table_is_told_by_its_shape(shape, target):
    table, rng = long_table(*shape), np.random.default_rng(1)
    table = table.assign(Sekunden=rng.random(len(table)) * 60, Status="ok", Bild=table["Fall"].map("b{}.png".format))
    table.sample(frac=1, random_state=0).to_csv("table.csv", index=False)
    assert read(target=target)[0].notes["long"] == ["Fall", "Arzt", "Urteil"]


def test_where_the_roles_are_in_doubt_it_gives_the_option_to_paste():
    table = long_table(40, 5, 5, (1, 2, 3)).drop(columns="truth").rename(columns={"Fall": "Fall Nr"})
    table.assign(sicher=np.random.default_rng(0).integers(4, 9, 200)).to_csv("table.csv", index=False)
    assert "--long 'Fall Nr,Arzt,Urteil'," in refusal("fuse table.csv")
    assert len(answers("fuse table.csv --long 'Fall Nr,Arzt,Urteil'")) == 40


def test_busy_raters_who_always_say_the_same_are_not_taken_for_items():
    rng, load = np.random.default_rng(0), 1 / np.arange(1, 31) ** 2
    who = np.concatenate([rng.choice(30, 4, replace=False, p=load / load.sum()) for _ in range(200)])
    pd.DataFrame({"u": who, "v": np.arange(800) // 4, "w": who % 2}).to_csv("table.csv", index=False)
    assert "--long v,u,w" in refusal("fuse table.csv")


def test_numbers_of_cases_and_raters_never_become_classes():
    table = long_table(40, 5, 5, (0, 1, 2)).drop(columns="truth")
    pd.concat([table, table]).to_csv("table.csv", index=False)
    assert "--long" in refusal("fuse table.csv")


@pytest.mark.parametrize("target", ["truth", None])
def test_a_wide_table_with_a_key_of_two_columns_stays_wide(target):
    votes(site=np.arange(60) // 5, visit=np.arange(60) % 5).drop(columns="id").to_csv("table.csv", index=False)
    found = read(target=target, identifier="site,visit")[0]
    assert (list(found.X)[:3], found.ids.iloc[6], found.notes["carried"]) == (list("abc"), "1|1", ["site", "visit"])
    assert not {"site", "visit"} & set(read(target=None)[0].X)
    assert not read()[0].notes["long"]


def test_a_table_with_a_row_for_each_rater_is_read_the_other_way_round():
    table = votes().set_index("id").drop(columns="truth")
    table.T.assign(started="2024-03-01 10:00", seconds=[61, 80, 75]).to_csv("turned.csv", index_label="respondent")
    table.to_csv("table.csv", index_label="item")
    pd.testing.assert_frame_equal(answers("fuse turned.csv --transpose"), answers("fuse table.csv"))


CLOCKS = {
    "x9": np.arange(60) * 0.25 + np.random.default_rng(0).normal(0, 0.01, 60),
    "left": 500 - np.arange(60) * 5.5,
    "again": np.arange(60) % 30 / 10,
    "elapsed_ms": np.cumsum(np.random.default_rng(0).exponential(5, 60)),
    "u": 1.7e9 + np.cumsum(np.random.default_rng(0).exponential(5, 60)),
    "kfold": np.arange(60) % 5,
}


def test_clocks_and_folds_are_carried_but_sorted_readings_are_not():
    votes(**CLOCKS, height=np.sort(np.random.default_rng(0).normal(9, 2, 60)))
    found = read()[0]
    assert (list(found.X), set(found.notes["carried"])) == (["a", "b", "c", "height"], set(CLOCKS))
    assert "x9" in read(kinds={"x9": cs.Measurement()})[0].X


def test_bookkeeping_in_a_source_s_file_is_not_needed_to_predict():
    rng, y = np.random.default_rng(0), np.arange(200) % 2
    Path("test").mkdir()
    pd.DataFrame({"id": range(200), "y": y}).to_csv("train.csv", index=False)
    for name in ("lgb", "net"):
        table = pd.DataFrame({"id": range(200), "y": (0.3 * y + 0.7 * rng.random(200)).round(4)})
        table.to_csv(f"test/{name}.csv", index=False)
        table.assign(part=rng.integers(5, size=200), actual=y, tick=np.arange(200) / 7).to_csv(
            f"{name}.csv", index=False
        )
    assert "--target FILE.y" in refusal("fit lgb.csv net.csv train.csv --target y -o model.nc")
    printed = " ".join(run("fit lgb.csv net.csv train.csv --target train.y -o model.nc").output.split())
    for said in ("'net.part' (a fold)", "'net.actual' (a copy of the target)", "'net.tick' (counts rows or time)"):
        assert said in printed
    full, bare = (answers(f"predict model.nc {folder}lgb.csv {folder}net.csv") for folder in ("", "test/"))
    pd.testing.assert_frame_equal(full[list(bare)], bare)


def test_options_name_a_column_in_every_file_and_ids_match_as_numbers():
    table, rng = votes().assign(id=np.arange(60) / 2), np.random.default_rng(0)
    for name in "abc":
        own = table[["id", name]].assign(took=rng.random(60) * 90, sure=rng.random(60), by=name)
        own.to_csv(f"{name}.csv", index=False, float_format="%.2f" if name == "b" else "%g")
    found = read("a.csv", "b.csv", "c.csv", target=None, ignore=["sure"])[0]
    assert pd.DataFrame(found.X).to_dict("list") == table[list("abc")].to_dict("list")
    assert found.ids.tolist()[:3] == ["0", "0.5", "1"]


def log(name, times, values, **more):
    pd.DataFrame({"t": times, name: values} | more).to_csv(f"{name}.csv", index=False)


def test_each_row_has_the_last_reading_that_is_not_stale():
    rng = np.random.default_rng(0)
    taken = np.delete(np.arange(0.5, 120, 3) + rng.uniform(0, 0.4, 40), range(20, 28))
    log("slow", taken[::-1], (values := rng.normal(size=32).round(4))[::-1])
    log("fast", np.arange(480) / 4, (fast := rng.normal(size=480).round(4)))
    log("truth", np.arange(120), np.arange(120) // 30)
    found = read("slow.csv", "fast.csv", "truth.csv", time="t")[0]
    life = 2 * np.quantile(np.diff(taken), 0.75)
    last = [max((at for at in range(32) if 0 <= now - taken[at] <= life), default=None) for now in range(120)]
    np.testing.assert_array_equal(found.X["slow"], [np.nan if at is None else values[at] for at in last])
    np.testing.assert_array_equal(found.X["fast"], fast[::4])
    assert found.timing.times["slow"].tolist() == [
        b is not None and a == b for a, b in zip([None, *last], last, strict=False)
    ]
    assert "fast" not in found.timing.times


def test_recordings_are_merged_apart_and_clocks_must_be_comparable():
    times, rng = np.tile(np.arange(30), 2), np.random.default_rng(0)
    log("a", times + 0.5, rng.normal(size=60), walker=np.repeat(["x", "y"], 30))
    log("truth", times, times // 15, walker=np.repeat(["Y", "X"], 30))
    found = read("a.csv", "truth.csv", time="t", sequence="walker")[0]
    expected = pd.read_csv("a.csv").groupby("walker")["a"].shift()
    np.testing.assert_allclose(found.X["a"][found.timing.sequences == "X"], expected[:30])
    with pytest.raises(ValueError, match=r"row 32 of a.*--sequence"):
        read("a.csv", "truth.csv", time="t")
    log("a", 1000 + np.arange(60), rng.normal(size=60), walker="x")
    with pytest.raises(ValueError, match="one clock"):
        read("a.csv", "truth.csv", time="t", sequence="walker")


def test_a_log_of_changes_never_goes_stale_and_may_hold_the_target():
    changes = {"door": {"23:00": "on", "23:01": "off", "03:00": "on"}, "home": {"23:01": "no", "00:30": "yes"}}
    write("what,state,at\n" + "".join(f"{n},{s},{t}\n" for n, own in changes.items() for t, s in own.items()))
    found = read(target="home", time="at", long=("at", "what", "state"))[0]
    assert found.ids.tolist() == ["23:00", "23:01", "00:30", "03:00"]
    assert (found.X["door"].tolist(), found.y.tolist()) == (["on", "off", "off", "on"], [None, "no", "yes", "yes"])
    assert "--time" in refusal("fuse table.csv")
    run("fit table.csv --long what,state --time at --target home -o model.nc")
    assert answers("predict model.nc table.csv")["sources"].tolist() == ["1"] * 4


def test_filtering_merged_logs_never_looks_ahead_and_finds_no_freeze():
    rng, y = np.random.default_rng(0), np.arange(400) // 40 % 2
    log("truth", np.arange(400), y)
    log("slow", np.arange(0, 400, 10), rng.normal(y[::10], 0.3))
    log("fast", np.arange(1600) / 4, rng.normal(y.repeat(4), 1))
    run("fit slow.csv fast.csv truth.csv --target truth --time t -o model.nc")
    whole = answers("predict model.nc slow.csv fast.csv --no-look-ahead")
    assert (len(whole), set(whole["sources"]), whole["failed"].str.contains("frozen").any()) == (1600, {"2"}, False)
    for name in ("slow", "fast"):
        pd.read_csv(f"{name}.csv").query("t < 205").to_csv(f"{name}.csv", index=False)
    pd.testing.assert_frame_equal(answers("predict model.nc slow.csv fast.csv --no-look-ahead"), whole[:820])


@pytest.mark.parametrize("word", ["Unavailable", "unknown"])
def test_an_outage_in_the_target_of_a_log_is_no_label(word):
    changes = {"door": {1: "on", 2: "off", 30: "on"}, "home": {2: "no", 9: word, 11: "yes", 50: word}}
    write("what,state,at\n" + "".join(f"{n},{s},{t}\n" for n, own in changes.items() for t, s in own.items()))
    log_of = {"target": "home", "time": "at", "long": ("at", "what", "state")}
    found, printed = read(**log_of)
    assert found.y.tolist() == [None, "no", None, "yes", "yes", None]
    assert f"Read as missing: {word!r} in 2 cells of 'home'" in printed
    assert read(**log_of, dialect=Dialect(keep=(word,)))[0].y.tolist()[-1] == word


def test_a_source_of_a_log_may_be_spelt_in_several_ways():
    write("what,state,at\ndoor,on,1\nDoor,off,2\nhome,no,2\nHOME,yes,11\ndoor,on,30\n")
    found = read(target="home", time="at", long=("at", "what", "state"))[0]
    assert [values.tolist() for values in found.X.values()] == [["on", "off", "off", "on"]]
    assert found.y.tolist() == [None, "no", "yes", "yes"]
