"""Runs tracefilter on a JAX that has been changed in one way, for each case on standard input.

It prints, as JSON, what each use then does and what it warns of. Each case gets a process of its
own, which is forked once JAX is imported and before any of tracefilter's modules is.
"""

import functools
import inspect
import json
import multiprocessing
import sys
import threading
import types
import warnings

import equinox.internal  # noqa: F401  These use the names that a change takes away.
import jax
import jax.experimental.jet
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax._src import api, array, config, pjit, stages
from jax._src.interpreters import batching
from jax._src.lax.control_flow import loops

import tracefilter

GOOD, BAD = np.ones(2, "float32"), -np.ones(2, "float32")


class Without(types.ModuleType):
    """A module that lacks one name. JAX's own code still holds the real one, as after a move."""

    def __init__(self, module, name):
        super().__init__(module.__name__)
        vars(self).update(_module=module, _name=name)

    def __getattr__(self, name):
        if name == self._name:
            raise AttributeError(name)
        return getattr(self._module, name)

    def __setattr__(self, name, value):
        setattr(self._module, name, value)


def remove(*paths):
    for path in paths:
        module, _, attributes = path.partition("(")[0].partition(":")
        sys.modules[module] = Without(sys.modules[module], attributes.partition(".")[0])


def add_a_parameter(owner, name):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, extra=None, **kwargs: original(*args, **kwargs))


def ignore_assignments(module, name):
    """JAX keeps the name, but no longer calls what is put there."""

    class Deaf(Without):
        def __setattr__(self, key, value):
            vars(self)[key] = value

    sys.modules[module.__name__] = Deaf(module, None)
    setattr(sys.modules[module.__name__], name, getattr(module, name))


def call_without_the_executable():
    """`Compiled` calls XLA's program by itself, and drops the results that it does not expect."""

    def call(compiled, *args):
        return compiled._executable.call(*args)[0]

    stages.Compiled.__call__ = call


def leave_modes_out_of_the_key():
    original = config.config_ext

    def make(name, default, **options):
        return original.Config(name, default)

    changed = Without(config, None)
    vars(changed)["config_ext"] = types.SimpleNamespace(Config=make)
    sys.modules[config.__name__] = changed


def lose_the_rule_of_while():
    rules = batching.fancy_primitive_batchers
    jax.interpreters.batching.fancy_primitive_batchers = {jax.lax.cond_p: rules[jax.lax.cond_p]}


def rename_a_parameter():
    from tracefilter._compat.calls import dispatch

    read = dispatch.read_settings
    dispatch.read_settings = lambda params: read({k: params[k] for k in params if k != "ctx_mesh"})


def refuse_a_thread(thread):
    raise RuntimeError("can't create new thread at interpreter shutdown")


CHANGES = {
    "nothing": lambda: None,
    "dispatch takes more": functools.partial(add_a_parameter, pjit, "_run_python_pjit"),
    "dispatch is not called": functools.partial(ignore_assignments, pjit, "_run_python_pjit"),
    "the primitive is not called": lambda: setattr(pjit.jit_p, "def_impl", lambda impl: None),
    "the hook is not called": lambda: setattr(
        api, "_post_hook_state", config.config_ext.Config("unused", None)
    ),
    "the executable is not asked": call_without_the_executable,
    "modes do not key C++": leave_modes_out_of_the_key,
    "arrays stay deleted": lambda: setattr(array.ArrayImpl, "_replace_with", lambda *_: None),
    "hoisting takes more": lambda: add_a_parameter(loops, "_scan_known_hoisting"),
    "no rules of partial evaluation": lambda: delattr(
        jax.interpreters.partial_eval, "custom_partial_eval_rules"
    ),
    "no rule for while": lose_the_rule_of_while,
    "a parameter is renamed": rename_a_parameter,
    "no thread starts": lambda: setattr(threading.Thread, "start", refuse_a_thread),
    "no zeta_p": lambda: delattr(jax.lax, "zeta_p"),
}


def check(x):
    return tracefilter.raise_if(x, x < 0)


def pass_pass_and_fail(fn):
    fn(GOOD), fn(GOOD)
    try:
        jax.block_until_ready(fn(BAD))
    except (RuntimeError, ValueError) as error:
        if not tracefilter.CheckError.find(error):
            raise
        return "raised"
    return "missed"


def donating():
    step, state = jax.jit(lambda w, x: w + check(x), donate_argnums=0), [jnp.zeros(2)]

    def update(x):
        state[0] = step(state[0], x)

    return f"{pass_pass_and_fail(update)}, and kept {state[0].tolist()}"


def watching():
    log = jax.jit(lambda x: jnp.log(x) + 1)
    log(GOOD), log(GOOD)
    with tracefilter.watch():
        return pass_pass_and_fail(log)


def watching_only_a_vmap():
    """No call of it reaches Python's dispatch, and the watch starts before the backend does."""
    with tracefilter.watch():
        return pass_pass_and_fail(jax.vmap(jax.jit(lambda x: jax.lax.log(x))))


def watching_shards_strictly():
    mesh = jax.sharding.Mesh(jax.devices(), ("i",))
    log = jax.shard_map(lambda x: jnp.log(x), mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    with tracefilter.watch(strict=True):
        return pass_pass_and_fail(jax.jit(log))


def drawing():
    tracefilter.hide_in_tracebacks()
    tracefilter.install()
    try:
        jax.jit(lambda x: 1 / 0)(GOOD)
    except ZeroDivisionError as error:
        return tracefilter.format_exception(error).splitlines()[-1].partition(":")[0]


def by_callback():
    traced = jax.jit(check).trace(GOOD)
    lower = inspect.unwrap(stages.Traced.lower)
    return pass_pass_and_fail(lower(traced).compile())


def on_two_devices():
    mesh = jax.sharding.Mesh(jax.devices(), ("i",))
    sharding = jax.NamedSharding(mesh, jax.P("i"))
    return pass_pass_and_fail(jax.jit(check, in_shardings=sharding))


def under_grad():
    total = jax.grad(lambda xs: jax.lax.scan(lambda c, x: (c + check(x), None), 0.0, xs)[0])
    return pass_pass_and_fail(total)


USES = {
    "names": lambda: all(callable(getattr(tracefilter, name)) for name in tracefilter.__all__),
    "drawing": drawing,
    "jit": lambda: pass_pass_and_fail(jax.jit(lambda x: check(x))),
    "ahead of time": lambda: pass_pass_and_fail(jax.jit(lambda x: check(x)).lower(GOOD).compile()),
    "donation": donating,
    "callback": by_callback,
    "devices": on_two_devices,
    "grad": under_grad,
    "watch": watching,
    "watch a vmap": watching_only_a_vmap,
    "watch shards": watching_shards_strictly,
    "rule of cond": lambda: jax.interpreters.batching.fancy_primitive_batchers[
        jax.lax.cond_p
    ].__module__.split(".")[0],
    "strict": lambda: pass_pass_and_fail(tracefilter.strict(lambda x: jnp.log(x))),
}


def run(case):
    """`case` has the change, or the paths to remove, and the uses to try."""
    change, uses = case
    jax.config.update("jax_num_cpu_devices", 2)
    CHANGES[change]() if isinstance(change, str) else remove(*change)
    outcomes = {}
    with warnings.catch_warnings(record=True, action="always") as caught:
        for use in uses:
            try:
                outcomes[use] = USES[use]()
            except Exception as error:  # noqa: BLE001
                outcomes[use] = f"{type(error).__name__}: {error}"
    return {"outcomes": outcomes, "warnings": [str(x.message) for x in caught]}


if __name__ == "__main__":
    cases = json.load(sys.stdin)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(dict(zip(cases, pool.map(run, cases.values(), 1), strict=True))))
