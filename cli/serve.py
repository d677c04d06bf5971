"""`turnout serve`"""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from turnout.cli.options import engine_options
from turnout.heads.urls import is_loopback
from turnout.server.intake.access import require_key
from turnout.server.options import ServerOptions, all_keys


def _option(variable: str, help: str, *flags: str, **checks: Any) -> Any:
    return Option(*flags, envvar=f"TURNOUT_{variable}", help=help, **checks)


@engine_options()
def serve(
    model: Annotated[
        str | None,
        Argument(envvar="TURNOUT_MODEL", help="A Hugging Face model id, or a folder such as one from `turnout train`."),
    ] = None,
    host: Annotated[
        str, _option("HOST", "The address to listen on. One that other machines reach needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, _option("PORT", "The port to listen on. 0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, _option("API_KEY", "Callers must send this as `Authorization: Bearer KEY`.")] = None,
    api_keys: Annotated[str, _option("API_KEYS", "More keys that are accepted too, separated by commas.")] = "",
    operator_key: Annotated[
        str | None,
        _option(
            "OPERATOR_KEY", "Opens recorded requests in the console. By default, one is made beside the recording."
        ),
    ] = None,
    allow_no_key: Annotated[
        bool, _option("ALLOW_NO_KEY", "Serve other machines and host names without a key.", "--allow-no-key")
    ] = False,
    adapter: Annotated[
        list[str] | None,
        _option("ADAPTER", "Also serve the LoRA adapter at PATH, as the model NAME. Repeatable.", metavar="NAME=PATH"),
    ] = None,
    echo_model: Annotated[
        bool,
        _option("ECHO_MODEL", "Put the model name that the caller sent in replies, not the real one.", "--echo-model"),
    ] = False,
    upstream: Annotated[
        str | None, _option("UPSTREAM", "Pass requests on to this hosted API, or any compatible server.", metavar="URL")
    ] = None,
    upstream_key: Annotated[str | None, _option("UPSTREAM_KEY", "The upstream's API key.")] = None,
    upstream_mode: Annotated[
        str,
        _option(
            "UPSTREAM_MODE",
            "shadow: the upstream answers everything, and this model is only compared with it. "
            "fallback: this model answers, and passes on the questions that it is not sure of.",
        ),
    ] = "shadow",
    upstream_model: Annotated[
        str | None, _option("UPSTREAM_MODEL", "Ask the upstream for this model, whichever the caller names.")
    ] = None,
    upstream_images: Annotated[
        str,
        _option(
            "UPSTREAM_IMAGES",
            "The form in which the upstream reads images: `assets` as TypeSafe does, `list` as open servers do, "
            "or `as-sent`.",
        ),
    ] = ServerOptions.upstream_images,
    upstream_timeout: Annotated[
        float, _option("UPSTREAM_TIMEOUT", "Seconds to wait for the upstream.", min=0.01)
    ] = ServerOptions.upstream_timeout_s,
    audit: Annotated[
        float,
        _option(
            "AUDIT", "In fallback mode: the share of local answers that are checked against the upstream.", min=0, max=1
        ),
    ] = 0.02,
    answer_when_down: Annotated[
        bool,
        _option(
            "ANSWER_WHEN_DOWN",
            "In fallback mode: if the upstream fails, give this model's answers with x_accept false, and no error.",
            "--answer-when-down",
        ),
    ] = False,
    record: Annotated[
        Path | None, _option("RECORD", "Record requests and answers in this SQLite file, for `turnout import`.")
    ] = None,
    record_gib: Annotated[float, _option("RECORD_GIB", "Stop recording when the file has this many GiB.", min=0)] = 2.0,
    replicas: Annotated[
        int | None, _option("REPLICAS", "Run this many copies of the model behind one port. Needs Ray Serve.", min=1)
    ] = None,
    drain_timeout: Annotated[
        float, _option("DRAIN_TIMEOUT", "Seconds that requests get to finish after SIGTERM.", min=0)
    ] = ServerOptions.drain_timeout_s,
    **engine_settings: Any,
) -> None:
    """Answer decision requests over HTTP.

    SIGHUP reloads the model and its adapters. SIGTERM finishes the requests in flight, and then stops.
    """
    options = ServerOptions(
        keys=all_keys(api_key, api_keys),
        operator_key=operator_key,
        allow_no_key=allow_no_key,
        echo_model=echo_model,
        upstream=upstream,
        upstream_key=upstream_key,
        upstream_mode=upstream_mode,
        upstream_model=upstream_model,
        upstream_images=upstream_images,
        upstream_timeout_s=upstream_timeout,
        audit_share=audit,
        answer_when_down=answer_when_down,
        record=record,
        record_gib=record_gib,
        drain_timeout_s=drain_timeout,
    )
    if not is_loopback(host):
        require_key(f"the address {host!r}", options.keys, allow_no_key)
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
            raise BadParameter(
                f"{pair!r} must be NAME=PATH, with a NAME that no other adapter has.", param_hint="--adapter"
            )
        named[name] = path
    return named
