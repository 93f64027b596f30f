"""The `where` that hides a value, and not its gradient."""

import jax
import jax.numpy as jnp
import pytest
from jax.scipy import stats

import tracefilter

# Each has a bad slope at the number beside it.
HIDDEN = {
    "a zero slope on the way": (lambda x: jnp.cos(jnp.arctan2(x, x)), 0.0),
    "a square of zero": (lambda x: jnp.sqrt(x) ** 2, 0.0),
    "relu on the way": (lambda x: jax.nn.relu(jnp.sqrt(x) - 1), 0.0),
    "gamma": (lambda x: stats.gamma.logpdf(x, 2.0), 0.0),
    "gamma's scale": (lambda x: stats.gamma.logpdf(1.0, 2.0, scale=x), 0.0),
    "beta": (lambda x: stats.beta.logpdf(x / 4, 2.0, 2.0), 0.0),
    "norm": (lambda x: stats.norm.logpdf(1.0, scale=x), 0.0),
    "poisson": (lambda x: stats.poisson.logpmf(2.0, x), 0.0),
    "expon": (lambda x: stats.expon.logpdf(-1.0, scale=x), 0.0),
    "uniform": (lambda x: stats.uniform.logpdf(0.5, scale=x), 0.0),
    "bernoulli": (lambda x: stats.bernoulli.logpmf(1, x / 4), 0.0),
}


@pytest.mark.parametrize(("fn", "bad"), HIDDEN.values(), ids=HIDDEN)
def test_the_where_is_named(fn, bad):
    def loss(x, seen):
        values = fn(x)
        return jnp.where(seen, values, 0.0).sum()

    origin = tracefilter.explain(jax.grad(loss))(jnp.array([2.0, bad]), jnp.array([True, False]))
    assert origin.masked_by.lineno == loss.__code__.co_firstlineno + 2


def test_a_mask_outside_a_loop():
    def loss(x, seen):
        values = jax.lax.map(HIDDEN["a zero slope on the way"][0], x)
        return jnp.where(seen, values, 0.0).sum()

    origin = tracefilter.explain(jax.grad(loss))(jnp.array([2.0, 0.0]), jnp.array([True, False]))
    assert origin.masked_by.lineno == loss.__code__.co_firstlineno + 2


@pytest.mark.parametrize("name", ["a zero slope on the way", "relu on the way", "expon"])
def test_a_where_that_keeps_the_value_is_not_named(name):
    fn, bad = HIDDEN[name]

    def loss(x, seen):
        return jnp.where(seen, fn(x), 0.0).sum()

    origin = tracefilter.explain(jax.grad(loss))(jnp.array([2.0, bad]), jnp.array([False, True]))
    assert origin.masked_by is None
