"""Intercepts operators: marks results, applies CUDA's checks, and counts kernels and waits."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.fake_cuda.memory import find_tensors, is_on_gpu

# Operators that make the host wait for the GPU, for a value or for the size of the result.
SYNCHRONISING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "allclose", "_unique2"}
SYNCHRONISING |= {"bincount", "repeat_interleave", "_linalg_check_errors"}
WITHOUT_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
WITHOUT_KERNEL |= {"_unsafe_view", "set_", "resize_", "_local_scalar_dense"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class KernelMode(TorchDispatchMode):
    def __init__(self, cuda):
        super().__init__()
        self.cuda = cuda

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self._run(operator, args, kwargs or {})

    def _run(self, operator, args, kwargs):
        cuda, inputs = self.cuda, find_tensors(args, kwargs)
        to_gpu = cuda.to_gpu if cuda.copying or not inputs else any(map(is_on_gpu, inputs))
        if operator.is_view or not to_gpu:
            return operator(*args, **kwargs)
        name = operator.overloadpacket.__name__
        if not cuda.copying:
            self._check_devices(operator, name, args, inputs)
        # Unlike CUDA's kernel, the CPU's never checks the layouts.
        if name == "_fused_adam_" and not _has_matching_layouts(args[:4]):
            raise RuntimeError("params, grads and moments must have the same layout")
        if name in SYNCHRONISING:
            cuda.waits[name] += 1
        if operator.namespace == "aten" and name not in WITHOUT_KERNEL:
            cuda.operations[name] += _count_kernels(operator, name, args)
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        with self._use_gpu_generator() if is_random else contextlib.nullcontext():
            result = operator(*args, **kwargs)
        for tensor in find_tensors(result):
            if not any(tensor is input_tensor for input_tensor in inputs):
                cuda.current_gpu.allocate(tensor)
        return result

    def _check_devices(self, operator, name, args, inputs):
        """Reject host tensors, except scalars, indices and the source of a copy, as CUDA does."""
        from_host = [tensor for tensor in inputs if not is_on_gpu(tensor)]
        if name == "copy_":
            self.cuda.waits.update(["copy"] * bool(from_host))
            return
        if name in INDEXING and is_on_gpu(args[0]):
            indices = find_tensors(args[1])
            self.cuda.waits.update(
                "index" for i in indices if i.dtype == torch.bool or not is_on_gpu(i)
            )
            from_host = [t for t in from_host if not any(t is index for index in indices)]
        if any(t.ndim or (operator._schema.is_mutable and t is args[0]) for t in from_host):
            raise RuntimeError(f"{operator}: Expected all tensors to be on the same device")

    @contextlib.contextmanager
    def _use_gpu_generator(self):
        """Draw from the GPU's separate generator, which exposes code that does not seed it."""
        host, gpu = torch.default_generator, self.cuda.generator
        saved = host.get_state()
        host.set_state(gpu.get_state())
        try:
            yield
        finally:
            gpu.set_state(host.get_state())
            host.set_state(saved)


def _count_kernels(operator, name, args):
    """Return the kernel count. A foreach operator is one kernel only if its layouts match."""
    if torch.Tag.inplace_view in operator.tags:
        return 0
    lists = [arg for arg in args if isinstance(arg, list) and find_tensors(arg)]
    return len(lists[0]) if name.startswith("_foreach_") and not _has_matching_layouts(lists) else 1


def _has_matching_layouts(lists):
    def get_layout(tensor):
        return tuple(
            (n, step) for n, step in zip(tensor.shape, tensor.stride(), strict=True) if n > 1
        )

    return all(len(set(map(get_layout, tensors))) == 1 for tensors in zip(*lists, strict=True))
