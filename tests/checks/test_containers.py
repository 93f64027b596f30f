"""Containers that JAX cannot flatten, or takes for a leaf."""

import json
import re
import types

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from flax.core import FrozenDict

from tracefilter import (
    CheckError,
    debug_print,
    explain,
    jaxpr_size,
    nonfinite,
    raise_if,
    raise_if_grad,
)


class Parent(nnx.Module):
    def __init__(self, x):
        self.w = nnx.Param(x)
        self.me = nnx.data(self)


def cyclic_list(x):
    items = [x]
    items.append(items)
    return items


OBSTACLES = {
    "module": (Parent, ".me leads back to the Parent that holds it"),
    "list": (cyclic_list, "[1] leads back to the list that holds it"),
    "keys": (lambda x: [x, {1: 0, "a": 0}], "[1] raises ValueError: Comparator"),
    "frozen": (lambda x: [x, FrozenDict({1: 0, "a": 0})], "[1] raises TypeError: '<'"),
}
TAKERS = {
    "raise_if": lambda tree: raise_if(tree, nonfinite),
    "raise_if_grad": lambda tree: raise_if_grad(tree, nonfinite),
    "explain": explain(lambda tree: 1.0),
    "jaxpr_size": lambda tree: jaxpr_size(lambda tree: 1.0, tree),
}


@pytest.mark.parametrize("take", TAKERS.values(), ids=TAKERS)
@pytest.mark.parametrize(("make", "why"), OBSTACLES.values(), ids=OBSTACLES)
def test_what_is_no_pytree_is_refused_with_its_path(take, make, why):
    with pytest.raises(ValueError, match=re.escape(f"because tree{why}")):
        take(make(jnp.ones(2)))


def test_sharing_is_no_cycle():
    shared = [jnp.array(jnp.nan)]
    with pytest.raises(CheckError, match="NaN in 3 of 3 leaves"):
        raise_if([shared, shared, [shared]], nonfinite)


@pytest.mark.parametrize(("make", "_"), OBSTACLES.values(), ids=OBSTACLES)
def test_known_values_need_be_no_pytree(make, _, capsys):
    value = make(jnp.array([7.5]))
    debug_print("{}", value)
    assert "7.5" in capsys.readouterr().out
    with pytest.raises(CheckError, match="With v = ") as caught:
        raise_if(1.0, True, values={"v": value})
    assert "7.5" in json.dumps(caught.value.report.to_dict()["values"])


HIDERS = {name: OBSTACLES[name] for name in ["list", "keys", "frozen"]}
HIDERS["class"] = lambda x: [types.SimpleNamespace(x=x)], "class, SimpleNamespace"
SHOWERS = {
    "values['v']": lambda x, value: raise_if(x, nonfinite, values={"v": value}),
    "{v}": lambda x, value: debug_print("{v}", v=value, when=x < 0),
}


@pytest.mark.parametrize("name", SHOWERS)
@pytest.mark.parametrize(("make", "why"), HIDERS.values(), ids=HIDERS)
def test_traced_values_that_cannot_be_shown_are_named(name, make, why):
    expected = f"{re.escape(name)}.* cannot be shown, because .*{re.escape(why)}"
    with pytest.warns(RuntimeWarning, match=expected) as caught:
        jax.jit(lambda x: SHOWERS[name](x, make(x)))(1.0)
    assert [x.filename for x in caught] == [__file__]


@pytest.mark.parametrize(
    "lazy", [dict.values, dict.items, lambda d: (x for x in d.values()), lambda d: map(d.get, d)]
)
@pytest.mark.filterwarnings("ignore:Python iterable type:DeprecationWarning")
def test_a_view_or_an_iterator_is_no_silent_pass(lazy):
    leaf = lazy({"w": jnp.array(jnp.nan)})
    with pytest.warns(RuntimeWarning, match=rf"tree\[0\] is not checked.* {type(leaf).__name__}"):
        raise_if([leaf], nonfinite)
    assert len(list(leaf)) == 1


class Layer:
    def __init__(self, w):
        self.name, self.w = "encoder", w

    def __call__(self, x):
        return x * self.w

    def __repr__(self):
        return self.name


def test_a_model_that_is_no_pytree_is_no_silent_pass_but_a_function_is_no_model():
    with pytest.warns(RuntimeWarning, match="its class, Layer"):
        raise_if({"model": Layer(jnp.ones(2))}, nonfinite)
    functions = [jnp.sqrt, jax.nn.relu, jax.grad(jnp.sqrt), Layer]
    assert [raise_if(x, nonfinite) for x in functions] == functions


@pytest.mark.filterwarnings("error")
def test_no_warning_if_no_tracer_would_be_shown(capsys):
    def fn(x):
        held = types.SimpleNamespace(name="held", x=x)
        debug_print("{.name} {}", held, Layer(x))
        raise_if(x, nonfinite, "{v.name}", values={"v": held})

    jax.jit(fn)(1.0)
    jax.effects_barrier()
    assert capsys.readouterr().out == "held encoder\n"


class Slotted:
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner


@pytest.mark.parametrize(
    "hide", [Slotted, lambda x: Layer(Layer(x)), lambda x: Slotted([Layer(x)])]
)
def test_arrays_in_slots_and_in_nested_objects_are_no_silent_pass(hide):
    with pytest.warns(RuntimeWarning, match=r"tree\['model'\] are not checked"):
        raise_if({"model": hide(jnp.ones(2))}, nonfinite)


@pytest.mark.parametrize("jit", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("view", [lambda model: model, nnx.state])
def test_hijax_variables_are_checked(jit, view):
    check = jit(lambda model: raise_if(view(model), nonfinite) and None)
    with nnx.var_defaults(hijax=True):
        model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        check(model)
        model.bias[...] = jnp.array([0, jnp.nan])
        with pytest.raises(CheckError) as caught:
            check(model)
    [leaf] = caught.value.report.leaves
    assert "bias" in leaf.path and leaf.indices == ((1,),)
