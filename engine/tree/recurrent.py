"""Gated DeltaNet over the token tree. A mask cannot separate branches here, so each forks its parent's state."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.engine.tree.cpu.delta_rule import chunked_delta_rule
from turnout.engine.tree.internals.of_transformers import torch_code_in
from turnout.engine.tree.layer_inputs import Tree
from turnout.heads.errors import LoadError

log = logging.getLogger(__name__)

CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
# transformers' scan: torch code, in a wrapper that calls flash-linear-attention's kernel instead if that is installed.
RULE = "torch_chunk_gated_delta_rule"

TRIAL_TOKENS = 129  # Two of the kernel's chunks, and one token alone in a third.
TRIAL_TOLERANCE = 0.05  # Rounding in bfloat16 moves one layer's results and gradients by about 1%.

Rule = Callable[..., tuple[Tensor, Tensor]]
State = tuple[Tensor, Tensor]  # The convolution's last inputs [taps - 1, channels]; the memory [heads, key, value].


def delta_nets(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ in CLASSES]


def tree_delta_net(net: Any, hidden_states: Tensor, *, tree: Tree, **_: Any) -> Tensor:
    """Stands in for the module's own `forward`, with the module's own weights."""
    hidden = hidden_states[0]
    inputs = net.in_proj_qkv(hidden)
    beta = net.in_proj_b(hidden).sigmoid()
    decay = -net.A_log.float().exp() * F.softplus(net.in_proj_a(hidden).float() + net.dt_bias)

    layer, pools = net.layer_idx, tree.pools
    blank = (
        inputs.new_zeros(net.conv_kernel_size - 1, inputs.shape[-1]),
        decay.new_zeros(net.num_v_heads, net.head_k_dim, net.head_v_dim),
    )
    if tree.footprint is not None:
        tree.footprint.states |= {(layer, "tail"): blank[0], (layer, "memory"): blank[1]}
    parents = {parent for parent, _, _ in tree.runs}
    finals: dict[int, State] = {}

    def start_of(run: int) -> State:
        parent, slot, _ = tree.runs[run]
        if parent >= 0:
            return finals[parent]
        return (pools[layer, "tail"][slot], pools[layer, "memory"][slot]) if pools and slot else blank

    outputs = []
    for scan in tree.scans:
        tails, memories = (torch.stack(part) for part in zip(*map(start_of, scan.runs), strict=True))
        history = torch.cat([tails, inputs.index_select(0, scan.rows.flatten()).unflatten(0, scan.rows.shape)], dim=1)
        # With no decay and no write, padding leaves the memory as the run's last token left it.
        fading, writing = (rate[scan.rows] * scan.real[..., None] for rate in (decay, beta))
        goes_on = any(run in parents or tree.runs[run][2] for run in scan.runs)
        output, memories = _delta_rule(net, history, fading, writing, memories, goes_on)
        outputs.append(output.flatten(0, 1))
        for index, (run, length) in enumerate(zip(scan.runs, scan.lengths, strict=True)) if goes_on else ():
            final = history[index, length : length + tails.shape[1]].clone(), memories[index]
            if run in parents:
                finals[run] = final
            if pools and (slot := tree.runs[run][2]):
                pools[layer, "tail"][slot], pools[layer, "memory"][slot] = final

    mixed = torch.cat(outputs).index_select(0, tree.scanned_places)
    gate = net.in_proj_z(hidden).reshape(-1, net.head_v_dim)
    gated = net.norm(mixed.reshape(-1, net.head_v_dim), gate)
    return net.out_proj(gated.reshape(1, len(hidden), -1))


def _delta_rule(
    net: Any, history: Tensor, decay: Tensor, beta: Tensor, memories: Tensor, goes_on: bool
) -> tuple[Tensor, Tensor]:
    # As an image one pixel high with its channels last, which is how `history` already lies in memory.
    image, weight = history.transpose(1, 2)[:, :, None], net.conv1d.weight[:, :, None]
    convolved = F.conv2d(image, weight, net.conv1d.bias, groups=history.shape[-1])[:, :, 0].transpose(1, 2)
    query, key, value = F.silu(convolved).split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
    query, key = (part.unflatten(-1, (-1, net.head_k_dim)) for part in (query, key))
    value = value.unflatten(-1, (-1, net.head_v_dim))
    if value.is_cpu:
        return chunked_delta_rule(query, key, value, decay, beta, memories, goes_on)
    from transformers.models.qwen3_5 import modeling_qwen3_5  # It takes a second to import.

    # Serving checks its fast path against this one, and falls back to it, so only training takes the kernel here.
    wrapper = getattr(modeling_qwen3_5, RULE)
    rule = torch_code_in(wrapper)
    if net.takes_kernel:
        rule = rule_for_training(wrapper, value.device, value.dtype, memories.shape[1:])
    query, key = (part.repeat_interleave(net.num_v_heads // net.num_k_heads, dim=2) for part in (query, key))
    return _scan(rule, query, key, value, decay, beta, memories)


def _scan(
    rule: Rule, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, memories: Tensor
) -> tuple[Tensor, Tensor]:
    options = {"initial_state": memories, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return rule(query, key, value, g=decay, beta=beta, **options)


@functools.cache
def rule_for_training(wrapper: Rule, device: torch.device, dtype: torch.dtype, memory_shape: torch.Size) -> Rule:
    """transformers' `wrapper` if its kernel runs both forward and backward here, and otherwise the torch code in it.

    It is found out by trial, in the pass that a backbone runs when it is made. flash-linear-attention's backward
    kernels are not its forward ones, and some of them refuse to run on Hopper with the Triton that torch 2.11 ships.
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
    rule: Rule, device: torch.device, dtype: torch.dtype, memory_shape: torch.Size
) -> dict[str, Tensor]:
    (heads, key_width, value_width), generator = memory_shape, torch.Generator().manual_seed(0)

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
    output, memory = _scan(rule, *(tensor.requires_grad_() for tensor in inputs.values()))
    loss = (output * noise(*output.shape)).sum() + (memory * noise(*memory.shape)).sum()
    gradients = torch.autograd.grad(loss, list(inputs.values()))
    results = {"the output": output, "the last memory": memory}
    results |= {f"the gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}
    return {name: result.detach().float() for name, result in results.items()}
