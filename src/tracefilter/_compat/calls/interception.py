"""Runs a flagged jaxpr in place of the one that a jit was about to run."""

import contextlib
import functools
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import jax
from jax import Array
from jax.extend.core.primitives import jit_p
from jax.tree_util import PyTreeDef

from .. import private
from ..patches import Feature
from ..types import XLA_ERRORS, Rule, Values
from . import trials
from .dispatch import Call, Settings, outside_any_trace
from .flagged import INTERRUPTS, Ending, Flagged, Planner, run
from .reviving import read_layouts

_POST_HOOK = private.find("jax._src.api:_post_hook_state")
_infer_params = private.find("jax._src.pjit:_infer_params")

# For a program that must be prepared for each call, what its first call left for the later ones.
_prepared = weakref.WeakKeyDictionary[Flagged, tuple[Mapping[int, object], PyTreeDef, list[Any]]]()


def intercept_calls(undo: ExitStack, planner: Planner) -> None:
    """Let `planner(params)` offer a flagged jaxpr for any jit to run in place of its own.

    JAX has no public way to act before and after a compiled call.
    """
    private.replace(
        undo,
        "jax._src.pjit:_run_python_pjit",
        lambda original: functools.partial(run_from_python, original, planner),
    )
    undo.callback(jit_p.def_impl, jit_p.impl)
    jit_p.def_impl(functools.partial(run_bound, jit_p.impl, planner))
    trials.require_to_be_reached(planner)


def read_flags_in_cpp(undo: ExitStack) -> None:
    """Teach JAX's trees about `_Results`. That changes nothing until a call is given one."""
    for_cpp = private.find("jax._src.tree_util:dispatch_registry")
    jax.tree_util.default_registry.register_node(_Results, _Results.flatten, _Results, None)
    for_cpp.register_node(_Results, _Results.flatten, _read_results, None)


def run_from_python(
    original: Rule, planner: Planner, traced: Any, inputs: Values, *given: Any
) -> object:
    """In place of `_run_python_pjit`, which serves a direct call that C++ has no entry for."""
    __tracebackhide__ = True
    plan = None
    if outside_any_trace():
        call = Call(inputs, Settings(), {}, traced.out_tree, traced.arg_names, *given)
        plan = trials.find_plan(planner, traced.params, Feature.FLAGS, call)
    if plan is None:
        return original(traced, inputs, *given)
    changed, flagged = traced._replace(params=plan.apply(traced.params)), plan.flagged
    if flagged in _prepared:
        with contextlib.suppress(_Refused):
            return _run_again(flagged, changed, inputs, given)
    uses_cpp = trials.may_use_cpp()  # It may warn, so it must come before anything is donated.
    entry = _Entry(flagged, traced.out_tree, read_layouts(inputs, flagged.settings.donated))
    blanks = [0] * len(flagged.jaxpr.out_avals)
    answer: list[Any] = []

    def execute() -> Values:
        answer.extend(
            original(changed._replace(out_tree=jax.tree.structure(blanks)), inputs, *given)
        )
        return list(answer[0])

    describe = functools.partial(entry.describe, inputs, traced.arg_names, *given)
    output = run(flagged, traced.out_tree, execute, describe)
    results, _, tree, used, jaxpr, compiled, *rest = answer
    if flagged.must_prepare and uses_cpp:
        _prepared[flagged] = entry.layouts, tree, rest
    # With no executable, later calls come here too. An error from a callback could pass us in C++.
    stays = not uses_cpp or flagged.must_prepare
    if stays or compiled is None or compiled.unsafe_call.has_host_callbacks:
        return output, results, tree, used, jaxpr, None, *rest
    # JAX joins the results to this tree, and flattens it for C++.
    count, entry.is_plain = traced.out_tree.num_leaves, _has_no_constructors(traced.out_tree)
    draft = traced.out_tree.unflatten(blanks[:count]) if entry.is_plain else blanks[:count]
    tree = jax.tree.structure(_Results(entry, [draft, *blanks[count:]]))
    return output, results, tree, used, jaxpr, compiled, *rest


class _Refused(Exception):
    """JAX did not start a call. Its own path says better why."""


def _run_again(flagged: Flagged, traced: Any, inputs: Values, given: Sequence[Any]) -> object:
    """A later call that must come through Python. From here on, C++ can serve it after all."""
    __tracebackhide__ = True
    layouts, tree, rest = _prepared[flagged]
    results: Values = []

    def execute() -> Values:
        try:
            results.extend(jit_p.impl(*inputs, **traced.params))
        except XLA_ERRORS:
            raise
        except Exception as error:
            raise _Refused from error
        return results

    entry = _Entry(flagged, traced.out_tree, layouts)
    describe = functools.partial(entry.describe, inputs, traced.arg_names, *given)
    output = run(flagged, traced.out_tree, execute, describe)
    return output, results, tree, inputs, flagged.jaxpr, None, *rest


def run_bound(original: Rule, planner: Planner, *inputs: Array, **params: Any) -> object:
    """In place of the implementation of the jit primitive, which `grad` and `vmap` end in."""
    __tracebackhide__ = True
    plan = trials.find_plan(planner, params, Feature.FLAGS)
    if plan is None:
        return original(*inputs, **params)
    execute, flagged = functools.partial(original, *inputs, **plan.apply(params)), plan.flagged
    out_tree = jax.tree.structure([0] * len(params["out_shardings"]))
    entry = _Entry(flagged, out_tree, read_layouts(inputs, flagged.settings.donated))
    return run(flagged, out_tree, execute, functools.partial(entry.describe, list(inputs)))


class _Entry:
    """What is the same in each call that one entry of C++'s cache serves."""

    __slots__ = ("flagged", "is_plain", "layouts", "out_tree", "read", "read_at", "waits")

    def __init__(
        self, flagged: Flagged, out_tree: PyTreeDef, layouts: Mapping[int, object]
    ) -> None:
        self.flagged, self.out_tree, self.layouts = flagged, out_tree, layouts
        self.waits, self.read = flagged.waits, flagged.read
        self.read_at = 0 if flagged.reads_results else 1  # among the children of `_Results`
        self.is_plain = False  # whether C++ builds the output, which `_Results` explains

    def describe(self, inputs: Values, *written: Any) -> Call:
        return Call(inputs, self.flagged.settings, self.layouts, self.out_tree, *written)


def _has_no_constructors(tree: PyTreeDef) -> bool:
    node = tree.node_data()
    is_builtin = node is None or node[0] in (tuple, list, dict, type(None))
    return is_builtin and all(map(_has_no_constructors, tree.children()))


class _Results:
    """The root of the output tree that C++ dispatch is given for a flagged executable.

    Its children are a draft of the output, the flag and the other extra results. The draft is the
    output itself if that holds only tuples, lists and dicts. Otherwise it is a list of the leaves,
    so that no constructor of the user's runs before the flag is read.

    C++ rebuilds the tree after each call, which is our chance to read the flag. The arguments are
    not at hand then, but they are for JAX's post hook, which C++ looks up next. So a call that
    needs attention becomes the hook of its thread, for that moment.
    """

    def __init__(self, entry: _Entry, children: Sequence[object]) -> None:
        self.entry, self.children = entry, children

    def flatten(self) -> tuple[Sequence[object], _Entry]:
        return self.children, self.entry


def _read_results(entry: _Entry, children: Sequence[Any]) -> object:
    interrupt = None
    try:
        try:
            # `Ending` would do the same for a passing call, but each Python call here shows.
            if entry.waits and not entry.read(children[entry.read_at]):
                return children[0] if entry.is_plain else entry.out_tree.unflatten(children[0])
        except INTERRUPTS as caught:
            interrupt = caught
        ending = Ending(entry.flagged, entry.out_tree, jax.tree.leaves(children))
        if interrupt is None:
            ending.wait()
        else:
            ending.wait_in_spite_of(interrupt)
    except XLA_ERRORS as error:
        raise entry.flagged.instead_of(error, None)  # noqa: B904
    before = _POST_HOOK.get_local()
    _POST_HOOK.set_local(functools.partial(_after_call, entry, ending, before))
    return ending.output


def _after_call(
    entry: _Entry, ending: Ending, before: Any, jitted: Any, args: Any, kwargs: Any, output: object
) -> None:
    __tracebackhide__ = True
    _POST_HOOK.set_local(before)

    def describe() -> Call:
        traced, inputs = _infer_params(jitted._fun, jitted._jit_info, args, kwargs)
        return entry.describe(inputs, traced.arg_names, jitted._fun, args, kwargs)

    # Ctrl-C can end a call just before this hook runs. The next call then only takes it away.
    if output is ending.output:
        try:
            ending.finish(describe)
        except Exception as error:
            entry.flagged.tidy(error)
            raise
    if hook := _POST_HOOK.value:  # that of `jax_debug_nans`
        hook(jitted, args, kwargs, output)
