"""`turnout decide`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from turnout.cli.options import SERVER_ONLY, Overwrite, engine_options
from turnout.heads.errors import TurnoutError


@engine_options(without=SERVER_ONLY)
def decide(
    cases: Annotated[Path, Argument(help="JSON Lines, each with a state and questions. May be gzipped.")],
    output: Annotated[Path, Option("--output", "-o", help="JSON Lines: one reply for each case, in order.")],
    model: Annotated[str | None, Option(envvar="TURNOUT_MODEL", help="A Hub id or a folder.")] = None,
    overwrite: Overwrite = False,
    **engine_settings: Any,
) -> None:
    """Answer a file of cases. Run it again to go on after an interruption, or to retry passing failures."""
    from turnout.heads.case_files import read_cases

    total = sum(1 for _ in read_cases(cases))  # A bad line shows before the model is loaded.

    from turnout.engine import Decider
    from turnout.engine.answer_file import answer_file

    with Decider(model, **engine_settings) as decider:
        refused = answer_file(decider, cases, output, total=total, overwrite=overwrite)
    if refused:
        raise TurnoutError(
            f"{refused} of {total} cases got no answer. Their lines in {output} have an `error`. "
            "Where `x_retry` is true, the failure may pass: run the same command to try those cases again."
        )
    print(f"{output} holds the answers to {total} cases.")
