import sys
import textwrap

import pytest

from trainables.runtime.loading.plugins import find_plugin

MODEL = """
from dataclasses import dataclass

class Base:
    @dataclass
    class Config:
        code: str = ""

    def __init__(self, config, context): self.config, self.context = config, context
    def train_epoch(self, epoch): return {}
    def evaluate(self, data): return {}
    def state_dict(self): return {}
    def load_state_dict(self, state): pass
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """Return a function that builds a `Plugin`, then deletes its files as if on another node."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    names = {"medsweep_plugin"}

    def make_plugin(model, **modules):
        names.update(modules)
        for name, text in {"model": MODEL + textwrap.dedent(model), **modules}.items():
            (tmp_path / f"{name}.py").write_text(text)
        result = find_plugin(f"{tmp_path}/model.py:Model")
        for file in tmp_path.glob("*.py"):
            file.unlink()
        return result

    yield make_plugin
    for name in names:
        sys.modules.pop(name, None)
