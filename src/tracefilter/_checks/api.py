"""`raise_if` and `raise_if_grad`."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

from jax.typing import ArrayLike

from .. import _config
from .._config import ON_ERROR, OnError
from .._frames import stack as stacks
from .._frames.trimming import users_only
from .._report.errors import CheckError
from .check import Format
from .cotangents import on_cotangents
from .request import Request, apply

T = TypeVar("T")


def raise_if(
    tree: T,
    pred: Any,
    fmt: Format = None,
    *,
    values: Mapping[str, Any] | None = None,
    where: ArrayLike | None = None,
    name: str | None = None,
    on_error: OnError | None = None,
    droppable: bool = False,
) -> T:
    """Fail if `pred` holds anywhere in `tree`, and return `tree` unchanged if not.

    Args:
        tree: Any pytree. Its arrays and Python numbers are checked.
        pred: A function called on each leaf, a pytree of booleans shaped like `tree`, or one
            boolean or boolean array.
        fmt: The headline: a `str.format` template, or a function `fmt(tree, **values)`.
        values: More fields for `fmt`, traced or static.
        where: The check applies only where this is true.
        name: What to call `tree` in the generated headline.
        on_error: "raise", "warn", "nan", "breakpoint" or "off". The default is
            `TRACEFILTER_ON_ERROR`, or else "raise".
        droppable: Run the check only if its result is used, which keeps `jax.jit`'s dispatch fast.
    """
    __tracebackhide__ = True
    mode = _read_on_error(on_error)
    if mode == "off":
        return tree
    request = Request(pred, fmt, values, where, name, mode, droppable, stacks.current()[:-1])
    try:
        result: T = apply(request, tree)
    except CheckError as error:
        error.__traceback__ = users_only(error.__traceback__)
        raise
    return result


def raise_if_grad(
    tree: T,
    pred: Any,
    fmt: Format = None,
    *,
    values: Mapping[str, Any] | None = None,
    where: ArrayLike | None = None,
    name: str | None = None,
    on_error: OnError | None = None,
    droppable: bool = False,
) -> T:
    """Return `tree` unchanged, and apply `raise_if` to its cotangent in the backward pass."""
    mode = _read_on_error(on_error)
    if mode == "off":
        return tree
    name = "the gradient" if name is None else name
    request = Request(pred, fmt, values, where, name, mode, droppable, stacks.current()[:-1])
    result: T = on_cotangents(functools.partial(apply, request), tree)
    return result


def _read_on_error(on_error: OnError | None) -> OnError:
    if on_error is None:
        return _config.on_error()
    if not isinstance(on_error, str) or on_error not in ON_ERROR:
        raise ValueError(f"on_error={on_error!r} is not one of: {', '.join(ON_ERROR)}.")
    return on_error
