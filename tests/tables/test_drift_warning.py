"""`predict` says when the sources disagree more than they did in training."""

import numpy as np
import pytest
from command_line import said, votes


@pytest.mark.parametrize("fit", ["--target truth", "--target truth --engine belief", "--ignore truth"])
def test_predict_names_a_source_that_has_changed(fit):
    table = votes(600, ("ash", "elm", "oak"))
    said(f"fit table.csv {fit} -o model.nc")
    assert "Warning" not in said("predict model.nc table.csv -o answers.csv")
    changed = table.assign(b=np.random.default_rng(0).permutation(table["b"]), c=table["c"].mask(table.index < 100))
    changed.to_csv("new.csv", index=False)
    assert "disagree more than in training, above all 'b'." in said("predict model.nc new.csv -o answers.csv")
