import json
import subprocess
import sysconfig
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def testdata():
    return Path(__file__).parents[2] / "testdata"


@pytest.fixture(scope="session")
def expected(testdata):
    """What transformers and NumPy gave for a stand-in."""
    return lambda model: json.loads((testdata / "expected" / f"{model}.json").read_text())


@pytest.fixture(scope="session")
def command():
    """Runs one of the commands that the wheel installs."""

    def run(name, *arguments):
        program = Path(sysconfig.get_path("scripts")) / name
        return subprocess.run([program, *arguments], capture_output=True, text=True, check=False)

    return run


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
