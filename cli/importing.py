"""`turnout import`"""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, BadParameter, Option

from turnout.cli.options import Encoding, ImageColumn, Overwrite, QuestionsFile, Sheets, TextColumns


def import_(
    traces: Annotated[
        list[Path], Argument(help="Trace files, tables or recordings, or folders of traces or of images.")
    ],
    output: Annotated[Path | None, Option("--output", "-o", help="The file of cases to write.")] = None,
    show: Annotated[
        int, Option(min=0, metavar="N", help="Print the first N runs with their labels. --output may then be left out.")
    ] = 0,
    tools: Annotated[Path | None, Option(help="Tool definitions, for traces that list none.")] = None,
    group_by: Annotated[str | None, Option(help="The field or column that names the task.")] = None,
    state_tokens: Annotated[
        int | None, Option(help="The most tokens of an agent's history in a case.  [default: 768]")
    ] = None,
    error_pattern: Annotated[str | None, Option(help="A regular expression for failed results with no flag.")] = None,
    state_version: Annotated[
        int | None, Option(help="The layout of an agent's state: 1 is that of Turnout 0.3.0.  [default: 2]")
    ] = None,
    ask: Annotated[
        list[str] | None,
        Option(help="Also ask of each step: task_done, run_succeeds, next_command or FILE.py:function. Repeatable."),
    ] = None,
    outcomes: Annotated[Path | None, Option(help="JSON with each run's outcome, under its id or its task's.")] = None,
    mask: Annotated[bool, Option(help="Mask keys, tokens and passwords.")] = True,
    opinions: Annotated[bool, Option(help="For a recording: also learn from the upstream's answers.")] = True,
    text_columns: TextColumns = None,
    label_columns: Annotated[
        list[str] | None,
        Option("--label-column", help="For a table: a column with the right answers. Repeat it for several."),
    ] = None,
    image_column: ImageColumn = None,
    box: Annotated[
        Literal["pixels", "fractions"] | None,
        Option(help="For a table: each row has a box in these units, in xmin, ymin, xmax and ymax, or left, top, ..."),
    ] = None,
    questions: QuestionsFile = None,
    instructions: Annotated[str | None, Option(help="For a table: the wording of its only question.")] = None,
    sheets: Sheets = None,
    encoding: Encoding = None,
    repeat_questions: Annotated[
        bool, Option("--repeat-questions", help="Write even a long list of options in full on every line.")
    ] = False,
    overwrite: Overwrite = False,
) -> None:
    """Turn agent traces, labelled tables, or a folder of images for each label, into cases."""
    if output is None and not show:
        raise BadParameter("name the file of cases to write, or pass --show 3 to look first.", param_hint="'--output'")

    from turnout.training.importing.job import Import
    from turnout.training.importing.readers.table import FileOptions
    from turnout.training.importing.runs import OutcomesFile
    from turnout.training.importing.step_questions import asker
    from turnout.training.importing.steps import Asking
    from turnout.training.importing.table_cases import TableOptions
    from turnout.training.state import StateOptions

    state = StateOptions(
        mask_secrets=mask, error_pattern=error_pattern, **_given(state_tokens=state_tokens, state_version=state_version)
    )
    asking = Asking(askers=[asker(name) for name in ask or ()], outcomes=OutcomesFile(outcomes) if outcomes else None)
    tables = TableOptions(
        text_columns=text_columns or (),
        label_columns=label_columns or (),
        questions=questions,
        instructions=instructions,
        image_column=image_column,
        box=box,
        files=FileOptions(encoding=encoding, sheets=sheets or ()),
    )
    job = Import(
        paths=traces,
        state=state,
        asking=asking,
        tools=tools,
        group_by=group_by,
        tables=tables,
        opinions=opinions,
        show=show,
        share_questions=not repeat_questions,
    )
    lines = [*job.write(output, overwrite), f"Wrote {output}"] if output else job.describe()
    print(*lines, sep="\n")


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
