import pytest
from rehearsing import NEWEST, OLDEST


@pytest.fixture
def oldest(checker):
    return checker(OLDEST)


@pytest.fixture
def newest(checker):
    return checker(NEWEST, "rtx-5090")


@pytest.fixture(params=["oldest", "newest"])
def either(request, checker):
    return request.getfixturevalue(request.param)
