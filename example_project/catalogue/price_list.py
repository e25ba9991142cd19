"""Reading and checking a price list, as a person or a spreadsheet saved it."""

import csv
import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from django import forms

COLUMNS = ("sku", "name", "price", "released_on")
LARGEST_FILE = 5 * 2**20
MOST_PROBLEMS_SHOWN = 5

_CLEAR_DATES = (
    "%Y/%m/%d",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d %B %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
    "%B %d, %Y",
)
_EITHER_WAY_DATES = ("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y")
# A price has at most two decimals, so a mark before three digits groups thousands.
_PRICE = re.compile(
    r"(?P<whole>\d+|[1-9]\d{0,2}(?P<group>[,.' ])\d{3}(?:(?P=group)\d{3})*)"
    r"(?:(?!(?P=group))[.,](?P<cents>\d{1,2}))?"
)


class BadPriceList(Exception):
    pass


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The text of each row below the header, with its `line` number."""
    if path.stat().st_size > LARGEST_FILE:
        raise BadPriceList(f"{path.name} is over {LARGEST_FILE // 2**20} MiB. Split it up.")
    try:
        for separator in ",;\t|":
            with path.open(encoding="utf-8-sig", newline="") as file:
                reader = csv.reader(file, delimiter=separator, skipinitialspace=True)
                for cells in reader:
                    header = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
                    if set(COLUMNS) <= set(header):
                        rows = (_row(header, cells, reader.line_num) for cells in reader)
                        return [row for row in rows if any(row[name] for name in COLUMNS)]
    except UnicodeDecodeError:
        raise BadPriceList(f"{path.name} is not UTF-8. Save it as 'CSV UTF-8'.") from None
    except csv.Error as error:
        raise BadPriceList(f"{path.name} is not a CSV file: {error}.") from None
    raise BadPriceList(f"{path.name} has no header with the columns {', '.join(COLUMNS)}.")


def _row(header: list[str], cells: list[str], line: int) -> dict[str, Any]:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise BadPriceList(f"Line {line} has more cells than the header. Is a quote missing?")
    named = dict(zip(header, cells, strict=False))
    return {name: " ".join(named.get(name, "").split()) for name in COLUMNS} | {"line": line}


class ProductForm(forms.Form):
    sku = forms.CharField(max_length=40)
    name = forms.CharField(max_length=200)
    price = forms.CharField()
    released_on = forms.CharField(required=False)

    def clean_sku(self) -> str:
        return str(self.cleaned_data["sku"]).upper()

    def clean_price(self) -> Decimal:
        text = self.cleaned_data["price"]
        if re.fullmatch(r"\d(\.\d+)?E[+-]\d\d", text):  # A spreadsheet's scientific format.
            text = f"{Decimal(text).normalize():f}"
        match = _PRICE.fullmatch(text)
        if not match or len(whole := re.sub(r"\D", "", match["whole"])) > 8:
            raise forms.ValidationError(f"{text!r} is not a price such as 1249.50.")
        if match["group"] in (".", ",") and not match["cents"]:
            raise forms.ValidationError(f"{text!r} is ambiguous. Give it two decimals.")
        return Decimal(f"{whole}.{match['cents'] or 0:0<2}")

    def clean_released_on(self) -> date | None:
        if not (text := self.cleaned_data["released_on"]):
            return None
        readings = set()
        with suppress(ValueError):
            readings.add(datetime.fromisoformat(text).date())
        for spelling in () if readings else _CLEAR_DATES + _EITHER_WAY_DATES:
            with suppress(ValueError):
                readings.add(datetime.strptime(text, spelling).date())  # noqa: DTZ007
        if len(readings) != 1:
            problem = "could have the day or the month first" if readings else "is not a date"
            raise forms.ValidationError(f"{text!r} {problem}. Write it as 2026-12-31.")
        return readings.pop()


def clean_rows(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Raises BadPriceList, naming lines and values, unless every row is right."""
    products, problems = {}, []
    for row in rows:
        form = ProductForm(row)
        for column, errors in form.errors.items():
            problems.append(f"Line {row['line']}, {column}: {errors[0]}")
        if (sku := form.cleaned_data.get("sku")) and sku in products:
            problems.append(f"Line {row['line']}, sku: {sku!r} is on an earlier line too.")
        products[sku] = form.cleaned_data
    if hidden := len(problems[MOST_PROBLEMS_SHOWN:]):
        problems[MOST_PROBLEMS_SHOWN:] = [f"And {hidden:,} more."]
    if problems or not products:
        raise BadPriceList(" ".join(problems) or "There are no rows below the header.")
    return list(products.values())
