"""The static half of an `Outcome` as JSON, for `jax.export`.

Loading it runs no code, so it holds no functions and no classes. Where the checks are still
alive, in the process that wrote it, they are used instead.
"""

import json
import re
import uuid
import weakref
from collections import OrderedDict
from typing import Any

import jax
import jax.numpy as jnp

from ..._frames import stack as stacks
from ..._frames.stack import Frame, Stack
from ..._libraries.catalogue import JAX_STACK
from ..._trees.leaves import PyTree
from ..._trees.skeleton import HOLE, fill_traced, take_out, take_out_traced
from ..._values.device import Reduced
from ..._values.shown import KeyType
from ..check import Check, Needs, Site
from ..device.evidence import Evidence, Large, LeafEvidence, Rows, Small
from .outcome import Sites

Json = Any

_VERSION = 1
_LARGE_KEYS = ("count", "indices", "mask", "reduced", "shown")  # for the fields of `Large`
_LIBRARY = re.compile(
    rf"-packages[/\\]({'|'.join(JAX_STACK)})[/\\]|tracefilter[/\\]_|(contextlib|functools)\.py$"
)

_alive: weakref.WeakValueDictionary[str, Sites] = weakref.WeakValueDictionary()


def dumps(sites: Sites) -> bytes:
    key = next((key for key, known in _alive.items() if known is sites), uuid.uuid4().hex)
    _alive[key] = sites
    slots = [{number: _dump(site) for number, site in slot.items()} for slot in sites.by_slot]
    return json.dumps({"version": _VERSION, "id": key, "slots": slots}).encode()


def loads(data: bytes) -> Sites:
    stored = json.loads(data)
    if stored["version"] != _VERSION:
        raise ValueError("This function was exported with a newer tracefilter. Upgrade to load it.")
    slots = [{int(n): _load(site) for n, site in slot.items()} for slot in stored["slots"]]
    return _alive.get(stored["id"]) or Sites(slots)


def _dump(site: Site) -> Json:
    check = site.check
    owners = {"loop_owners": site.loop_owners} if any(site.loop_owners) else {}
    holes = (HOLE for _ in check.values.leaves)
    return (
        owners
        | {
            "layout": _dump_layout(jax.tree.map(_dump_array, site.layout)),
            "loops": site.loops,
            "axes": list(map(str, site.axes)),
            "traced": stacks.own(site.stack),
            "stack": stacks.users(check.stack)[-1:],
            "needs": check.needs._asdict(),
            "paths": check.paths,
            "checked": check.checked,
            "values": {k: _dump_value(v) for k, v in fill_traced(check.values, holes).items()},
            "fmt": check.fmt if isinstance(check.fmt, str) else None,
            "name": check.name,
            "on_error": check.on_error,
        }
        | ({"keys": [key and (key.dtype, key.shape) for key in check.keys]} if check.keys else {})
    )


def _load(stored: Json) -> Site:
    values = {name: _load_value(value) for name, value in stored["values"].items()}
    check = Check(
        structure=jax.tree.structure(None),
        needs=Needs(**stored["needs"]),
        tree=take_out(_by_path(stored["paths"]), lambda x: True)[0],
        paths=tuple(stored["paths"]),
        checked=stored["checked"],
        values=take_out_traced(values)[0],
        fmt=stored["fmt"],
        name=stored["name"],
        on_error=stored["on_error"],
        droppable=False,
        stack=_load_stack(stored["stack"]),
        keys=tuple(key and KeyType(key[0], tuple(key[1])) for key in stored.get("keys", ())),
    )
    layout = _load_layout(jax.tree.map(_load_array, stored["layout"]))
    loops = tuple(map(tuple, stored["loops"]))
    axes, owners = tuple(stored["axes"]), tuple(stored.get("loop_owners", ()))
    return Site(check, _load_stack(stored["traced"]), layout, (), loops, axes, owners)


def _dump_layout(layout: Evidence) -> Json:
    leaves, values = (list(map(_dump_leaf, group)) for group in (layout.leaves, layout.values))
    rows = {"batch": layout.rows} if layout.rows else {}
    return rows | {"leaves": leaves, "place": layout.coordinates, "values": values}


def _load_layout(stored: Json) -> Evidence:
    leaves, values = (list(map(_load_leaf, stored[group])) for group in ("leaves", "values"))
    rows = Rows(*stored["batch"]) if "batch" in stored else None
    return Evidence(rows, leaves, stored["place"], values)


def _dump_leaf(leaf: LeafEvidence) -> Json:
    if isinstance(leaf, Large):
        fields = dict(zip(_LARGE_KEYS, leaf, strict=True)) | _dump_leaf(leaf.reduced)
        return {key: value for key, value in fields.items() if value is not None}
    if isinstance(leaf, Small):
        return {"array": leaf.array, "nonfinite": []} if leaf.mask is None else leaf._asdict()
    if isinstance(leaf, Reduced):
        return {"reduced": leaf._asdict()}
    return {} if leaf is None else {"array": leaf}


def _load_leaf(stored: Json) -> PyTree:
    shown: PyTree = Reduced(**stored["reduced"]) if "reduced" in stored else stored.get("array")
    if "count" in stored:
        return Large(*map((stored | {"reduced": shown}).get, _LARGE_KEYS))
    return Small(shown, stored.get("mask")) if stored.keys() & {"mask", "nonfinite"} else shown


def _dump_array(like: jax.ShapeDtypeStruct) -> str:
    return " ".join([like.dtype.name, *map(str, like.shape)])


def _load_array(text: str) -> jax.ShapeDtypeStruct:
    dtype, *shape = text.split()
    return jax.ShapeDtypeStruct(tuple(map(int, shape)), jnp.dtype(dtype))


def _dump_value(value: PyTree) -> Json:
    try:
        holes = [path for path, x in jax.tree.leaves_with_path(value) if x is HOLE]
    except (TypeError, ValueError):
        holes = []
    if holes:
        return {"paths": list(map(jax.tree_util.keystr, holes))}
    return {"static": value if isinstance(value, int | float) else str(value)}


def _load_value(stored: Json) -> PyTree:
    return stored["static"] if "static" in stored else _by_path(stored["paths"])


def _by_path(paths: list[str]) -> PyTree:
    """What stands in for a pytree whose classes are unknown."""
    return HOLE if paths == [""] else OrderedDict.fromkeys(paths, HOLE)


def _load_stack(stored: Json) -> Stack:
    """An older export also holds library frames, whose paths are those of another machine."""
    return tuple(x for x in map(Frame._make, stored) if not _LIBRARY.search(x.filename))
