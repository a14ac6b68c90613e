"""Installs `CallMode` and `KernelMode`, and patches the device queries of `torch.cuda`."""

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from unittest import mock

import torch

from harness.fake_cuda.calls import CallMode
from harness.fake_cuda.kernels import KernelMode
from harness.fake_cuda.memory import FakeGpu


class FakeCuda(contextlib.ExitStack):
    """A context in which device "cuda" is simulated with `gpus`, by default one `FakeGpu`."""

    def __init__(self, *gpus: FakeGpu):
        super().__init__()
        self.gpus, self.current = gpus or (FakeGpu(),), 0
        self.operations, self.waits = Counter(), Counter()
        self.to_gpu = self.copying = False  # see `CallMode._set_result_device`
        self.generator = torch.Generator()
        self.generator.seed()

    @property
    def visible(self) -> Sequence[FakeGpu]:
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")  # as Ray sets it for a worker
        if visible_devices is None:
            return self.gpus
        return [self.gpus[int(index)] for index in visible_devices.split(",") if index]

    @property
    def current_gpu(self) -> FakeGpu:
        if self.current >= len(self.visible):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.visible[self.current]

    def reset_counters(self):
        self.operations.clear()
        self.waits.clear()
        self.current_gpu.peak = self.current_gpu.used

    def __enter__(self):
        calls, autocast, backward = (
            CallMode(self),
            torch.autocast.__init__,
            torch.autograd._engine_run_backward,
        )

        def init_cpu_autocast(context, device_type, *args, **kwargs):
            autocast(context, "cpu", *args, **kwargs)

        def run_backward(*args, **kwargs):
            with calls:  # torch has left the mode by now, and a custom backward needs it
                return backward(*args, **kwargs)

        self.enter_context(mock.patch.multiple(torch.cuda, **self._make_cuda_functions()))
        # In a CUDA build of torch, `torch.accelerator` would go straight to the driver.
        self.enter_context(mock.patch("torch.accelerator.current_accelerator", return_value=None))
        self.enter_context(mock.patch.object(torch.autocast, "__init__", init_cpu_autocast))
        self.enter_context(mock.patch("torch.autograd._engine_run_backward", run_backward))
        self.enter_context(calls)
        self.enter_context(KernelMode(self))
        return self

    def _make_cuda_functions(self):
        return {
            "is_available": lambda: any(not gpu.kernel_error for gpu in self.visible),
            "device_count": lambda: len(self.visible),
            "device": lambda index: mock.patch.object(self, "current", index),
            "current_device": lambda: self.current,
            "get_device_name": lambda device=None: self.current_gpu.name,
            "get_device_capability": lambda device=None: self.current_gpu.capability,
            "is_bf16_supported": lambda including_emulation=True: (
                including_emulation or self.current_gpu.capability[0] >= 8
            ),
            "is_current_stream_capturing": lambda: False,
            "synchronize": lambda device=None: self.waits.update(["synchronize"]),
            "manual_seed": self.generator.manual_seed,
            "manual_seed_all": self.generator.manual_seed,
            "get_rng_state": lambda device=None: self.generator.get_state(),
            "set_rng_state": lambda state, device=None: self.generator.set_state(state),
            "empty_cache": lambda: None,
            "mem_get_info": lambda device=None: (
                self.current_gpu.size - self.current_gpu.used,
                self.current_gpu.size,
            ),
            "memory_allocated": lambda device=None: self.current_gpu.used,
            "max_memory_reserved": lambda device=None: self.current_gpu.peak,
            "reset_peak_memory_stats": lambda: setattr(
                self.current_gpu, "peak", self.current_gpu.used
            ),
        }
