import pytest
from guarded import serving, users_folder


@pytest.fixture
def folder(tmp_path):
    return users_folder(tmp_path)


@pytest.fixture
def service():
    with serving() as running:
        yield running
