"""A cell as text. A table gives the same texts whether it was saved as CSV, as a workbook or as Parquet."""

import math
import re
import unicodedata
from datetime import date, datetime, time
from typing import Any

from pydantic_core import to_json

# What a spreadsheet shows for a formula that failed: in English, in other languages (#WERT!), and in LibreOffice.
SPREADSHEET_ERROR = re.compile(r"#(N/A|N/D|NV|DIV/0!|(NAME|NOM|NOME|NAAM|¿NOMBRE)\?|¡?[A-Z]{3,9}!)|Err:5\d\d")


def cell_text(value: Any) -> str:
    """Without the spaces around it. An empty cell gives the empty string."""
    match value:
        case str():
            return value.strip().replace("\r\n", "\n")
        case None:
            return ""
        case bool():
            return str(value).upper()  # As a spreadsheet saves it.
        case float() if math.isnan(value):
            return ""
        case float():  # A workbook has only floats, of which a spreadsheet shows 15 digits.
            return str(int(value)) if value.is_integer() else f"{value:.15g}"
        case datetime() if value.time() == time() and value.tzinfo is None:
            return value.date().isoformat()
        case datetime():
            return value.isoformat(" ")
        case date() | time():
            return value.isoformat()
        case bytes():
            return cell_text(value.decode(errors="backslashreplace"))
        case dict() | list():
            return to_json(value, bytes_mode="base64", inf_nan_mode="null", fallback=str).decode()
    return str(value)


def plain(text: str) -> str:
    """The same for texts that differ only in letter case, spacing or Unicode form."""
    visible = text.replace("\ufeff", "").replace("\u200b", "")  # A byte-order mark, and a space of no width.
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())
