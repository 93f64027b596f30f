"""`tracefilter.filter_jit`, which takes the arrays out of a call and jits over those."""

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Concatenate, Generic, Literal, ParamSpec, TypeVar, get_args, overload

import equinox
import jax

from .._compat.types import Values
from .._frames.trimming import without_ours
from .._interpret.tracing import stand_for
from .._trees.leaves import PyTree
from .donation.stand_ins import call_outlined
from .filtered import Rest, pack_call, pack_output, unpack_call
from .jit import Jitted
from .stages import Lowered
from .wrappers import Function, call_minding_changes

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
T = TypeVar("T")

Donate = Literal["none", "all", "all-except-first", "warn", "warn-except-first"]


@overload
def filter_jit(
    fn: Callable[P, R], *, donate: Donate = "none", wait: bool = True
) -> "FilterJitted[P, R]": ...
@overload
def filter_jit(
    *, donate: Donate = "none", wait: bool = True
) -> Callable[[Callable[P, R]], "FilterJitted[P, R]"]: ...
def filter_jit(fn: Function | None = None, *, donate: Donate = "none", wait: bool = True) -> object:
    """`tracefilter.jit` for arguments that are not all arrays, like `equinox.filter_jit`.

    Arrays among the arguments are traced, and everything else is static.

    Args:
        fn: The function or module to compile. Leave it out to get a decorator.
        donate: Which arrays to donate: "none", "all" or "all-except-first". "warn" and
            "warn-except-first" also warn of buffers that could not be reused.
        wait: If false, a call does not block, and its failure is raised by a later call or by
            `tracefilter.wait()`.

    Returns:
        The compiled function, which is a pytree. It has `lower`, and it can be a method.

    Raises:
        TypeError: If `fn` is not callable.
        ValueError: If `donate` is none of those.

    Example:
        >>> import jax.numpy as jnp, tracefilter
        >>> @tracefilter.filter_jit
        ... def apply(activation, x):
        ...     return tracefilter.raise_if(activation(x), tracefilter.nonfinite)
        >>> apply(jnp.sqrt, jnp.array([4.0, 9.0])).tolist()
        [2.0, 3.0]
    """
    if donate not in get_args(Donate):
        raise ValueError(f"donate={donate!r} is not one of: {', '.join(get_args(Donate))}.")
    if fn is None:
        return functools.partial(filter_jit, donate=donate, wait=wait)
    if not callable(fn):
        raise TypeError(f"filter_jit takes a function, not {type(fn).__name__}.")
    return FilterJitted(fn, donate, wait)


# JAX keeps what it compiles while the function lives. So each plain function and each class of
# module gets its own, which goes when they do.
_runners: weakref.WeakKeyDictionary[object, dict[bool, Function]] = weakref.WeakKeyDictionary()


def _runner_for(fn: Function, *, waits: bool) -> Function:
    def run(kept: Values, donated: Values, rest: Rest) -> PyTree:
        call = unpack_call(kept, donated, rest)
        body = functools.partial(call_minding_changes, *call)
        return pack_output(body() if waits else call_outlined(body, *call, filtered=True))

    run.__name__ = run.__qualname__ = getattr(fn, "__name__", type(fn).__name__)
    source = fn if inspect.isfunction(fn) else type(fn).__call__
    stand_for(run, weakref.proxy(source) if inspect.isfunction(source) else source)
    runners = _runners.setdefault(fn if inspect.isfunction(fn) else type(fn), {})
    return runners.setdefault(waits, run)


@jax.tree_util.register_pytree_node_class
class FilterJitted(Generic[P, R]):
    """A pytree, as Equinox's is, so that a wrapped module's arrays can be seen from outside."""

    def __init__(self, fn: Callable[P, R], donate: Donate, wait: bool) -> None:
        if inspect.isroutine(fn):
            functools.update_wrapper(self, fn, updated=())
        self._fn, self._donate, self._wait = fn, donate, wait

    @overload
    def __get__(
        self: Callable[Concatenate[T, Q], R], instance: T, owner: type | None = None
    ) -> "FilterJitted[Q, R]": ...
    @overload  # for static and class methods
    def __get__(self, instance: object, owner: type | None = None) -> "FilterJitted[..., R]": ...
    def __get__(self, instance: object, owner: type | None = None) -> object:
        return self if instance is None else equinox.Partial(self, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        __tracebackhide__ = True
        try:
            output: R = self._through(self._jitted, *args, **kwargs)
        except Exception as error:
            error.__traceback__ = without_ours(error.__traceback__)
            raise
        return output

    def lower(self, /, *args: PyTree, **kwargs: PyTree) -> Lowered:
        """As `jax.jit`'s. What it compiles to takes the same arguments as this function."""
        with self._quiet():
            lowered = self._jitted.lower(*self._arrange(args, kwargs))
        return Lowered(lowered, self._through)

    def tree_flatten(self) -> tuple[tuple[Function], tuple[Donate, bool]]:
        return (self._fn,), (self._donate, self._wait)

    @classmethod
    def tree_unflatten(
        cls, options: tuple[Donate, bool], children: tuple[Function]
    ) -> "FilterJitted[..., PyTree]":
        return FilterJitted(children[0], *options)

    @functools.cached_property
    def _jitted(self) -> Jitted[..., PyTree]:
        options = {} if self._donate == "none" else {"donate_argnums": 1}
        traceable = functools.partial(_runner_for, self._fn)
        return Jitted(traceable(waits=True), traceable, self._wait, options)

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        with contextlib.suppress(TypeError, ValueError):
            return inspect.signature(self._fn)
        return None

    def _through(self, run: Function, /, *args: PyTree, **kwargs: PyTree) -> PyTree:
        with self._quiet():
            arrays, rest = run(*self._arrange(args, kwargs))
        return rest.fill(arrays)

    def _arrange(self, args: tuple[PyTree, ...], kwargs: dict[str, PyTree]) -> tuple[PyTree, ...]:
        if kwargs and self._signature:  # So that f(x) and f(x=x) are the same call.
            bound = self._signature.bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        fn = weakref.ref(self._fn) if inspect.isfunction(self._fn) else self._fn
        if self._donate == "none":
            return pack_call(fn, args, kwargs, first_donated=None)
        return pack_call(fn, args, kwargs, 1 if self._donate.endswith("except-first") else 0)

    def _quiet(self) -> contextlib.AbstractContextManager[None]:
        return _without_donation_warning() if self._donate.startswith("all") else _NOTHING


_NOTHING = contextlib.nullcontext()


@contextlib.contextmanager
def _without_donation_warning() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Some donated buffers were not usable")
        yield
