"""`turnout import`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from turnout.cli.options import Overwrite


def import_(
    traces: Annotated[list[Path], Argument(help="Trace files, tables or recordings, or folders of traces.")],
    output: Annotated[Path, Option("--output", "-o", help="The file of cases to write.")],
    tools: Annotated[Path | None, Option(help="Tool definitions, for traces that list none.")] = None,
    group_by: Annotated[str | None, Option(help="The field or column that names the task.")] = None,
    state_tokens: Annotated[
        int | None, Option(help="The most tokens of an agent's history in a case.  [default: 768]")
    ] = None,
    error_pattern: Annotated[str | None, Option(help="A regular expression for failed results with no flag.")] = None,
    mask: Annotated[bool, Option(help="Mask keys, tokens and passwords.")] = True,
    opinions: Annotated[bool, Option(help="For a recording: also learn from the upstream's answers.")] = True,
    text_column: Annotated[str | None, Option(help="For a table: the column with the text.")] = None,
    label_column: Annotated[str | None, Option(help="For a table: the column with the right answer.")] = None,
    instructions: Annotated[str | None, Option(help="For a table: the question that its labels answer.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn agent traces, or a table of text and label, into cases."""
    from turnout.training.importing.job import Import
    from turnout.training.importing.readers.table import Columns
    from turnout.training.state import StateOptions

    state = StateOptions(mask_secrets=mask, **_given(state_tokens=state_tokens, error_pattern=error_pattern))
    columns = Columns(text_column, label_column, group_by)
    job = Import(
        paths=traces,
        state=state,
        tools=tools,
        group_by=group_by,
        columns=columns,
        opinions=opinions,
        **_given(instructions=instructions),
    )
    print(*job.write(output, overwrite), f"Wrote {output}", sep="\n")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
