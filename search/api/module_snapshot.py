"""Hashes the variables of imported modules, so that two processes can compare them.

A pickle is no substitute: it depends on object identity, and fails on a lock or an open file.
"""

import copyreg
import dis
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import torch

# Class attributes that the interpreter derives or fills on demand.
DERIVED_ATTRIBUTES = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}
DERIVED_ATTRIBUTES |= {"__annotations_cache__", "__annotate_func__"}
PRIMITIVE_TYPES = (type(None), bool, int, float, complex, str, bytes)

_DYNAMIC_LOOKUPS = {"getattr", "hasattr", "vars", "globals", "eval", "__dict__", "attrgetter"}
_MAX_SPLIT_DEPTH = 3
_MAX_SPLIT_LENGTH = 200


class ModuleSnapshot:
    """`digests` has a hash for each variable, by a path such as `model.CONFIG['lr']`.

    Classes, instances and small dicts are split into their members, so that a member that differs
    at each import does not hide a change to another.
    """

    def __init__(self, modules: Mapping[str, ModuleType]) -> None:
        self.digests: dict[str, str] = {}
        self.code_objects: list[CodeType] = []
        self._module_names = set(modules)
        self._variable_names: dict[str, str] = {}  # by path
        self._callable_names: set[str] = set()  # medsweep calls some, so all count as used
        self._ancestors: dict[int, int] = {}  # the depth of each object being hashed, by its id
        # Each entry keeps its object alive, so that no other object gets its id.
        self._cache: dict[int, tuple[Any, str]] = {}
        for module_name, module in sorted(modules.items()):
            for name, value in sorted(vars(module).copy().items()):
                path = f"{module_name}.{name}"
                is_submodule = isinstance(value, ModuleType) and value.__name__ == path
                if not (name.startswith("__") and name.endswith("__")) and not is_submodule:
                    self._cache.clear()
                    self._callable_names.update([name] if callable(value) else [])
                    self._record_digests(name, path, value, depth=0)

    def select_used(self, paths: Iterable[str]) -> list[str]:
        """Return the paths whose module variable a function of these modules may read."""
        names = {name for code in self.code_objects for name in code.co_names}
        if names & _DYNAMIC_LOOKUPS:
            return sorted(paths)
        names |= self._callable_names
        return sorted(p for p in paths if p not in self.digests or self._variable_names[p] in names)

    def _record_digests(self, variable_name: str, path: str, value: Any, depth: int) -> None:
        self._variable_names[path] = variable_name
        members = self._get_members_by_suffix(value) if depth < _MAX_SPLIT_DEPTH else None
        if members is None:
            try:
                self.digests[path] = self._hash(value)
            except RecursionError:
                self.digests[path] = type(value).__qualname__
            return
        is_class = isinstance(value, type)
        self.digests[path] = self._hash(value.__bases__ if is_class else type(value).__qualname__)
        for suffix, member in members.items():
            self._record_digests(variable_name, path + suffix, member, depth + 1)

    def _get_members_by_suffix(self, value: Any) -> dict[str, Any] | None:
        """Return the members of `value` by path suffix, or None if it is hashed as a whole."""
        value_type = type(value)
        if isinstance(value, type) and value.__module__ in self._module_names:
            return {f".{name}": member for name, member in _get_class_members(value).items()}
        is_small_dict = value_type is dict and len(value) <= _MAX_SPLIT_LENGTH
        if is_small_dict and all(type(key) in PRIMITIVE_TYPES for key in value):
            return {f"[{key!r}]": item for key, item in value.items()}
        is_plain_class = value_type.__base__ is object and not hasattr(value_type, "__slots__")
        if is_plain_class and value_type.__module__ in self._module_names:
            return {f".{name}": member for name, member in vars(value).items()}
        return None

    def _hash(self, value: Any) -> str:
        if type(value) in PRIMITIVE_TYPES:
            text = f"{value:#x}" if type(value) is int else ascii(value)
            return hashlib.sha256(text.encode()).hexdigest()
        if id(value) in self._ancestors:
            return f"cycle {len(self._ancestors) - self._ancestors[id(value)]}"
        if id(value) not in self._cache:
            self._ancestors[id(value)] = len(self._ancestors)
            try:
                parts = [type(value).__qualname__, *self._get_parts(value)]
                digest = hashlib.sha256(" ".join(map(self._hash, parts)).encode()).hexdigest()
            finally:
                del self._ancestors[id(value)]
            self._cache[id(value)] = value, digest
        return self._cache[id(value)][1]

    def _get_parts(self, value: Any) -> Iterable[Any]:
        """Return what determines `value`. An object that cannot be pickled has no parts."""
        if type(value) in (list, tuple):
            return value
        if type(value) in (dict, MappingProxyType):
            return [part for item in value.items() for part in item]
        if type(value) in (set, frozenset):
            return sorted(map(self._hash, sort_set(value)))
        if isinstance(value, ModuleType):
            return [value.__name__]
        if isinstance(value, CodeType):
            return [hash_code(value)]
        if isinstance(value, FunctionType):
            return self._get_function_parts(value)
        if isinstance(value, type):
            if value.__module__ not in self._module_names:
                return value.__module__, value.__qualname__
            return value.__qualname__, value.__bases__, _get_class_members(value)
        if isinstance(value, property):
            return value.fget, value.fset, value.fdel
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        try:
            return _get_object_parts(value)
        except Exception:  # `__reduce_ex__` of another library's class may raise anything
            return []

    def _get_function_parts(self, function: FunctionType) -> Iterable[Any]:
        code = function.__code__
        if function.__globals__.get("__name__") in self._module_names:
            self.code_objects += iterate_code_objects(code)
        elif "<locals>" not in code.co_qualname:  # else a decorator's wrapper, with a closure
            return function.__module__, code
        defaults = function.__defaults__, function.__kwdefaults__
        return code, defaults, get_closure_values(function), vars(function)


def hash_code(code: CodeType) -> str:
    """Hash what `code` computes. Its file name and line numbers are left out."""

    def describe_constant(constant: Any) -> Any:
        if isinstance(constant, CodeType):
            return hash_code(constant)
        return sorted(map(ascii, constant)) if isinstance(constant, frozenset) else constant

    instructions = [(op.opname, describe_constant(op.argval)) for op in dis.get_instructions(code)]
    for index, instruction in enumerate(instructions):
        if instruction == ("STORE_NAME", "__firstlineno__"):  # in the body of a class
            instructions[index - 1] = instruction
    parts = instructions, code.co_varnames, code.co_exceptiontable
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def iterate_code_objects(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and that of each function and class inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code_objects(constant)


def get_closure_values(function: FunctionType) -> list[Any]:
    """Return the value of each cell of the closure, with None for an empty cell."""
    values = []
    for cell in function.__closure__ or ():
        try:
            values.append(cell.cell_contents)
        except ValueError:
            values.append(None)
    return values


def sort_set(items: Iterable[Any]) -> list[Any]:
    """Return the items in an order that depends on neither memory addresses nor the hash seed."""
    return sorted(items, key=lambda item: re.sub(r" at 0x\w+", "", repr(item)))


def get_tensor_bytes(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()


def _get_class_members(cls: type) -> dict[str, Any]:
    return {name: member for name, member in vars(cls).items() if name not in DERIVED_ATTRIBUTES}


def _get_object_parts(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        content = hashlib.sha256(get_tensor_bytes(value).data).hexdigest()
        return [str(value.dtype), tuple(value.shape), value.requires_grad, content]
    if isinstance(value, np.memmap):  # hashing the content would read the whole file
        return [str(value.filename), value.offset, str(value.dtype), value.shape]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        content = hashlib.sha256(np.ravel(value).view(np.uint8).data).hexdigest()
        return [str(value.dtype), value.shape, content]
    reducer: Any = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # pickled by name, as the wrapper of `functools.cache` is
        return [reduced, getattr(value, "__wrapped__", None)]
    return [*reduced[:3], *(list(items or ()) for items in reduced[3:5])]
