"""The parts of an object that is no code: containers, arrays, tensors, networks and instances of any class."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import marshal
import os
import re
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from cascade_dask.detectors.fingerprint.modules import is_library

ATOMS = (type(None), bool, int, float, complex, str, bytes, type(Ellipsis))
_NUMBERS = {bool, int, float}
_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_CONTAINERS = (list, tuple, deque, set, frozenset, OrderedDict, dict, *_VIEWS)
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__")
_COMPILED_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType, types.BuiltinFunctionType)
# They hold caches, or the whole environment.
_OPAQUE = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet, type(os.environ))
# Their objects are live connections, which change all the time and decide no score. A future stands for its data.
_CONNECTIONS = ("distributed", "tornado", "asyncio")


class NamedValue(NamedTuple):
    """A value within another. `name` is what code calls it: a variable, an attribute or a key."""

    value: Any
    name: str | None = None


class Buffer(NamedTuple):
    """An array of plain numbers, which is known by its bytes."""

    array: Any


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance`, without asking the object, whose `__class__` may be the user's code."""
    return issubclass(type(value), kinds)


def is_own_module(name: Any) -> bool:
    """Whether an imported module is the user's own, as a script and a notebook are."""
    file = _file_of(name)
    return name == "__main__" or (file is not None and not is_library(file))


def is_own_class(kind: type) -> bool:
    """Whether a class is the user's own. One without a module, as `exec` makes, is unless it is compiled."""
    if kind.__module__ == "__main__" or _file_of(kind.__module__):
        return is_own_module(kind.__module__)
    return not any(is_a(member, _COMPILED_METHODS) for member in vars(kind).values())


def _file_of(name: Any) -> str | None:
    """The file of an imported module, or else that of its top-level package."""
    names = (name, name.partition(".")[0]) if isinstance(name, str) else ()
    files = (attributes(sys.modules.get(name)).get("__file__") for name in names)
    return next(filter(None, files), None)


def attributes(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    found: dict[str, Any] = {}
    with suppress(AttributeError, TypeError):
        found.update(object.__getattribute__(value, "__dict__"))
    for kind in type(value).__mro__:
        members = vars(kind) if "__slots__" in vars(kind) else {}
        for name, member in members.items():
            if is_a(member, types.MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def named(table: dict[str, Any]) -> list[NamedValue]:
    """The entries of a table whose order means nothing."""
    return [NamedValue(table[name], name) for name in sorted(table, key=str)]


def parts(value: Any, in_eval_mode: bool) -> list[NamedValue]:
    """All that decides how `value` behaves, but its class. `in_eval_mode` says that networks will be put in it."""
    torch = sys.modules.get("torch")
    if is_a(value, np.ndarray | np.generic):
        return [*_array(np.asarray(value)), *_held(value)]
    if torch and is_a(value, torch.Tensor):
        return _tensor(value, torch)
    if torch and is_a(value, torch.nn.Module):
        return _network(value, torch, in_eval_mode)
    if is_a(value, _CONTAINERS):
        return [*_items(value), *_held(value)]
    if is_a(value, types.MappingProxyType):
        return list(_items(dict(value)))
    if is_a(value, types.MethodType):
        return [NamedValue(value.__func__), NamedValue(value.__self__)]
    if is_a(value, staticmethod | classmethod):
        return [NamedValue(value.__func__)]
    if is_a(value, property):
        return [NamedValue(value.fget), NamedValue(value.fset)]
    if is_a(value, functools.cached_property):
        return [NamedValue(value.func)]
    if is_a(value, functools.partial):
        return [NamedValue(value.func), NamedValue(value.args), *named(value.keywords), *_held(value)]
    if is_a(value, _OPAQUE):
        return []
    module = str(type(value).__module__)
    if module.partition(".")[0] in _CONNECTIONS and type(value).__name__ != "Future":
        return []
    if is_detector_dataclass(type(value)):
        return [
            NamedValue(getattr(value, field.name), field.name) for field in dataclasses.fields(value) if field.compare
        ]
    if module.partition(".")[0] in ("numba", "functools", "numpy") and "__wrapped__" in (held := attributes(value)):
        # The rest of a Numba function or an lru_cache is what it has compiled or cached.
        return [NamedValue(held["__wrapped__"]), NamedValue(held.get("targetoptions")), NamedValue(held.get("otypes"))]
    return [*_pickled(value), NamedValue(attributes(value).get("__wrapped__"))]


def is_detector_dataclass(kind: type) -> bool:
    """Whether a class is, or derives from, a dataclass of the detectors' package. Its fields are all that it is."""
    is_ours = any(str(base.__module__).startswith("cascade_dask.detectors.") for base in kind.__mro__)
    return is_ours and dataclasses.is_dataclass(kind)


def _held(value: Any) -> list[NamedValue]:
    """An object's attributes, without those that a `cached_property` has stored."""
    held = attributes(value)
    for kind in type(value).__mro__:
        for name in held.keys() & vars(kind).keys():
            if is_a(vars(kind)[name], functools.cached_property):
                del held[name]
    return named(held)


def _items(container: Any) -> Iterator[NamedValue]:
    kind: Any = next(kind for kind in _CONTAINERS if is_a(container, kind))
    if issubclass(kind, dict):
        for key, item in list(kind.items(container)):
            yield from [NamedValue(item, key)] if type(key) is str else [NamedValue(key), NamedValue(item)]
        return
    items = list(kind.__iter__(container))
    if kind in (set, frozenset):
        items.sort(key=_rank)
    if set(map(type, items)) <= _NUMBERS:
        # At once, for speed. Version 2 does not tell equal numbers by whether they are one object.
        yield NamedValue(marshal.dumps(items, 2))
    else:
        yield from map(NamedValue, items)


def _rank(item: Any) -> str:
    """An order for the members of a set that is the same in every process."""
    if type(item) in ATOMS:
        return repr(item)
    if is_a(item, tuple):
        return repr([_rank(inner) for inner in tuple.__iter__(item)])
    if is_a(item, frozenset):
        return repr(sorted(map(_rank, item)))
    plain = [(name, value) for name, value in attributes(item).items() if type(value) in ATOMS]
    with suppress(AttributeError):
        plain.append(("name", object.__getattribute__(item, "__qualname__")))
    return f"{type(item).__qualname__} {plain}"


def _array(array: Any) -> list[NamedValue]:
    about = NamedValue(f"{array.dtype} {array.shape}")
    if array.dtype.names:
        # Field by field, since the padding between fields holds whatever was in memory.
        return [about, *(NamedValue(array[name]) for name in array.dtype.names)]
    if array.dtype.hasobject or array.dtype.kind == "U":
        return [about, NamedValue(array.tolist())]
    return [about, NamedValue(Buffer(array))]


def _tensor(tensor: Any, torch: Any) -> list[NamedValue]:
    about = NamedValue(f"{tensor.dtype} {tuple(tensor.shape)}")
    if tensor.is_meta:
        return [about]
    values = tensor.detach().cpu()
    values = values.dequantize() if values.is_quantized else values.to_dense().resolve_conj()
    # As bytes, since NumPy lacks some of torch's types.
    return [about, NamedValue(Buffer(values.contiguous().view(-1).view(torch.uint8).numpy()))]


def _network(network: Any, torch: Any, in_eval_mode: bool) -> list[NamedValue]:
    held = {str(name): value for value, name in _held(network)}
    if "_orig_mod" in held.get("_modules", ()):  # The rest is what torch.compile has made of it.
        return [NamedValue(network._orig_mod)]
    if is_a(network, torch.jit.ScriptModule):
        # `code` leaves constants out, and the graph has them.
        graph = network.inlined_graph.str(False) if hasattr(network, "forward") else ""
        graph = re.sub(r"___torch_mangle_\d+\.", "", graph)  # That counts the classes that the process has traced.
        held = {"graph": graph, "weights": dict(network.state_dict()), "training": network.training}
    elif is_a(network, torch.fx.GraphModule):
        held = {name: held[name] for name in held if name[0] != "_" or name in ("_parameters", "_buffers", "_modules")}
        held |= {"meta": None, "code": network.code}
    for name, value in held.items():
        if "_hooks" in name and is_a(value, dict):
            held[name] = list(value.values())  # The keys count all the hooks that the process has made.
    if in_eval_mode:
        held.pop("training", None)
    return named(held)


def _pickled(value: Any) -> list[NamedValue]:
    """What pickle would keep of an object, unless the user's own code decides that."""
    own = [kind for kind in type(value).__mro__ if is_own_class(kind)]
    if any(name in vars(kind) for kind in own for name in _PICKLING_METHODS):
        return _held(value)
    if own and all(kind is object or kind in own for kind in type(value).__mro__):
        return _held(value)
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return [NamedValue(reduced), NamedValue(sys.modules.get(getattr(value, "__module__", "")))]
    make, arguments, *rest = reduced
    state: Any = rest.pop(0) if rest else None
    more: Iterable[Any] = (list(item) if isinstance(item, Iterator) else item for item in rest)
    is_table = type(state) is dict and all(type(key) is str for key in state)
    return [
        NamedValue(make),
        NamedValue(arguments),
        *(named(state) if is_table else [NamedValue(state)]),
        *map(NamedValue, more),
    ]
