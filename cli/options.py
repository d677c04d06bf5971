"""Options that several commands share. The engine's are made from the fields of its `Settings`."""

from collections.abc import Callable, Collection
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_origin

from typer import BadParameter, Option

from turnout.engine.settings import Settings

Command = TypeVar("Command", bound=Callable[..., None])
SERVER_ONLY = ("max_batch_tokens", "max_queue")
GATE_FAILED = 3  # An exit status. An error exits with 1, and a wrong option with 2.


def _option_for(setting: str) -> Any:
    field = Settings.model_fields[setting]
    least = next((limit.ge for limit in field.metadata), None)
    return Option(envvar=f"TURNOUT_{setting.upper()}", help=field.description, min=least)


def engine_options(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the engine's options. It receives them in its `**` parameter, ready for `Decider`."""

    def add_options(command: Command) -> Command:
        # typer reads a command's options from its signature.
        parameters = [each for each in signature(command).parameters.values() if each.kind != Parameter.VAR_KEYWORD]
        for name, field in Settings.model_fields.items():
            if field.description and name not in without:
                # A choice stays text here, so that `Settings` refuses a wrong one as it does in Python.
                kind = str if get_origin(field.annotation) is Literal else field.annotation
                annotation = Annotated[kind, _option_for(name)]  # type: ignore[valid-type]
                parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation))
        command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return add_options


def check_report_path(path: Path) -> None:
    """A report is written last, so a path that cannot be written must be refused before the work."""
    if path.is_dir() or not path.parent.is_dir():
        raise BadParameter(f"{path} is a folder, or its folder does not exist.")


Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
# For the commands that read tables.
TextColumns = Annotated[
    list[str] | None, Option("--text-column", help="For a table: a column with the text. Repeat it for several.")
]
ImageColumn = Annotated[
    str | None, Option("--image-column", help="For a table: a column with each image's path, from the table's folder.")
]
QuestionsFile = Annotated[
    Path | None, Option("--questions", help="For a table: a JSON file of its questions by name, as in a request.")
]
Sheets = Annotated[list[str] | None, Option("--sheet", help="For a workbook: a sheet to read. Repeatable.")]
Encoding = Annotated[
    str | None, Option(help="For CSV and TSV that is not in UTF-8, UTF-16 or Windows-1252: its encoding, such as gbk.")
]
# For training, which loads a model but starts no engine.
Device = Annotated[str, _option_for("device")]
Dtype = Annotated[str, _option_for("dtype")]
