"""`turnout check`"""

from typing import Annotated

from typer import Argument, Context, Exit

from turnout.cli.options import CacheGib, Device, Dtype, Engine, MaxTokens, Quantize, TensorParallel, engine_settings


def check(
    context: Context,
    model: Annotated[str | None, Argument(envvar="TURNOUT_MODEL", help="A Hub id or a folder.")] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    engine: Engine = "auto",
    tensor_parallel: TensorParallel = 1,
    quantize: Quantize = "none",
    cache_gib: CacheGib = None,
    max_tokens: MaxTokens = None,
) -> None:
    """Find out whether a model gives right answers on this machine. Give it the options that you serve with."""
    from turnout.engine.checking import run

    report = run.check(model, **engine_settings(context))
    print(f"\n{report.text()}")
    if not report.passed:
        raise Exit(1)
