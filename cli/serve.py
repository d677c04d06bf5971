"""`turnout serve`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from turnout.cli.options import engine_options
from turnout.server.intake.access import check_exposure
from turnout.server.options import ServerOptions, keys_of


def _option(variable: str, help: str, *flags: str, **checks: Any) -> Any:
    return Option(*flags, envvar=f"TURNOUT_{variable}", help=help, **checks)


@engine_options()
def serve(
    model: Annotated[str | None, Argument(envvar="TURNOUT_MODEL", help="A Hub id or a folder.")] = None,
    host: Annotated[str, _option("HOST", "Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, _option("PORT", "0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, _option("API_KEY", "The bearer key that callers send.")] = None,
    api_keys: Annotated[str, _option("API_KEYS", "Further keys, separated by commas.")] = "",
    allow_no_key: Annotated[
        bool, _option("ALLOW_NO_KEY", "Serve other machines and host names without a key.", "--allow-no-key")
    ] = False,
    adapter: Annotated[
        list[str] | None, _option("ADAPTER", "Also serve this LoRA as model NAME. Repeatable.", metavar="NAME=PATH")
    ] = None,
    echo_model: Annotated[
        bool, _option("ECHO_MODEL", "Reply with the model name that was sent.", "--echo-model")
    ] = False,
    upstream: Annotated[
        str | None, _option("UPSTREAM", "The hosted API, or any compatible server.", metavar="URL")
    ] = None,
    upstream_key: Annotated[str | None, _option("UPSTREAM_KEY", "Its bearer key.")] = None,
    upstream_mode: Annotated[str, _option("UPSTREAM_MODE", "shadow or fallback.")] = "shadow",
    upstream_model: Annotated[str | None, _option("UPSTREAM_MODEL", "Ask it for this model, not the caller's.")] = None,
    upstream_timeout: Annotated[
        float, _option("UPSTREAM_TIMEOUT", "In seconds.", min=0.01)
    ] = ServerOptions.upstream_timeout_s,
    audit: Annotated[
        float, _option("AUDIT", "The share of accepted questions also sent upstream.", min=0, max=1)
    ] = 0.02,
    record: Annotated[Path | None, _option("RECORD", "Record requests and answers in this SQLite file.")] = None,
    record_gib: Annotated[float, _option("RECORD_GIB", "The size at which recording stops.", min=0)] = 2.0,
    replicas: Annotated[int | None, _option("REPLICAS", "Run this many copies on Ray Serve.", min=1)] = None,
    drain_timeout: Annotated[
        float, _option("DRAIN_TIMEOUT", "Seconds that requests get to finish after SIGTERM.", min=0)
    ] = ServerOptions.drain_timeout_s,
    **engine_settings: Any,
) -> None:
    """Answer decision requests over HTTP. SIGHUP reloads the model and adapters, and SIGTERM drains."""
    options = ServerOptions(
        keys=keys_of(api_key, api_keys),
        allow_no_key=allow_no_key,
        echo_model=echo_model,
        upstream=upstream,
        upstream_key=upstream_key,
        upstream_mode=upstream_mode,
        upstream_model=upstream_model,
        upstream_timeout_s=upstream_timeout,
        audit_share=audit,
        record=record,
        record_gib=record_gib,
        drain_timeout_s=drain_timeout,
    )
    check_exposure(host, options.keys, allow_no_key)
    settings = {
        "model": model,
        "adapters": _named_paths(adapter or []),
        **engine_settings,
        "background": bool(upstream) and upstream_mode == "shadow",
    }

    from turnout.server.listening.listen import bind

    listener = bind(host, port)
    print("Starting Turnout...", flush=True)
    if replicas:
        from turnout.server.replicas import run_replicas

        run_replicas(listener, replicas, settings, options)
    else:
        from turnout.server.process import run

        run(listener, settings, options)


def _named_paths(pairs: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not path or name in named:
            raise BadParameter(f"{pair!r} is not NAME=PATH with a name of its own.", param_hint="--adapter")
        named[name] = path
    return named
