import pytest

from tests.deploy.network import Network


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    yield network
    network.close()
