import pytest

from queuety.handlers import typed
from tests.typed.annotated import (
    echo,
    received,
    relay,
)


@pytest.fixture(autouse=True)
def _fresh():
    received.clear()
    typed.types_of.cache_clear()
    yield
    typed.types_of.cache_clear()


@pytest.fixture
def annotate(monkeypatch):
    """Deploy `echo` and `relay` with other annotations."""

    def annotate(argument, result=None):
        for function in (echo.function, relay.function):
            monkeypatch.setitem(function.__annotations__, "value", argument)
        monkeypatch.setitem(echo.function.__annotations__, "return", result or argument)
        typed.types_of.cache_clear()

    return annotate
