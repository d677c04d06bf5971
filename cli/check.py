"""`turnout check`"""

from typing import Annotated, Any

from typer import Argument, Exit

from turnout.cli.options import SERVER_ONLY, engine_options


@engine_options(without=SERVER_ONLY)
def check(
    model: Annotated[str | None, Argument(envvar="TURNOUT_MODEL", help="A Hub id or a folder.")] = None,
    **engine_settings: Any,
) -> None:
    """Find out whether a model gives right answers on this machine. Give it the options that you serve with."""
    from turnout.engine.checking import run

    report = run.check(model, **engine_settings)
    print(f"\n{report.text()}")
    if not report.passed:
        raise Exit(1)
