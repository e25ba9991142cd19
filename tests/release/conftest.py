import pytest

from tests.support.driving import is_mysql


@pytest.fixture(autouse=True)
def _not_on_mysql(django_db_blocker):
    with django_db_blocker.unblock():
        if is_mysql():
            pytest.skip("No release so far has run on MySQL.")
