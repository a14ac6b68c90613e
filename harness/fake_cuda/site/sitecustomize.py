"""Activates the fake CUDA when a process imports torch, which most Ray processes never do."""

import importlib.util
import json
import os
import sys


class TorchImportHook:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        import_torch = spec.loader.exec_module

        def import_and_enter(module):
            import_torch(module)
            enter_fake_cuda()

        spec.loader.exec_module = import_and_enter
        return spec


def enter_fake_cuda():
    from harness.fake_cuda import GPUS_VARIABLE
    from harness.fake_cuda.memory import FakeGpu
    from harness.fake_cuda.mode import FakeCuda

    sys.fake_cuda = FakeCuda(
        *(FakeGpu(**fields) for fields in json.loads(os.environ[GPUS_VARIABLE]))
    )
    sys.fake_cuda.__enter__()


sys.meta_path.insert(0, TorchImportHook())
