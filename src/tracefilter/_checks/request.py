"""From the arguments of a check to its primitive, reporting mistakes on the way."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from .._compat import jaxprs, patches
from .._compat.patches import Feature
from .._config import OnError
from .._frames import stack as stacks
from .._report.errors import Kind, make_error
from .._report.notes import brief
from .._report.report import Offender, Report
from .._trees.children import short_repr
from .._trees.leaves import Leaf, PyTree, is_array, is_float, is_inexact, is_key
from .._trees.skeleton import Skeleton, fill_traced, take_out, take_out_traced
from .._values import template
from .._values.leaf import LeafSummary
from .._values.shown import key_type, stand_in
from . import headlines, known, predicates
from .check import Check, Format, Needs, Operands
from .device import verdict
from .primitive import check_p
from .unseen import is_checked, is_mutable_array, warn_of_unshown

_MAX_LEAVES = 10_000  # So many already take XLA gigabytes to compile.


@dataclass(frozen=True)
class Request:
    pred: PyTree
    fmt: Format
    values: Mapping[str, object] | None
    where: ArrayLike | None
    name: str | None
    on_error: OnError
    droppable: bool
    error: Kind
    stack: stacks.Stack
    waits: bool = True
    is_inserted: bool = False

    def __post_init__(self) -> None:
        if self.pred is None:
            raise TypeError('pred is None. To turn a check off, pass on_error="off".')
        if not (self.fmt is None or isinstance(self.fmt, str) or callable(self.fmt)):
            raise TypeError(f"fmt must be a string or a function, not {type(self.fmt).__name__}.")
        if not isinstance(self.name, str | None):
            raise TypeError(f"name must be a string, not {type(self.name).__name__}.")
        if self.values is not None and not (
            isinstance(self.values, Mapping) and all(isinstance(key, str) for key in self.values)
        ):
            raise TypeError("values must be a dict with strings for keys.")
        if not isinstance(self.waits, bool):
            raise TypeError(f"wait must be True or False, not {short_repr(self.waits)}.")
        if self.error is not None:
            _rehearse_error(self.error)


def _rehearse_error(kind: type[Exception]) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise TypeError(f"error must be a subclass of Exception, not {short_repr(kind)}.")
    try:
        make_error(Report("", (), "", 0), (), kind)
    except Exception as error:  # noqa: BLE001  It runs the user's `__init__`.
        raise TypeError(
            f"error must be a class that takes just a message, but {kind.__name__}(message) "
            f"raised {brief(error)}"
        ) from None


@jax.transfer_guard("allow")  # A check may take Python numbers, and its flag must be read.
def apply(request: Request, tree: PyTree) -> PyTree:
    """Check `tree`, and return it."""
    patches.prepare(Feature.CHECKS)
    skeleton, originals = take_out(tree, is_checked)
    _, values = take_out_traced(dict(request.values or {}))
    # NumPy's arrays are checked as JAX would take them, so only JAX's own can ask for 64 bits.
    own = [x for x in (*originals, *values) if not isinstance(x, np.ndarray | np.generic)]
    with jaxprs.keeping_64_bits(own):
        return _apply(request, tree, skeleton, originals)


def _apply(request: Request, tree: PyTree, skeleton: Skeleton, originals: list[Leaf]) -> PyTree:
    if len(originals) > _MAX_LEAVES:
        raise ValueError(
            f"This tree has {len(originals):,} leaves, and one check takes at most "
            f"{_MAX_LEAVES:,}. Stack alike leaves into arrays, or check a part of the tree."
        )
    leaves = list(map(_as_array, originals))
    keyed = jax.tree.leaves_with_path(tree)
    paths = tuple(jax.tree_util.keystr(path) for path, x in keyed if is_checked(x))
    active, masks, nonfinite = _read_conditions(request, tree, skeleton, leaves, paths)

    fmt, values = request.fmt, dict(request.values or {})
    whole = callable(fmt) or request.on_error == "breakpoint"
    uses: list[tuple[template.Name, str | None]] = []
    if isinstance(fmt, str):
        template.require_known(fmt, list(dict.fromkeys([*headlines.FIELDS, *values])))
        uses = template.fields(fmt)
    for key, value in values.items():
        if fmt is None or (key, "") in uses:  # The default message shows every value.
            warn_of_unshown(value, f"values[{key!r}]")
    needs = Needs(nonfinite, whole or ("tree" in dict(uses) and "tree" not in values), whole)
    value_skeleton, traced = take_out_traced(values)
    operands = Operands(active, leaves, masks, traced)
    args, structure = jax.tree.flatten(operands)
    # Python numbers are often flags and sizes, which must not turn into tracers.
    arrays = list(map(is_array, originals))
    check = Check(
        structure=structure,
        needs=needs,
        tree=skeleton,
        paths=paths,
        checked=sum(not is_key(x) for x in leaves),
        values=value_skeleton,
        fmt=fmt,
        name=request.name,
        on_error=request.on_error,
        droppable=request.droppable and any(arrays),
        stack=request.stack,
        error=request.error,
        waits=request.waits,
        is_inserted=request.is_inserted,
        keys=keys if any(keys := tuple(map(key_type, leaves + traced))) else (),
    )
    if isinstance(fmt, str):
        _rehearse(fmt, check, operands)
    if known.cannot_fail(operands, needs):
        return tree
    if request.on_error == "nan":
        return _poison(
            tree, skeleton, originals, verdict.failed(jax.lax.stop_gradient(operands), needs)
        )
    results = check_p.bind(*args, check=check)
    if not any(isinstance(x, Tracer) for x in results):
        return tree
    return skeleton.fill(map(lambda a, new, old: new if a else old, arrays, results, originals))


def _read_conditions(
    request: Request, tree: PyTree, skeleton: Skeleton, leaves: list[Array], paths: tuple[str, ...]
) -> tuple[Array, predicates.Masks, bool]:
    """`pred` and `where`, as `Operands.active`, `Operands.masks` and `Needs.nonfinite`."""
    pred = request.pred
    where = predicates.boolean(True if request.where is None else request.where, "where")
    if pred is predicates.nonfinite and not where.ndim:
        return where, [None] * len(leaves), True
    masks, one = predicates.read_pred(pred, tree, skeleton, leaves, paths)
    if where.ndim and one is not None and one.ndim:
        one = predicates.restrict_verdict(one, where)
        masks, where = predicates.read_pred(one, tree, skeleton, leaves, paths)[0], where.any()
    elif where.ndim:
        masks, where = predicates.restrict(masks, where, leaves, paths), where.any()
    if all(mask is None for mask in masks):
        where = where & (False if one is None else one.any())
    return where, masks, False


def _as_array(x: Leaf) -> Leaf:
    """A JAX array, or a NumPy array of the type that JAX would give it."""
    if is_mutable_array(x):
        return x[...]
    if isinstance(x, Array):
        return jaxprs.in_device_memory(x)
    with np.errstate(over="ignore"):
        try:
            return np.asarray(x, jnp.result_type(x))
        except OverflowError:  # A Python integer too large for any integer dtype in use.
            return _as_array(float(x))


def _rehearse(fmt: str, check: Check, operands: Operands) -> None:
    """Raise now if the template suits none of the leaves."""
    blank = functools.partial(stand_in, whole=False)
    tree = check.tree.fill(map(blank, operands.leaves)) if check.needs.tree else None
    given = {"tree": tree} | fill_traced(check.values, map(blank, operands.values))
    kinds = {(x.dtype, x.ndim) for x in operands.leaves if not is_key(x)}
    errors = []
    for dtype, ndim in kinds or {(np.dtype(np.float32), 0)}:
        one = 1.0 if is_inexact(dtype) else 1
        summary = LeafSummary("", (1,) * ndim, dtype.name, min=one, max=one, mean=1.0, std=1.0)
        leaf = Offender("", 1, ((0,) * ndim,), (one,), summary)
        try:
            return template.rehearse(fmt, headlines.leaf_fields(leaf) | given)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _poison(tree: PyTree, skeleton: Skeleton, leaves: list[Leaf], failed: Array) -> PyTree:
    """`tree`, with NaN for its floating-point leaves if the check has `failed`."""
    if not isinstance(failed, Tracer) and not failed:
        return tree
    for ref in filter(is_mutable_array, leaves):
        if is_inexact(ref.dtype):
            ref[...] = _nan_if(failed, ref[...])
    return skeleton.fill(_nan_if(failed, x) if is_float(x) else x for x in leaves)


@jax.jit  # Keeps the NaN constant from `jax_debug_nans`.
def _nan_if(failed: Array, x: Array) -> Array:
    return jax.lax.select(failed, jax.lax.full_like(x, np.nan), x)
