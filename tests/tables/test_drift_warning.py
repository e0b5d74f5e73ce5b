"""`predict` says when the sources disagree more than they did in training."""

import numpy as np
import pytest
from command_line import answers, said, votes

from consilience.models.shift.detection import Baseline


@pytest.mark.parametrize("fit", ["--target truth", "--target truth --engine belief", "--ignore truth"])
def test_predict_names_a_source_that_has_changed(fit):
    table = votes(600, ("ash", "elm", "oak"))
    said(f"fit table.csv {fit} -o model.nc")
    assert "Warning" not in said("predict model.nc table.csv -o answers.csv")
    changed = table.assign(b=np.random.default_rng(0).permutation(table["b"]), c=table["c"].mask(table.index < 100))
    changed.to_csv("new.csv", index=False)
    assert "disagree more than in training, above all 'b'." in said("predict model.nc new.csv -o answers.csv")


def test_a_long_table_is_compared_with_training_once(monkeypatch):
    votes(60)
    said("fit table.csv --target truth -o model.nc")
    votes(2000)
    monkeypatch.setattr("consilience.tables.formats._CHUNK_CELLS", 5000)
    calls, examine = [], Baseline.examine
    monkeypatch.setattr(Baseline, "examine", lambda *given: calls.append(1) or examine(*given))
    said("predict model.nc table.csv -o answers.csv")
    assert len(calls) == 1


def test_rows_to_label_skip_the_labelled_ones_and_the_fit_says_what_is_missing():
    table = votes(60)
    said("fit table.csv --target truth --missing pending -o model.nc")
    table.assign(truth=table["truth"].where(table.index < 30, "pending")).to_csv("new.csv", index=False)
    line = "predict model.nc new.csv --target truth --to-label 3"
    marked = answers(line).query("to_label != ''")
    assert (len(marked), marked.index.min() >= 30) == (3, True)
    assert "--adapt --target COLUMN" in said(line)
