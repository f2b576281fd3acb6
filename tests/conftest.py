import os
from contextlib import suppress
from pathlib import Path

import pytest

from dagdispatch import RefusedError, load
from tests.support import nursery
from tests.support.environment import inherited
from tests.support.fleet import Fleet
from tests.support.islands import Islands
from tests.support.laptop import Laptop


@pytest.fixture(scope="session", autouse=True)
def own_settings():
    """The tests may be a task of a fleet, or be run by someone who has one."""
    with pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - inherited().keys():
            if not name.startswith("DAGDISPATCH_TEST_"):
                patch.delenv(name)
        with nursery.opened():
            yield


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


@pytest.fixture
def islands(tmp_path):
    islands = Islands(tmp_path)
    yield islands
    islands.close()


@pytest.fixture(scope="session")
def far_fleets():
    fleets = {}
    yield fleets
    for each in fleets.values():
        each.close()


@pytest.fixture(params=["mounts", "no mounts"])
def far(request, far_fleets, tmp_path_factory):
    """Two workers that share nothing, which other tests use too. Each has a queue of its own."""
    if request.param not in far_fleets:
        islands = far_fleets[request.param] = Islands(tmp_path_factory.mktemp("far"))
        islands.mounts = request.param == "mounts"
        islands.dispatcher()
        for queue in ("one", "two"):
            islands.island(2, "-q", "default", "-q", queue, mounts=islands.mounts)
    return far_fleets[request.param]


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    from tests.support.s3 import S3Server

    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.close()


@pytest.fixture(scope="session")
def common_fleet(tmp_path_factory):
    fleet = Fleet(tmp_path_factory.mktemp("common")).start(4)
    yield fleet
    fleet.close()


@pytest.fixture
def started(common_fleet):
    """A dispatcher and four slots that other tests use too, for a test that harms neither."""
    common_fleet.marks.path.write_text("")
    yield common_fleet
    session = common_fleet.client.session
    for id in session.channel.one("SMEMBERS", session.keys.active):
        with suppress(RefusedError):
            common_fleet.client.run(id.decode()).cancel(force=True)
        common_fleet.client.run(id.decode()).wait(60)
    for gate in common_fleet.folder.glob("marks.*"):
        gate.unlink()
