"""What waiting for a check costs a loop whose host work is as long as its step."""

import statistics
import time

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.experimental import checkify
from timing import interleaved, once, print_table, ratio
from workloads import checkify_check, error_if, loss, network, ours

import tracefilter

STEPS = 10
CHECKS = {
    "unchecked": lambda tree: tree,
    "`raise_if`": ours(),
    "`raise_if(wait=False)`": ours(wait=False),
    "`error_if`": error_if,
    "checkify": checkify_check,
}


def under_jax_jit(check):
    def step(params, x):
        grads = check(jax.grad(loss)(params, x))
        return jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads)

    params, x = network(8, 256, 512)
    state = [params]
    jitted = jax.jit(checkify.checkify(step) if check is checkify_check else step, donate_argnums=0)

    def call():
        state[0] = jitted(state[0], x)
        if check is checkify_check:
            error, state[0] = state[0]
            error.throw()

    return call, lambda: jax.block_until_ready(state)


def under_nnx_jit(check):
    def step(model, x):
        params = nnx.state(model)
        grads = nnx.grad(lambda model: jnp.mean(model(x) ** 2))(model)
        if check is checkify_check:
            error, grads = checkify.checkify(check)(grads)
        else:
            error, grads = None, check(grads)
        nnx.update(model, jax.tree.map(lambda p, g: p - 1e-3 * g, params, grads))
        return error

    rngs = nnx.Rngs(0)
    layers = [x for _ in range(8) for x in (nnx.Linear(256, 256, rngs=rngs), jnp.tanh)]
    model, x = nnx.Sequential(*layers), network(1, 256, 512)[1]
    jitted = nnx.jit(step, donate_argnums=0)

    def call():
        if error := jitted(model, x):
            error.throw()

    return call, lambda: jax.block_until_ready(nnx.state(model))


def loop(call, finish, pause):
    def run():
        for _ in range(STEPS):
            if pause:
                time.sleep(pause)  # It stands for loading a batch.
            call()
        finish()
        tracefilter.wait()

    return run


def measure(build):
    steps = {name: build(check) for name, check in CHECKS.items()}
    alone = loop(*steps["unchecked"], 0)
    alone()
    pause = min(once(alone) for _ in range(5)) / STEPS
    samples = interleaved({name: loop(*step, pause) for name, step in steps.items()}, rounds=15)
    return [ratio(samples, name, "unchecked") for name in list(CHECKS)[1:]]


class Block(nnx.Module):
    def __init__(self, width, rngs):
        self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(self.norms[0](x))
        return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


def small_transformer(check):
    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        value, grads = nnx.value_and_grad(lambda model: jnp.mean(model(x) ** 2))(model)
        optimizer.update(model, check(grads))
        return value

    model = nnx.Sequential(Block(32, nnx.Rngs(0)))
    optimizer = nnx.Optimizer(model, optax.adam(1e-6), wrt=nnx.Param)
    x = jax.random.normal(jax.random.key(0), (4, 16, 32))
    return lambda: step(model, optimizer, x), lambda: model.layers[0].up.bias.block_until_ready()


def without_loading():
    names = list(CHECKS)[:3]
    loops = {name: loop(*small_transformer(CHECKS[name]), 0) for name in names}
    samples = interleaved(loops, rounds=61)
    milliseconds = statistics.median(samples["unchecked"]) / STEPS * 1e3
    title = f"A small NNX transformer step, over the unchecked step of {milliseconds:.1f} ms"
    print_table(title, ["", ""], [[name, ratio(samples, name, "unchecked")] for name in names[1:]])


if __name__ == "__main__":
    without_loading()
    columns = zip(list(CHECKS)[1:], measure(under_jax_jit), measure(under_nnx_jit), strict=True)
    title = "A loop whose host work is as long as its step, over the unchecked loop"
    print_table(title, ["", "`jax.jit`", "`nnx.jit`"], list(columns))
