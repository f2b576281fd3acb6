import pytest

from tests.support.by_hand import KINDS, store_on


@pytest.fixture(params=KINDS)
def store(request, tmp_path):
    with store_on(request.param, tmp_path) as store:
        yield store
