import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cases(tmp_path):
    """Copy the awkward tables from the folder beside the checkout, or skip the test."""
    folder = Path(__file__).parents[3] / "shared" / "cases" / "files"
    if not folder.is_dir():
        pytest.skip("the awkward tables are not in ../shared/cases/files")
    for path in folder.iterdir():
        shutil.copyfile(path, tmp_path / path.name)
