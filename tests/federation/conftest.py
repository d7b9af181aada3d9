import pytest

from support.federation import Consortium


@pytest.fixture
def consortium(tmp_path):
    return Consortium(tmp_path)
