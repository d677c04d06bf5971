"""Gated DeltaNet over the token tree. A mask cannot separate branches here, so each forks its parent's state."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.engine.tree import Tree

CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")

State = tuple[Tensor, Tensor]  # The convolution's last inputs [taps - 1, channels]; the memory [heads, key, value].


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

    mixed = inputs.new_zeros(len(hidden), net.num_v_heads, net.head_v_dim)
    for scan in tree.scans:
        tails, memories = (torch.stack(part) for part in zip(*map(start_of, scan.runs), strict=True))
        history = torch.cat([tails, inputs[scan.rows]], dim=1)
        # With no decay and no write, padding leaves the memory as the run's last token left it.
        real = scan.real[..., None]
        output, memories = _delta_rule(net, history, decay[scan.rows] * real, beta[scan.rows] * real, memories)
        mixed = mixed.index_add(0, scan.rows.flatten(), torch.where(real[..., None], output, 0).flatten(0, 1))
        taps = scan.lengths[:, None] + torch.arange(tails.shape[1], device=tree.device)
        tails = history.take_along_dim(taps[..., None], dim=1)
        for index, run in enumerate(scan.runs):
            if run in parents:
                finals[run] = tails[index], memories[index]
            if pools and (slot := tree.runs[run][2]):
                pools[layer, "tail"][slot], pools[layer, "memory"][slot] = tails[index], memories[index]

    gate = net.in_proj_z(hidden).reshape(-1, net.head_v_dim)
    gated = net.norm(mixed.reshape(-1, net.head_v_dim), gate)
    return net.out_proj(gated.reshape(1, len(hidden), -1))


@torch.autocast("cpu", enabled=False)  # The rule needs its fp32 products.
def _delta_rule(net: Any, history: Tensor, decay: Tensor, beta: Tensor, memories: Tensor) -> tuple[Tensor, Tensor]:
    # Imported here, since it takes a second and most backbones never need it.
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as rule

    convolved = F.conv1d(history.transpose(1, 2), net.conv1d.weight, net.conv1d.bias, groups=history.shape[-1])
    query, key, value = F.silu(convolved).transpose(1, 2).split([net.key_dim, net.key_dim, net.value_dim], dim=-1)
    query, key = (
        part.unflatten(-1, (-1, net.head_k_dim)).repeat_interleave(net.num_v_heads // net.num_k_heads, dim=2)
        for part in (query, key)
    )
    # On a GPU, transformers runs this on flash-linear-attention's kernel if that is installed.
    return rule(
        query,
        key,
        value.unflatten(-1, (-1, net.head_v_dim)),
        g=decay,
        beta=beta,
        initial_state=memories,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
