"""The application's clock, which sets every due time. Tests move it with freezegun."""

from datetime import UTC, datetime


def now() -> datetime:
    return datetime.now(UTC)
