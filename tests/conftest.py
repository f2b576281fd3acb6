import os
from pathlib import Path

import pytest

from dagdispatch import load
from tests.support.fleet import Fleet
from tests.support.laptop import Laptop


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real graphs with expected values. It is not part of this repository."""
    folder = os.environ.get("DAGDISPATCH_TEST_DATA")
    if not folder:
        pytest.skip("DAGDISPATCH_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture
def read(tmp_path):
    def write_and_load(text, **others):
        for name, content in {"graph": text, **others}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / f"{name}.yaml").write_text(content, encoding="utf-8")
        return load(tmp_path / "graph.yaml")

    return write_and_load


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture
def laptop(tmp_path):
    laptop = Laptop(tmp_path.resolve())
    yield laptop
    laptop.close()
