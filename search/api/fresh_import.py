"""Compares the caller's modules with a fresh import of their files, which is what a worker gets.

The fresh import runs in a subprocess, so that its side effects do not reach the caller.
"""

import importlib
import json
import marshal
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType

from search import model_logging
from search.api.module_snapshot import ModuleSnapshot, hash_code, iterate_code_objects
from search.errors import UsageError
from trainables.runtime.loading.importer import Source, install_sources

Modules = Mapping[str, ModuleType]  # by name

_PYC_HEADER_BYTES = 16
# Changes each field of the local time, so that a timestamp of any resolution differs.
_SHIFTED_TIME_ZONE = {"TZ": "UTC-23:37:23"}

# By module name, its spec (which a reload replaces) and the hash of its file at the last check.
_checked_imports: dict[str, tuple[ModuleSpec, str]] = {}


def find_changed_variables(modules: Modules) -> list[str]:
    """Return the variables that the caller has changed since it imported `modules`.

    A variable that differs between two fresh imports, such as a timestamp or an unseeded network,
    cannot be compared and is left out.
    """
    snapshot = ModuleSnapshot(modules)
    first = _hash_fresh_import(modules, {})
    if first is None:  # the launch reports why the import fails
        return []
    changed = snapshot.select_used(_find_differences(snapshot.digests, first))
    if not changed:
        return []
    second = _hash_fresh_import(modules, _SHIFTED_TIME_ZONE) or first
    volatile = _find_differences(first, second)
    return [path for path in changed if path not in volatile]


def require_reloaded(modules: Modules) -> None:
    """Raise UsageError if the file of a module was edited after the caller imported it."""
    for name, module in modules.items():
        if _is_edited(name, module):
            raise UsageError(
                f"{module.__file__} was edited after this process imported it, so {name} still "
                f"has the old definitions. Call importlib.reload({name}) and repeat each "
                f"`from {name} import`, or restart Python."
            )


def _is_edited(name: str, module: ModuleType) -> bool:
    spec = module.__spec__
    # Another loader, such as pytest's, may rewrite the code.
    if spec is None or type(loader := spec.loader) is not SourceFileLoader:
        return False
    try:
        compiled = loader.source_to_code(loader.get_data(loader.path), loader.path)
    except OSError:
        return False
    except SyntaxError:
        return True
    current = set(map(hash_code, iterate_code_objects(compiled)))
    if any(
        code.co_filename == loader.path and hash_code(code) not in current
        for code in ModuleSnapshot({name: module}).code_objects
    ):
        return True
    # Only a previous hash of the file distinguishes an edited constant from a reassigned one.
    checked_spec, checked_hash = _checked_imports.get(name, (None, None))
    imported_hash = checked_hash if checked_spec is spec else _hash_cached_bytecode(spec.cached)
    file_hash = hash_code(compiled)
    if imported_hash not in (None, file_hash) and find_changed_variables({name: module}):
        return True
    _checked_imports[name] = spec, file_hash
    return False


def _hash_cached_bytecode(path: str | None) -> str | None:
    """Return the hash of a .pyc file, or None if the module's import cannot have updated it."""
    if not path or sys.dont_write_bytecode or not os.access(Path(path).parent, os.W_OK):
        return None
    try:
        return hash_code(marshal.loads(Path(path).read_bytes()[_PYC_HEADER_BYTES:]))
    except (OSError, EOFError, ValueError):
        return None


def _find_differences(left: Mapping[str, str], right: Mapping[str, str]) -> set[str]:
    return {path for path, _ in left.items() ^ right.items()}


def _hash_fresh_import(modules: Modules, environment: Mapping[str, str]) -> dict[str, str] | None:
    """Return `ModuleSnapshot.digests` from a subprocess, or None if the import fails there."""
    paths = {name: str(module.__file__) for name, module in modules.items()}
    python_path = [str(Path(entry).absolute()) for entry in sys.path]
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "digests.json")
        subprocess.run(
            [sys.executable, "-P", "-m", __spec__.name],
            input=pickle.dumps((paths, python_path, output_path)),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**os.environ, **environment},
            check=False,
        )
        return json.loads(output_path.read_bytes()) if output_path.exists() else None


def main() -> None:
    paths, python_path, output_path = pickle.load(sys.stdin.buffer)
    sys.path[:] = dict.fromkeys([*python_path, *sys.path])
    # Import from source: a .pyc file hides an edit that keeps the size and the mtime's second.
    sources = {name: Source(path, Path(path).read_bytes()) for name, path in paths.items()}
    install_sources(python_path[0], sources)
    with model_logging.discard_model_logs():
        modules = {name: importlib.import_module(name) for name in paths}
    output_path.write_text(json.dumps(ModuleSnapshot(modules).digests))
    os._exit(0)  # a thread that a module has started may never end


if __name__ == "__main__":
    main()
