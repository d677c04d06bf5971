"""Which kind of file `turnout decide` was given, and which it is to write."""

from contextlib import suppress
from pathlib import Path

from turnout.heads.errors import TurnoutError
from turnout.heads.outputs import check_folder_of
from turnout.heads.textfiles import check_is_file, json_lines
from turnout.training.importing.readers.table import has_table_suffix

SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx")


def holds_cases(path: Path) -> bool:
    """Any other file is a table. A file of cases may have any name, and a table may be JSON too."""
    if path.is_dir():  # A folder of images is read as a table.
        return False
    check_is_file(path)
    with suppress(TurnoutError):
        for _, first in json_lines(path):
            if isinstance(first, dict):
                return "questions" in first
            break
    return not has_table_suffix(path) and ".json" not in map(str.lower, path.suffixes)


def is_spreadsheet(output: Path) -> bool:
    return output.suffix.lower() in SPREADSHEET_SUFFIXES


def check_output(source: Path, output: Path) -> None:
    check_folder_of(output)
    if output.exists() and source.exists() and output.samefile(source):
        raise TurnoutError(f"{output} is the file to answer itself. Choose another output.")
    if output.suffix.lower() in (".parquet", ".xls", ".xlsm", ".ods"):
        raise TurnoutError(f"Answers cannot be written as {output.suffix}. Choose .jsonl, .csv, .tsv or .xlsx.")
