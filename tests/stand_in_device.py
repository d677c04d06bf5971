"""A device that is not the CPU, for machines with no GPU. Its tensors hold CPU data, and refuse to mix with host ones.

It shows a missing `.to(device)` or `.cpu()` as CUDA would. It takes none of the branches that ask for "cuda" by name.
Importing this registers it with torch for good, through API that torch calls experimental, so it needs a process of
its own.
"""

from contextlib import nullcontext

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "standin"
COPIES = (aten.copy_.default, aten._to_copy.default)
INDEXING = (aten.index.Tensor, aten.index_put_.default, aten.index_put.default, aten._index_put_impl_.default)


class Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


_setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset(), "dtype": held.dtype}
        tensor = cls._make_wrapper_subclass(cls, held.shape, device=DEVICE, **layout)
        tensor.held = held
        return tensor

    def __repr__(self):
        return f"{self.held} on {DEVICE}"

    def __format__(self, spec):
        return format(self.held, spec)

    def untyped_storage(self):
        """Libraries ask for it to find tied weights."""
        return self.held.untyped_storage()

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        # In inference mode, operations such as `to` arrive whole, before torch has worked out what they come to.
        if (result := operation.decompose(*args, **kwargs or {})) is not NotImplemented:
            return result
        return run(operation, *args, **kwargs or {})


def refuse_host_tensors(operation, args, kwargs):
    """CUDA takes a host tensor only in a copy, as a scalar, or as an index into a tensor of its own."""
    if operation in COPIES:
        return
    if operation in INDEXING:
        args = (args[0], *args[2:])
    for value in tree_leaves((args, kwargs)):
        if isinstance(value, torch.Tensor) and not isinstance(value, DeviceTensor) and value.dim() > 0:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {NAME} and cpu")


def run(operation, *args, **kwargs):
    refuse_host_tensors(operation, args, kwargs)
    stays = kwargs.get("device") in (None, DEVICE, torch.device(NAME))
    plain_args, plain_kwargs = tree_map(lambda x: x.held if isinstance(x, DeviceTensor) else x, (args, kwargs))
    if "device" in kwargs:
        plain_kwargs["device"] = torch.device("cpu")
    if operation is aten.histc.default:  # CUDA counts integers, and a CPU only floats.
        plain_args = (plain_args[0].float(), *plain_args[1:])
    result = operation(*plain_args, **plain_kwargs)
    if operation is aten.copy_.default:
        return args[0]
    if not stays:
        return result
    # A view is an inference tensor only if its base is one.
    with torch.inference_mode(args[0].is_inference()) if operation.is_view else nullcontext():
        wrapped = tree_map(lambda x: DeviceTensor(x) if isinstance(x, torch.Tensor) else x, result)
    return return_and_correct_aliasing(operation, args, kwargs, wrapped)


def register(name, function):
    library.impl(name, function, "PrivateUse1")


# What torch calls before any tensor of ours exists to take the call.
library = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.eye.m):
    register(factory, lambda *args, factory=factory, **kwargs: run(factory, *args, **kwargs))
register(aten.arange.default, lambda stop, **kwargs: run(aten.arange.start_step, 0, stop, 1, **kwargs))
register(aten.arange.start, lambda start, stop, **kwargs: run(aten.arange.start_step, start, stop, 1, **kwargs))
register(aten.eye.default, lambda size, **kwargs: run(aten.eye.m, size, size, **kwargs))
register(aten._copy_from.default, lambda source, target, *_: run(aten.copy_.default, target, source))
