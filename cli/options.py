"""Options that several commands share. Each is also a TURNOUT_* variable."""

from typing import Annotated, Any

from typer import Context, Option

Device = Annotated[str, Option(envvar="TURNOUT_DEVICE", help="auto, cpu, cuda or cuda:N.")]
Dtype = Annotated[str, Option(envvar="TURNOUT_DTYPE", help="auto, bfloat16, float16 or float32.")]
CacheGib = Annotated[
    float | None,
    Option(envvar="TURNOUT_CACHE_GIB", min=0, help="Memory for all caches. The default suits the model and device."),
]
MaxTokens = Annotated[
    int | None,
    Option(envvar="TURNOUT_MAX_TOKENS", min=1, help="A lower limit on the tokens of a state and one question."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Engine = Annotated[str, Option(envvar="TURNOUT_ENGINE", help="auto, torch or vllm.")]
TensorParallel = Annotated[int, Option(envvar="TURNOUT_TENSOR_PARALLEL", min=1, help="GPUs for one copy, on vLLM.")]
Quantize = Annotated[str, Option(envvar="TURNOUT_QUANTIZE", help="none, int8 (on a CPU) or fp8 (on a GPU).")]

# Fields of the engine's `Settings`, named here because importing the engine takes seconds.
SETTINGS = "engine tensor_parallel device dtype quantize cache_gib max_tokens max_batch_tokens max_queue".split()


def engine_settings(context: Context) -> dict[str, Any]:
    """Those of the running command's options that are keywords of `Decider`."""
    return {name: value for name, value in context.params.items() if name in SETTINGS}
