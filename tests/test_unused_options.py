"""An option that cannot take effect is refused."""

import numpy as np
import pytest
from command_line import refusal, said, votes
from samples import independent

import consilience as cs
from consilience import evidence

X, y = independent(120, classes=3)


def test_a_plan_takes_an_index_beside_readings_only_if_it_is_theirs():
    plan, table = cs.BayesFusion.naive().fit(X, y).plan(dict.fromkeys(X, 1), budget=2), cs.table(X)
    name = next(iter(X))
    for given in (table, X | {name: X[name].__getitem__}):
        for index in (10, range(10), table.index[::-1]):
            with pytest.raises(ValueError, match="index= differs from the rows of X"):
                plan.run(given, index=index)
        for index in (np.int64(120), table.index):
            assert plan.run(given, index=index).identical(plan.run(given))


@pytest.mark.parametrize(("option", "value"), [("alpha", 0), ("delta", "min"), ("lam", 0.5)])
def test_a_rule_of_ones_own_refuses_the_options_of_others(option, value):
    with pytest.raises(ValueError, match=f"not passed {option}"):
        cs.BeliefFusion(rule=evidence.combine, **{option: value}).fit(X, y)
    with pytest.raises(ValueError, match=f"not passed {option}"):
        evidence.combine_scores(np.full((1, 2, 2), 0.5), rule=evidence.combine, **{option: value})


def test_the_automatic_rule_does_not_drop_alpha_to_keep_its_budget():
    assert cs.BeliefFusion(alpha=0.5).fit(X, y).rule_ == "dpcr"
    with pytest.raises(ValueError, match="which has no alpha"):
        cs.BeliefFusion(alpha=0.5, budget=5).fit(X, y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((f"table.csv --kind a={kind}:yes", "take a class") for kind in ("measurement", "category", "answer")),
        ("table.csv --kind a=scores:", "Name a class after the colon"),
        ("table.csv --kind a=measurement --kind a=category", "--kind is both"),
        ("table.csv --kind a=category --ignore A", "both --kind and --ignore"),
        ("table.csv --threshold yes=0.2 --threshold YES=0.4", "--threshold is both"),
        ("table.csv --cost yes=2 --cost yes=4", "--cost is both"),
        ("table.csv --sheet first", "--sheet goes with Excel files"),
        ("table.parquet --encoding cp1252", "--encoding goes with text files"),
        ("table.parquet --header v,w,x,y,z", "--header goes with text and Excel files"),
        ("table.csv table.parquet --long id,who,said", "None of the files has all the columns of --long"),
    ],
)
def test_a_command_refuses_what_it_would_ignore(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    votes().to_parquet("table.parquet")
    assert message in refusal(f"fuse {arguments} --target truth")


def test_an_option_need_apply_to_only_one_of_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = votes()
    table[["id", "a", "truth"]].to_parquet("a.parquet")
    table[["id", "b"]].to_csv("b.csv", index=False)
    assert "Read 60 rows" in said("fit a.parquet b.csv --target truth --encoding cp1252 -o model.nc")
