"""Gated DeltaNet over the token tree, on any device.

A recurrent layer carries a state from token to token, so no mask can keep branches apart. Instead each run of the pass
starts from a copy of the state with which its parent ended.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.engine.tree.cpu.delta_rule import chunked_delta_rule
from turnout.engine.tree.internals.of_transformers import (
    DeltaRule,
    Kind,
    delta_rule_with_kernel,
    kind_of,
    torch_code_in,
)
from turnout.engine.tree.layer_inputs import Tree
from turnout.engine.tree.pools import Pools
from turnout.engine.tree.replacing import Replacement, replace_modules
from turnout.engine.tree.runs import Run
from turnout.engine.tree.stock_rule import rule_for_training, run_rule


class State(NamedTuple):
    """All that one layer remembers of the tokens so far."""

    tail: Tensor  # [taps - 1, channels]: the convolution's latest inputs.
    memory: Tensor  # [value heads, key width, value width], in fp32.


class DeltaNet(Replacement):
    """The weights and sizes of transformers' Gated DeltaNet, under its names. Subclasses add a `forward`."""

    in_proj_qkv: nn.Module  # To the convolution's channels: queries, then keys, then values.
    in_proj_z: nn.Module  # To the gates on the output.
    in_proj_b: nn.Module  # To how strongly each head writes the token into its memory.
    in_proj_a: nn.Module  # To how much each head's memory decays, with `A_log` and `dt_bias`.
    A_log: nn.Parameter
    dt_bias: nn.Parameter
    conv1d: nn.Conv1d
    norm: nn.Module
    out_proj: nn.Module

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.layer_idx: int = stock.layer_idx
        self.conv_kernel_size: int = stock.conv_kernel_size
        self.num_k_heads: int = stock.num_k_heads
        self.num_v_heads: int = stock.num_v_heads
        self.head_k_dim: int = stock.head_k_dim
        self.head_v_dim: int = stock.head_v_dim
        self.key_dim = self.num_k_heads * self.head_k_dim
        self.value_dim = self.num_v_heads * self.head_v_dim


class TreeDeltaNet(DeltaNet):
    """`stock_rule` is the form of transformers' delta rule to use, or None for the CPU's own."""

    def __init__(self, stock: nn.Module, stock_rule: DeltaRule | None) -> None:
        super().__init__(stock)
        self.stock_rule = stock_rule

    def forward(self, hidden_states: Tensor, *, tree: Tree, **_: object) -> Tensor:
        """[1, rows, width] to the same. It writes the final states that the cache keeps into `tree.pools`."""
        hidden = hidden_states[0]
        inputs = self.in_proj_qkv(hidden)
        beta = self.in_proj_b(hidden).sigmoid()
        decay = -self.A_log.float().exp() * F.softplus(self.in_proj_a(hidden).float() + self.dt_bias)
        recalled = self._scan_tree(inputs, decay, beta, tree)
        gate = self.in_proj_z(hidden).reshape(-1, self.head_v_dim)
        gated = self.norm(recalled.reshape(-1, self.head_v_dim), gate)
        return self.out_proj(gated.reshape(1, len(hidden), -1))

    def _scan_tree(self, inputs: Tensor, decay: Tensor, beta: Tensor, tree: Tree) -> Tensor:
        """From `inputs` [rows, channels], and `decay` and `beta` [rows, value heads], to [rows, value heads, width]."""
        tail_length = self.conv_kernel_size - 1
        blank = State(
            tail=inputs.new_zeros(tail_length, inputs.shape[-1]),
            memory=decay.new_zeros(self.num_v_heads, self.head_k_dim, self.head_v_dim),
        )
        if tree.footprint is not None:
            tree.footprint.states |= {(self.layer_idx, "tail"): blank.tail, (self.layer_idx, "memory"): blank.memory}
        states = _States(self.layer_idx, blank, tree.pools)

        outputs = []
        for scan in tree.scans:
            runs = [tree.runs[number] for number in scan.run_numbers]
            starts = [states.before(run) for run in runs]
            tails = torch.stack([state.tail for state in starts])
            memories = torch.stack([state.memory for state in starts])
            own_inputs = inputs.index_select(0, scan.rows.flatten()).unflatten(0, scan.rows.shape)
            history = torch.cat([tails, own_inputs], dim=1)
            # With no decay and no write, padding leaves the memory as the run's last token left it.
            scan_decay = decay[scan.rows] * scan.is_real[..., None]
            scan_beta = beta[scan.rows] * scan.is_real[..., None]

            needs_final = any(run.has_children or run.slot_out is not None for run in runs)
            output, memories = self._delta_rule(history, scan_decay, scan_beta, memories, needs_final)
            outputs.append(output.flatten(0, 1))
            if needs_final:
                for index, (number, run) in enumerate(zip(scan.run_numbers, runs, strict=True)):
                    tail = history[index, run.length : run.length + tail_length].clone()
                    states.keep(number, run, State(tail, memories[index]))
        return torch.cat(outputs).index_select(0, tree.places_in_scans)

    def _delta_rule(
        self, history: Tensor, decay: Tensor, beta: Tensor, memories: Tensor, needs_final: bool
    ) -> tuple[Tensor, Tensor]:
        """`history` is [runs, taps - 1 + tokens, channels]. The rest are as `chunked_delta_rule` has them."""
        # As an image one pixel high with its channels last, which is how `history` already lies in memory.
        image, weight = history.transpose(1, 2)[:, :, None], self.conv1d.weight[:, :, None]
        convolved = F.conv2d(image, weight, self.conv1d.bias, groups=history.shape[-1])[:, :, 0].transpose(1, 2)
        query, key, value = F.silu(convolved).split([self.key_dim, self.key_dim, self.value_dim], dim=-1)
        query = query.unflatten(-1, (-1, self.head_k_dim))
        key = key.unflatten(-1, (-1, self.head_k_dim))
        value = value.unflatten(-1, (-1, self.head_v_dim))
        if self.stock_rule is None:
            return chunked_delta_rule(query, key, value, decay, beta, memories, needs_final)
        group = self.num_v_heads // self.num_k_heads
        query, key = query.repeat_interleave(group, dim=2), key.repeat_interleave(group, dim=2)
        return run_rule(self.stock_rule, query, key, value, decay, beta, memories)


class _States:
    """Where one layer finds each run's first state and leaves its last, during one pass."""

    def __init__(self, layer: int, blank: State, pools: Pools | None) -> None:
        self._layer = layer
        self._blank = blank
        self._pools = pools
        self._of_parents: dict[int, State] = {}

    def before(self, run: Run) -> State:
        if run.parent is not None:
            return self._of_parents[run.parent]
        if self._pools is None or run.slot_in is None:
            return self._blank
        return State(self._pools[self._layer, "tail"][run.slot_in], self._pools[self._layer, "memory"][run.slot_in])

    def keep(self, number: int, run: Run, final: State) -> None:
        if run.has_children:
            self._of_parents[number] = final
        if self._pools is not None and run.slot_out is not None:
            self._pools[self._layer, "tail"][run.slot_out] = final.tail
            self._pools[self._layer, "memory"][run.slot_out] = final.memory


def delta_nets(model: nn.Module) -> list[Any]:
    """The model's stock Gated DeltaNet modules."""
    return [module for module in model.modules() if kind_of(module) is Kind.DELTA_NET]


def replace_delta_nets(decoder: nn.Module, dtype: torch.dtype, trains: bool) -> None:
    """Puts a `TreeDeltaNet` in the place of each of the decoder's stock ones, which all have the same sizes."""
    nets = delta_nets(decoder)
    if nets:
        rule = _choose_rule(nets[0], dtype, trains)
        replace_modules(decoder, lambda module: TreeDeltaNet(module, rule) if module in nets else None)


def _choose_rule(net: Any, dtype: torch.dtype, trains: bool) -> DeltaRule | None:
    if net.A_log.is_cpu:
        return None
    if trains and dtype == torch.bfloat16:
        memory_shape = (net.num_v_heads, net.head_k_dim, net.head_v_dim)
        return rule_for_training(delta_rule_with_kernel(), net.A_log.device, dtype, memory_shape)
    return torch_code_in(delta_rule_with_kernel())
