"""Intercepts torch functions: fakes `.device`, and replaces "cuda" by marked CPU tensors."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode

from harness.fake_cuda.memory import find_tensors, is_on_gpu

GPU_TENSOR_ATTRIBUTES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}


class CallMode(TorchFunctionMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if (
            name == "__get__"
            and function.__self__.__name__ in GPU_TENSOR_ATTRIBUTES
            and is_on_gpu(args[0])
        ):
            return GPU_TENSOR_ATTRIBUTES[function.__self__.__name__]
        if name in ("__get__", "__set__", "device", "_parse_to"):
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._convert(name, *args, **kwargs)
        if name in ("tolist", "numpy", "__array__") and is_on_gpu(args[0]):
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy.")
            self.cuda.waits["to the host"] += 1
        to_gpu = any(map(is_on_gpu, find_tensors(args, kwargs)))
        if kwargs.get("device") is not None:
            to_gpu = torch.device(kwargs["device"]).type == "cuda"
            if index := torch.device(kwargs["device"]).index:  # only one GPU is in use at a time
                self.cuda.current = index
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor"):
                return self._convert("cuda" if to_gpu else "cpu", function(*args, **kwargs))
        if to_gpu and kwargs.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        with self._set_result_device(to_gpu, copying=name == "__deepcopy__"):
            result = function(*args, **kwargs)
        if name == "__deepcopy__" and to_gpu:  # it copies the storage without any operation
            self.cuda.current_gpu.allocate(result)
        return result

    def _convert(self, name, tensor, *args, copy=False, **kwargs):
        device, dtype, layout = name, None, kwargs.get("memory_format")
        if args and isinstance(args[0], torch.Tensor):
            device, dtype = "cuda" if is_on_gpu(args[0]) else "cpu", args[0].dtype
        elif name == "to":
            device, dtype, kwargs["non_blocking"], layout = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = is_on_gpu(tensor) if device is None else torch.device(device).type == "cuda"
        changes_device = to_gpu != is_on_gpu(tensor)
        if changes_device and not kwargs.get("non_blocking"):
            self.cuda.waits["to the GPU" if to_gpu else "to the host"] += 1
        with self._set_result_device(to_gpu, copying=changes_device):
            layout = layout or torch.preserve_format
            return tensor.to(
                dtype or tensor.dtype, copy=copy or changes_device, memory_format=layout
            )

    @contextlib.contextmanager
    def _set_result_device(self, to_gpu, copying):
        """Set the device of this call's results, which `KernelMode` cannot always infer."""
        previous = self.cuda.to_gpu, self.cuda.copying
        self.cuda.to_gpu, self.cuda.copying = to_gpu, copying
        try:
            yield
        finally:
            self.cuda.to_gpu, self.cuda.copying = previous
