"""`turnout serve`"""

import gc
import json
import shlex
from typing import Annotated

from typer import Argument, BadParameter, Option

from turnout.cli.options import CacheGib, Device, Dtype, MaxTokens
from turnout.server.access import check_exposure


def serve(
    model: Annotated[str | None, Argument(envvar="TURNOUT_MODEL", help="A Hub id or a folder.")] = None,
    host: Annotated[str, Option(envvar="TURNOUT_HOST", help="Any but a loopback address needs a key.")] = "127.0.0.1",
    port: Annotated[int, Option(envvar="TURNOUT_PORT", min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[str | None, Option(envvar="TURNOUT_API_KEY", help="The bearer key that callers send.")] = None,
    allow_no_key: Annotated[
        bool, Option("--allow-no-key", envvar="TURNOUT_ALLOW_NO_KEY", help="Serve other machines without a key.")
    ] = False,
    adapter: Annotated[
        list[str] | None,
        Option(envvar="TURNOUT_ADAPTER", metavar="NAME=PATH", help="Also serve this LoRA as model NAME. Repeatable."),
    ] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    cache_gib: CacheGib = None,
    max_tokens: MaxTokens = None,
    max_batch_tokens: Annotated[
        int | None, Option(envvar="TURNOUT_MAX_BATCH_TOKENS", min=32, help="Tokens in one pass of the model.")
    ] = None,
    max_queue: Annotated[int, Option(envvar="TURNOUT_MAX_QUEUE", min=1, help="Waiting requests before a 529.")] = 256,
) -> None:
    """Answer decision requests over HTTP."""
    check_exposure(host, api_key, allow_no_key)
    adapters = _named_paths(adapter or [])

    from turnout.server.listen import bind, http_server, local_url

    listener = bind(host, port)
    print("Starting Turnout...", flush=True)

    from turnout.engine import Decider
    from turnout.server.app import create_app
    from turnout.server.typesafe import EXAMPLE

    with Decider(
        model,
        adapters=adapters,
        device=device,
        dtype=dtype,
        cache_gib=cache_gib,
        max_tokens=max_tokens,
        max_batch_tokens=max_batch_tokens,
        max_queue=max_queue,
    ) as decider:
        server = http_server(create_app(decider, api_key))
        gc.freeze()  # Otherwise a full collection walks all of torch's objects in the middle of a request.
        listener.listen()
        url, key = local_url(listener), ' -H "Authorization: Bearer $TURNOUT_API_KEY"' if api_key else ""
        print(
            f"\n{decider.summary()}\nListening on {url} (API docs at {url}/docs). Try:\n\n"
            f"curl {url}/v1/systemone{key} --json {shlex.quote(json.dumps(EXAMPLE))}\n",
            flush=True,
        )
        server.run([listener])


def _named_paths(pairs: list[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not path or name in named:
            raise BadParameter(f"{pair!r} is not NAME=PATH with a name of its own.", param_hint="--adapter")
        named[name] = path
    return named
