"""Writing a graph for ONNX Runtime, one operation at a time, and starting a session on it.

Importing onnx takes half a second, so this module is imported only where a graph is needed.
"""

import os
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

Value = str  # The name of a tensor in the graph.
STANDARD, RUNTIMES_OWN = "", "com.microsoft"  # The two domains of operators.
OPERATOR_SETS = {STANDARD: 20, RUNTIMES_OWN: 1}
IR_VERSION = 9  # The oldest that has those operators. A newer onnx would write one that an older runtime refuses.
ERRORS_ONLY = 3


class Graph:
    def __init__(self) -> None:
        self._inputs: list[ValueInfoProto] = []
        self._constants: list[TensorProto] = []
        self._nodes: list[NodeProto] = []

    def input(self, name: str, dtype: type[np.generic], *shape: str | int) -> Value:
        """A size that is given by name may change from run to run."""
        element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self._inputs.append(helper.make_tensor_value_info(name, element_type, shape))
        return name

    def constant(self, value: Any) -> Value:
        name = f"constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def apply(self, operator: str, *inputs: Value, domain: str = STANDARD, **attributes: Any) -> Value:
        """An empty name leaves out an optional input."""
        name = f"{operator}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], domain=domain, **attributes))
        return name

    def reshape(self, x: Value, *shape: int) -> Value:
        return self.apply("Reshape", x, self.constant(np.array(shape, np.int64)))

    def split(self, x: Value, count: int) -> list[Value]:
        """Into equal parts, along the last axis."""
        names = [f"Split{len(self._nodes)}.{part}" for part in range(count)]
        self._nodes.append(helper.make_node("Split", [x], names, axis=-1, num_outputs=count))
        return names

    def serialised(self, output: Value) -> bytes:
        outputs = [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self._nodes, "graph", self._inputs, outputs, self._constants)
        operator_sets = [helper.make_opsetid(domain, version) for domain, version in OPERATOR_SETS.items()]
        return helper.make_model(graph, opset_imports=operator_sets, ir_version=IR_VERSION).SerializeToString()


def import_runtime() -> Any:
    """By default, the runtime reports its use to its makers over the network, from the moment that it is imported."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


def start_session(serialised: bytes, threads: int) -> Any:
    onnxruntime = import_runtime()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ERRORS_ONLY
    options.intra_op_num_threads = threads
    # The graph is run as it is written. The runtime's rewrites are no quicker, and differ from release to release.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_mem_pattern = False  # It would keep a plan for every shape that it has ever seen.
    # Its threads spin between operations. After a run, they would take cores from the rest of the server.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(serialised, options, providers=["CPUExecutionProvider"])
