import jax
import jax.numpy as jnp
import pytest
from conformance.contexts import (
    CONTEXTS,
    SKIPPING,
    Context,
    guarded,
    total,
    unchecked,
    verdict,
    with_vjp,
)
from support import WAYS, lowered_with_callback

import tracefilter
from tracefilter import raise_if


def check(x):
    return raise_if(x, lambda x: jnp.real(x) < 0, "negative")


def is_ours(error):
    return isinstance(error, tracefilter.CheckError) and error.report.message == "negative"


def donating(fn):
    jitted = tracefilter.filter_jit(fn, donate="all")
    return lambda x: jitted(x.copy())


def with_callback(fn):
    return lowered_with_callback(fn, jnp.ones(3, "float32")).compile()


def exported(fn):
    """`collect(fn)`, written to bytes and read back."""
    like = jax.ShapeDtypeStruct((3,), "float32")
    blob = jax.export.export(jax.jit(tracefilter.collect(fn)))(like).serialize()
    loaded = jax.export.deserialize(blob)

    def run(x):
        output, outcome = loaded.call(x)
        outcome.throw()
        return output

    return run


# These hold callbacks of their own, which JAX cannot export, or forbid jit.
@pytest.mark.parametrize(
    "name",
    sorted(CONTEXTS.keys() - {"ordered_effect", "diffrax", "vmap_of_diffrax", "disable_jit"}),
)
def test_through_export(name):
    assert verdict(CONTEXTS[name], exported, check, is_ours) is None


@pytest.mark.parametrize("way", ["eager", "jax.jit", "tracefilter.jit", "collect", "donating"])
@pytest.mark.parametrize("name", CONTEXTS)
def test_good_bad_good(name, way):
    """No false alarm, no missed check, and the values of the program without checks."""
    assert verdict(CONTEXTS[name], (WAYS | {"donating": donating})[way], check, is_ours) is None


@pytest.mark.parametrize("name", [name for name in CONTEXTS if name != "disable_jit"])
def test_by_callback(name):
    assert verdict(CONTEXTS[name], with_callback, check, is_ours) is None


@pytest.mark.parametrize("name", [name for name in CONTEXTS if name != "disable_jit"])
def test_no_callback_is_left(name):
    """The checks of every context are rewritten, also ahead of time."""
    context = CONTEXTS[name]
    with context.setting():
        x = jnp.array(context.good, "float32")
        plain = unchecked(context).lower(x).as_text()
        checked = jax.jit(context.build(check)).lower(x).as_text()
    assert checked.count("callback(") <= plain.count("callback(")


@pytest.mark.xfail(reason="A rule is traced after vmap, and the function shows no sign of it.")
def test_check_only_in_a_custom_rule_under_grad_of_vmap_of_cond():
    build = lambda c: jax.grad(total(jax.vmap(guarded(with_vjp(jnp.sin, c)))))  # noqa: E731
    assert verdict(Context(build, **SKIPPING), jax.jit, check, is_ours) is None


def test_where_is_the_way_round_that_corner():
    """The branch's own condition, given as `where`, silences the elements that skip it."""
    build = lambda c: jax.grad(total(jax.vmap(guarded(with_vjp(jnp.sin, c)))))  # noqa: E731
    restricted = lambda x: raise_if(x, x < 0, "negative", where=x > -5)  # noqa: E731
    assert verdict(Context(build, **SKIPPING), jax.jit, restricted, is_ours) is None
