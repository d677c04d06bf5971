"""transformers' gated delta rule, which the portable path uses on any device but a CPU.

It comes as torch code, and as flash-linear-attention's kernel if that is installed. Only training takes the kernel:
serving checks its own kernels against the portable path, and falls back to it.
"""

import logging

import torch
from torch import Tensor

from turnout.engine.tree.internals.of_transformers import DeltaRule, torch_code_in
from turnout.heads.errors import LoadError

log = logging.getLogger(__name__)

TRIAL_TOKENS = 129  # Two of the kernel's chunks, and one token alone in a third.
TRIAL_TOLERANCE = 0.05  # Rounding in bfloat16 moves one layer's results and gradients by about 1%.


def run_rule(
    rule: DeltaRule, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, memories: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs, in the shape of `value`, and the final memories.

    `query`, `key` and `value` are [runs, tokens, heads, width], `decay` and `beta` [runs, tokens, heads], and
    `memories` [runs, heads, key width, value width].
    """
    options = {"initial_state": memories, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(query, key, value, g=decay, beta=beta, **options)


def rule_for_training(
    wrapper: DeltaRule, device: torch.device, dtype: torch.dtype, memory_shape: tuple[int, ...]
) -> DeltaRule:
    """transformers' `wrapper` if its kernel runs both forward and backward here, and otherwise the torch code in it.

    That is found out by trial. flash-linear-attention's backward kernels are not its forward ones, and some of them
    refuse to run on Hopper with the Triton that torch 2.11 ships. A kernel that runs but is wrong raises a `LoadError`.
    """
    torch_code = torch_code_in(wrapper)
    expected = _results_and_gradients(torch_code, device, dtype, memory_shape)
    try:
        found = _results_and_gradients(wrapper, device, dtype, memory_shape)
    except Exception as error:  # A kernel may refuse, or fail to build or to launch, in any number of ways.
        log.warning(
            "Training the recurrent layers on torch code, which is slower, since flash-linear-attention cannot run "
            "here: %s",
            str(error).partition("\n")[0],
        )
        return torch_code
    for name, plain in expected.items():
        difference = float((found[name] - plain).norm() / plain.norm())
        if not difference < TRIAL_TOLERANCE:
            raise LoadError(
                f"on a test input flash-linear-attention's results differ from torch code's by {difference:.1%}, in "
                f"{name}. To train without it, run `pip uninstall fla-core`"
            )
    return wrapper


@torch.inference_mode(False)
@torch.enable_grad()
def _results_and_gradients(
    rule: DeltaRule, device: torch.device, dtype: torch.dtype, memory_shape: tuple[int, ...]
) -> dict[str, Tensor]:
    """On seeded random inputs, under the names that an error message gives them."""
    heads, key_width, value_width = memory_shape
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device)

    inputs = {
        "the queries": noise(1, TRIAL_TOKENS, heads, key_width).to(dtype),
        "the keys": noise(1, TRIAL_TOKENS, heads, key_width).to(dtype),
        "the values": noise(1, TRIAL_TOKENS, heads, value_width).to(dtype),
        "the decays": -0.02 * noise(1, TRIAL_TOKENS, heads).abs(),  # Slow, so that the first memory reaches the end.
        "the write strengths": noise(1, TRIAL_TOKENS, heads).sigmoid().to(dtype),
        "the first memory": noise(1, *memory_shape),
    }
    output, memory = run_rule(rule, *(tensor.requires_grad_() for tensor in inputs.values()))
    loss = (output * noise(*output.shape)).sum() + (memory * noise(*memory.shape)).sum()
    gradients = torch.autograd.grad(loss, list(inputs.values()))
    results = {"the output": output, "the last memory": memory}
    results |= {f"the gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return {name: result.detach().float() for name, result in results.items()}
