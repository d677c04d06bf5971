"""The graph that `Int8Stack` runs: a BERT-like encoder's layers, with int8 matrix products and the rest in float32."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from turnout.engine.encoder.fused import PATHS_BY_MODEL_TYPE, LayerPaths
from turnout.engine.tree.cpu.linear import MIXED_CHANNELS, hadamard_matrix, quantise_weight
from turnout.engine.tree.internals.of_torch import INT8_ZERO, has_exact_int8
from turnout.heads.onnx_graph import RUNTIMES_OWN, Graph, Value


class GraphWriter:
    """Each method adds operations to the graph. Its argument and its result are [rows, some width]."""

    def __init__(self, config: Any, has_position_bias: bool) -> None:
        self._paths: LayerPaths = PATHS_BY_MODEL_TYPE[config.model_type]
        self._width, self._heads = config.hidden_size, config.num_attention_heads
        self._graph = graph = Graph()
        self._embedded = graph.input("embedded", np.float32, "rows", self._width)
        self._lengths = graph.input("lengths", np.int32, "sequences")
        # These two take the rows to the padded rectangle that attention needs, and back.
        self._row_of_place = graph.input("row_of_place", np.int64, "sequences", "longest")
        self._place_of_row = graph.input("place_of_row", np.int64, "rows")
        self._position_bias = ""
        if has_position_bias:
            self._position_bias = graph.input("position_bias", np.float32, 1, self._heads, "longest", "longest")
        self._hadamard = graph.constant(hadamard_matrix().numpy())
        self._last_axis = graph.constant(np.array([-1], np.int64))
        self._one_step = graph.constant(np.float32(1 / 127))
        self._zero = graph.constant(np.uint8(INT8_ZERO))
        self._zero_for_each_row = graph.apply("Expand", self._zero, graph.apply("Shape", self._embedded, end=1))

    def write(self, embedding_norm: nn.LayerNorm, layers: nn.ModuleList) -> bytes:
        x = self._norm(embedding_norm, self._embedded)
        for layer in layers:
            x = self._layer(layer, x)
        return self._graph.serialised(x)

    def _layer(self, layer: nn.Module, x: Value) -> Value:
        apply, paths = self._graph.apply, self._paths
        part: Callable[[str], Any] = layer.get_submodule
        attended = self._attention(self._product([part(path) for path in paths.projections], x))
        update = self._product([part(paths.attention_output)], attended)
        x = self._norm(part(paths.attention_norm), apply("Add", update, x))
        update = self._product([part(paths.down)], apply("Gelu", self._product([part(paths.up)], x)))
        return self._norm(part(paths.output_norm), apply("Add", update, x))

    def _attention(self, projected: Value) -> Value:
        graph = self._graph
        queries, keys, values = graph.split(graph.apply("Gather", projected, self._row_of_place), 3)
        no_bias = ""
        inputs = [queries, keys, values, no_bias, self._lengths, self._position_bias]
        attended = graph.apply("MultiHeadAttention", *inputs, domain=RUNTIMES_OWN, num_heads=self._heads)
        return graph.apply("Gather", graph.reshape(attended, -1, self._width), self._place_of_row)

    def _norm(self, norm: nn.LayerNorm, x: Value) -> Value:
        weight, bias = self._graph.constant(norm.weight.numpy()), self._graph.constant(norm.bias.numpy())
        return self._graph.apply("LayerNormalization", x, weight, bias, epsilon=norm.eps)

    def _product(self, linears: Sequence[nn.Linear], x: Value) -> Value:
        """The layers' outputs side by side, by the method of `Int8Linear`."""
        graph = self._graph
        apply = graph.apply
        mixed = apply("MatMul", graph.reshape(x, -1, MIXED_CHANNELS), self._hadamard)
        mixed = graph.reshape(mixed, -1, linears[0].in_features)
        largest = apply("ReduceMax", apply("Abs", mixed), self._last_axis)  # [rows, 1]
        steps = graph.reshape(apply("Mul", largest, self._one_step), -1)
        quantised = apply("QuantizeLinear", mixed, steps, self._zero_for_each_row, axis=0)

        integers, scales = quantise_weight(torch.cat([linear.weight for linear in linears]))
        weight, weight_zero = integers.T.contiguous().numpy(), ""
        if not has_exact_int8():  # There, only a product of two unsigned bytes cannot saturate. Its sums are the same.
            weight, weight_zero = weight.view(np.uint8) ^ np.uint8(INT8_ZERO), self._zero
        inputs = [quantised, graph.constant(weight), self._one_step, graph.constant(scales.numpy())]
        product = apply("MatMulIntegerToFloat", *inputs, self._zero, weight_zero, domain=RUNTIMES_OWN)
        bias = graph.constant(torch.cat([linear.bias for linear in linears]).numpy())
        return apply("Add", apply("Mul", product, largest), bias)
