"""State and outputs as an operator may see them: public, masked, and of a readable size."""

import json
from itertools import islice

from django.views.debug import SafeExceptionReporterFilter

from queuety import codec
from queuety.text import printable

MOST_ITEMS = 50
MOST_VALUES = 1000
LONGEST_STRING = 1000


def show_state(encoded: str) -> str:
    """Empty if there is nothing public to show."""
    try:
        state = codec.public(codec.decode(encoded))
    except Exception:
        return "This value cannot be decoded."
    return json.dumps(_Abridger().abridge(state), indent=2, ensure_ascii=False) if state else ""


class _Abridger:
    def __init__(self) -> None:
        self._room = MOST_VALUES

    def abridge(self, value: object) -> object:
        self._room -= 1
        shown = max(0, min(MOST_ITEMS, self._room))
        if isinstance(value, dict):
            entries = {
                printable(key, LONGEST_STRING): self._mask_or_abridge(key, item)
                for key, item in islice(value.items(), shown)
            }
            return entries | ({"…": _more(len(value) - shown)} if len(value) > shown else {})
        if isinstance(value, list):
            items = [self.abridge(item) for item in value[:shown]]
            return items + [_more(len(value) - shown)] * (len(value) > shown)
        if isinstance(value, int) and value.bit_length() > 1000:
            return f"a number of {value.bit_length():,} bits"
        if value is None or isinstance(value, int | float):
            return value
        return printable(str(value), LONGEST_STRING)

    def _mask_or_abridge(self, key: str, value: object) -> object:
        if SafeExceptionReporterFilter.hidden_settings.search(key):
            return SafeExceptionReporterFilter.cleansed_substitute
        return self.abridge(value)


def _more(count: int) -> str:
    return f"and {count:,} more"
