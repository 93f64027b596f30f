"""Any nest of containers as a tree of plain records.

JAX's own flattening will not do: it fails on mixed keys and on cycles, and stops at containers
that nobody registered.
"""

import collections
import contextlib
import dataclasses
import reprlib
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax.tree_util import DictKey, FlattenedIndexKey, GetAttrKey, SequenceKey

from . import read_torch
from .leaf import bad_count
from .read import ARRAYS, Reading, read_array, read_number

MAX_DEPTH = 32
# Containers that share containers can unfold to billions of nodes. After this many nodes met
# again, a repeated container only points to where it first appeared.
MAX_REPEATS = 10_000
_SEQUENCES = (list, tuple, collections.deque)
_reprs = reprlib.Repr()
_reprs.maxstring = _reprs.maxother = 60


@dataclass(slots=True, eq=False)
class Node:
    """A container, an array, a number or anything else."""

    key: str  # as in a path: `.weight` or `[0]`
    kind: str = ""  # a container's type, or the type of the box around a leaf
    text: str = ""  # what stands for a value that is not an array, or for children cut off
    reading: Reading | None = None
    grad: "Node | None" = None
    children: tuple["Node", ...] = ()
    leaves: int = 0  # here and below
    bad: int = 0  # how many of them hold a NaN or an infinity, or have a gradient that does
    cut: bool = False  # whether something here went unread


class Child(NamedTuple):
    name: Any  # the key, index or attribute name, by which a gradient finds its parameter
    key: str
    value: Any


def build(tree: Any, grads: Any = None) -> Node:
    """The records of `tree`, with each array of `grads` attached to its counterpart."""
    return _Walk().visit(tree, grads, "", "")


def build_named(values: Iterable[tuple[str, Any]]) -> Node:
    """The records of several variables, whose paths start with their names."""
    walk = _Walk()
    return _container("", "", [walk.visit(v, None, name, name) for name, v in values])


def descend(node: Node) -> Iterator[Node]:
    """`node` and all below it, in order, without gradients."""
    pending = [node]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(reversed(node.children))


def holds_values(value: Any) -> bool:
    """Whether `value` is an array or a container."""
    try:
        return _is_array(value) or _children(value) is not None
    except Exception:
        return False


def is_bad(node: Node | None) -> bool:
    """Whether the node itself holds a NaN or an infinity."""
    return bool(node and node.reading and bad_count(node.reading.summary))


class _Walk:
    def __init__(self) -> None:
        self.open: dict[int, str] = {}  # the paths of the containers being visited
        self.seen: dict[int, tuple[str, Any]] = {}  # Holding the object keeps its id unique.
        self.repeats = 0

    def visit(self, value: Any, grad: Any, key: str, path: str) -> Node:
        try:
            children = None if _is_array(value) else _children(value)
            node = _leaf(value, key, path) if children is None else None
        except Exception as error:  # It runs the user's code, on objects in any state.
            text = f"<{type(value).__name__}: reading it raised {type(error).__name__}>"
            return Node(key, text=text, cut=True)
        if node is not None:
            return self.attach(node, value, grad, path)
        return self.enter(value, children or [], grad, key, path)

    def attach(self, node: Node, value: Any, grad: Any, path: str) -> Node:
        if grad is None and read_torch.is_tensor(value):
            grad = read_torch.grad_of(value)
        if grad is None:
            return node
        found = _Walk().visit(grad, None, "grad", path)
        if found.leaves and (found.children or not node.reading):
            raise _mismatch(path)
        if found.reading and found.reading.summary.dtype != "float0":
            node.grad, node.bad = found, node.bad or found.bad
        return node

    def enter(self, value: Any, children: list[Child], grad: Any, key: str, path: str) -> Node:
        kind = type(value).__name__
        if isinstance(value, (Mapping, *_SEQUENCES)) and not hasattr(type(value), "_fields"):
            kind += f"({len(children)})"
        if id(value) in self.open:
            return Node(key, kind, f"cycle back to {self.open[id(value)] or 'the root'}")
        if children and len(self.open) >= MAX_DEPTH:
            return Node(key, kind, "nested too deeply", cut=True)
        if children and id(value) in self.seen:
            self.repeats += len(children)
            if self.repeats > MAX_REPEATS:
                return Node(key, kind, f"same as {self.seen[id(value)][0]}", cut=True)
        self.seen.setdefault(id(value), (path, value))

        boxed = [child.key for child in children] == [".value"]  # as Flax holds a variable
        grads = {"value": grad} if boxed and _is_array(grad) else _grads(grad, children, path)
        self.open[id(value)] = path
        nodes = [self.visit(c.value, grads.get(c.name), c.key, path + c.key) for c in children]
        del self.open[id(value)]
        if boxed and nodes[0].reading and not nodes[0].kind:
            return dataclasses.replace(nodes[0], key=key, kind=kind)
        # Flax keeps an empty private container in every module.
        nodes = [n for n in nodes if n.leaves or n.text or n.children or n.key[:2] != "._"]
        return _container(key, kind, nodes)


def _container(key: str, kind: str, nodes: list[Node]) -> Node:
    leaves, bad = sum(node.leaves for node in nodes), sum(node.bad for node in nodes)
    return Node(key, kind, children=tuple(nodes), leaves=leaves, bad=bad)


def _leaf(value: Any, key: str, path: str) -> Node:
    text = ""
    if isinstance(value, ARRAYS):
        reading = read_array(value, path)
    elif read_torch.is_tensor(value):
        reading = read_torch.read_tensor(value, path)
    elif isinstance(value, int | float | complex):
        reading, text = read_number(value, path), _repr(value)
    else:
        return Node(key, text=_describe(value))
    return Node(key, "", text, reading, leaves=1, bad=int(bad_count(reading.summary) > 0))


def _describe(value: Any) -> str:
    if callable(value) and isinstance(name := getattr(value, "__name__", None), str):
        return f"<{'class' if isinstance(value, type) else 'function'} {name}>"
    return _repr(value)


def _repr(value: Any) -> str:
    try:
        return _reprs.repr(value)
    except Exception:  # reprlib guards only against types that it does not know.
        return f"<{type(value).__name__}>"


def _is_array(value: Any) -> bool:
    return isinstance(value, ARRAYS) or read_torch.is_tensor(value)


def _grads(grad: Any, children: list[Child], path: str) -> dict[Any, Any]:
    """The children of a container's gradient, by name. Flax's is a mapping, not a module."""
    if grad is None:
        return {}
    found = _children(grad)
    if found is None:
        if _is_array(grad):
            raise _mismatch(path)
        return {}
    names = {child.name for child in children}
    for child in found:
        if child.name not in names and build(child.value).leaves:
            raise _mismatch(path + child.key)
    return {child.name: child.value for child in found}


def _mismatch(path: str) -> ValueError:
    return ValueError(f"grads does not have the structure of the tree at {path or 'the root'}.")


def _children(value: Any) -> list[Child] | None:
    """What a container holds, in JAX's order where JAX has one. `None` for any other value."""
    if value is None or isinstance(value, str | int | float | type):
        return None
    if type(value) in (dict, collections.defaultdict):
        with contextlib.suppress(Exception):  # Keys of mixed types have no order.
            return _items((key, value[key]) for key in sorted(value))
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        return _attributes(zip(value._fields, value, strict=True))
    elif jax.tree_util.is_tree_node(type(value)):
        with contextlib.suppress(Exception):  # It may be half built, or sort its keys.
            pairs, _ = jax.tree_util.flatten_one_level_with_keys(value)
            return [Child(_name(key), str(key), child) for key, child in pairs]
        if not isinstance(value, Mapping):
            return _attributes(vars(value).items())
    if isinstance(value, Mapping):
        return _items(value.items())
    if isinstance(value, _SEQUENCES):
        return [Child(index, f"[{index}]", child) for index, child in enumerate(value)]
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        return _attributes((name, getattr(value, name)) for name in names if hasattr(value, name))
    if isinstance(value, types.SimpleNamespace):
        return _attributes(vars(value).items())
    return _attributes(read_torch.members(value)) if read_torch.is_module(value) else None


def _items(pairs: Iterable[tuple[Any, Any]]) -> list[Child]:
    # A long string stays whole, so that the path is the one JAX gives.
    return [Child(k, f"[{repr(k) if type(k) is str else _repr(k)}]", v) for k, v in pairs]


def _attributes(pairs: Iterable[tuple[str, Any]]) -> list[Child]:
    return [Child(name, f".{name}", child) for name, child in pairs]


def _name(key: Any) -> Any:
    match key:
        case GetAttrKey():
            return key.name
        case SequenceKey():
            return key.idx
        case DictKey() | FlattenedIndexKey():
            return key.key
    return str(key)
