"""The functions that `tracefilter.jit` gives to `jax.jit` in place of the user's.

JAX keys its caches on the function, so one function of the user's always gets the same wrappers.
They hold it weakly, or neither would ever be freed.
"""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence

import jax

from .._frames import stack as stacks
from .._libraries.nnx_state import mutable_tracers
from .._trees.leaves import PyTree
from .donation.stand_ins import call_outlined

Function = Callable[..., PyTree]

_wrappers: dict[tuple[int, bool], Function] = {}


def wrap(fn: Function, *, waits: bool) -> Function:
    """`fn`, with a warning if it changes a module in place. JAX's messages call it by its name."""
    key = (id(fn), waits)
    if key in _wrappers:
        return _wrappers[key]
    try:
        wrapper = _calling(weakref.ref(fn, functools.partial(_wrappers.pop, key)), waits)
        vars(wrapper)["__wrapped__"] = weakref.proxy(fn)
        _wrappers[key] = wrapper
    except TypeError:  # It cannot be held weakly, so it is not remembered.
        wrapper = _calling(lambda: fn, waits)
    wrapper.__name__ = getattr(fn, "__name__", type(fn).__name__)
    wrapper.__qualname__ = getattr(fn, "__qualname__", wrapper.__name__)
    with contextlib.suppress(TypeError, ValueError):
        vars(wrapper)["__signature__"] = inspect.signature(fn)
    return wrapper


def _calling(target: Callable[[], Function | None], waits: bool) -> Function:
    def wrapper(*args: PyTree, **kwargs: PyTree) -> PyTree:
        fn = target()
        assert fn is not None  # Whoever calls this holds it.
        run = functools.partial(call_minding_changes, fn, args, kwargs)
        return run() if waits else call_outlined(run, fn, args, kwargs, filtered=False)

    return wrapper


def call_minding_changes(
    fn: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> PyTree:
    """`fn(*args, **kwargs)` while it is traced, with a warning if a change in place is lost."""
    before = mutable_tracers(fn, args, kwargs)
    output = fn(*args, **kwargs)
    after = mutable_tracers(fn, args, kwargs)
    changed = {name: x for name, x in after.items() if x is not before.get(name)}
    returned = set(map(id, jax.tree.leaves(output))) if changed else set()
    lost = [name for name, x in changed.items() if id(x) not in returned]
    if lost:
        more = f" and {len(lost) - 1:,} more" if lost[1:] else ""
        stacks.warn_at_users_line(
            f"{getattr(fn, '__name__', type(fn).__name__)} changes {lost[0]}{more} in place, "
            "and the change is lost when it returns. Use nnx.jit, under which checks work as "
            "well, or return the changed module."
        )
    return output
