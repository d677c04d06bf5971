"""The entry point."""

import gc
import io
import logging
import sys

import typer

from turnout.cli import judging, live, training
from turnout.cli.check import check
from turnout.cli.decide import decide
from turnout.cli.importing import import_
from turnout.cli.serve import serve
from turnout.heads.errors import TurnoutError

# Importing torch and transformers makes most of a million lasting objects. With Python's own limit, of 10, the garbage
# collector walks them all seven times on the way, which is a fifth of the time that a command takes to start.
YOUNGER_COLLECTIONS_FOR_A_FULL_ONE = 200

app = typer.Typer(
    help="Serve and train open decision models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
app.command()(serve)
app.command()(check)
app.command()(decide)
app.command("import")(import_)
app.command()(training.train)
app.command()(training.calibrate)
app.command()(judging.review)
app.command("eval")(judging.eval_)
app.command()(live.rollout)
app.command()(live.trial)


def main() -> None:
    gc.set_threshold(*gc.get_threshold()[:2], YOUNGER_COLLECTIONS_FOR_A_FULL_ONE)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A report must not fail on a name that the locale cannot spell.
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("turnout")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        app()
    except (TurnoutError, OSError) as error:
        sys.exit(f"error: {error}")
