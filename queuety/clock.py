"""The application's clock, which sets every due time. Tests move it with freezegun."""

# Not `from datetime import datetime`: freezegun does not patch modules whose names start with
# "queue", so the class has to be looked up at each call.
import datetime


def now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)
