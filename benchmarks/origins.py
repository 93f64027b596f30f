"""The time to find an origin, over the time of the function's first call (compile and run)."""

import resource
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from timing import once, print_table

import tracefilter


def training_scan(steps):
    """Adam on an MLP. One batch, nine tenths of the way in, has a negative feature."""
    model = eqx.nn.MLP(8, 1, 64, 2, jnp.tanh, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_array)
    optimizer = optax.adam(1e-3)

    def loss(params, x):
        return jnp.mean(jax.vmap(eqx.combine(params, static))(jnp.log(x)) ** 2)

    def train(params, base):
        def step(state, i):
            x = base + jnp.where(i == steps * 9 // 10, -9.0, jnp.sin(i))
            updates, moments = optimizer.update(jax.grad(loss)(state[0], x), state[1])
            return (optax.apply_updates(state[0], updates), moments), None

        return jax.lax.scan(step, (params, optimizer.init(params)), jnp.arange(steps))[0][0]

    return train, (params, jnp.full((32, 8), 2.0)), "log"


class Block(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    norm: eqx.nn.LayerNorm
    gain: jax.Array

    def __call__(self, x):
        h = jax.vmap(self.norm)(x)
        x = x + self.attention(h, h, h)
        return x + jax.vmap(self.mlp)(x) * jnp.sqrt(self.gain)


def transformer(blocks):
    """One SGD step. The eighth block takes the root of a negative gain."""
    model = [
        Block(
            eqx.nn.MultiheadAttention(4, 128, key=key),
            eqx.nn.MLP(128, 128, 512, 1, jax.nn.gelu, key=key),
            eqx.nn.LayerNorm(128),
            jnp.array(-1.0 if i == 7 else 1.0),
        )
        for i, key in enumerate(jax.random.split(jax.random.key(0), blocks))
    ]
    params, static = eqx.partition(model, eqx.is_array)

    def loss(params, x):
        for block in eqx.combine(params, static):
            x = jax.vmap(block)(x)
        return jnp.mean(x**2)

    def step(params, x):
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, jax.grad(loss)(params, x))

    return step, (params, jax.random.normal(jax.random.key(1), (4, 64, 128))), "sqrt"


def measure(workload, size, way):
    fn, args, primitive = globals()[workload](int(size))
    first = once(lambda: jax.block_until_ready(jax.jit(fn)(*args)))
    jax.clear_caches()
    found = []

    def failing_call():
        try:
            tracefilter.jit(lambda *a: tracefilter.raise_if(fn(*a), tracefilter.nonfinite))(*args)
        except tracefilter.CheckError as error:
            found.append(error.report.origin)

    seconds = once(
        failing_call if way == "jit" else lambda: found.append(tracefilter.explain(fn)(*args))
    )
    assert found[0].primitive == primitive, found
    print(first, seconds / first, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)


def main():
    rows = []
    for case in [("training_scan", 10_000), ("training_scan", 100_000), ("transformer", 12)]:
        # Each in a process of its own, for cold caches and a true peak of memory.
        (first, explained, peak), (_, failed, _) = (
            map(
                float,
                subprocess.check_output([sys.executable, __file__, *map(str, case), way]).split(),
            )
            for way in ("explain", "jit")
        )
        rows.append([f"{case[0]}({case[1]:,})", first, explained, failed, int(peak)])
    header = ["Workload", "first call, s", "`explain`", "failing `tracefilter.jit` call", "peak MB"]
    print_table("Finding an origin, over the first call", header, rows)


if __name__ == "__main__":
    measure(*sys.argv[1:]) if sys.argv[1:] else main()
