"""Two processes under `jax.distributed`. It expects network and host name namespaces of its own."""

import fcntl
import os
import re
import socket
import struct
import subprocess
import sys


def launch():
    socket.sethostname("localhost")
    with socket.socket() as handle:
        set_flags, up = 0x8914, 0x41
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))
    commands = [[sys.executable, __file__, str(rank)] for rank in range(2)]
    workers = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    print("=====\n".join("".join(re.findall(r"(?m)^> .*\n", output)) for output in outputs), end="")
    sys.exit(any(worker.returncode for worker in workers))


def work(rank):
    import jax
    import numpy as np

    import tracefilter

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize("127.0.0.1:12355", 2, rank)
    mesh = jax.make_mesh((4,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))

    def data(bad):
        x = np.ones((8, 2), "float32")
        x[5, 1] = np.nan if bad else 1
        return jax.make_array_from_callback(
            x.shape, jax.NamedSharding(mesh, jax.P("i")), x.__getitem__
        )

    def check(x):
        return tracefilter.raise_if(x, tracefilter.nonfinite)

    mapped = jax.shard_map(check, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    for way, fn in {
        "jax.jit": jax.jit(lambda x: check(x).sum()),
        "tracefilter.jit": tracefilter.jit(lambda x: check(x).sum()),
        "wait=False": tracefilter.jit(lambda x: check(x).sum(), wait=False),
        "shard_map": tracefilter.jit(lambda x: mapped(x).sum()),
    }.items():
        for call, bad in enumerate([False, True, False]):
            try:
                total = float(fn(data(bad)))
                tracefilter.wait()
            except (RuntimeError, ValueError) as error:
                for line in f"{way}: call {call}: {tracefilter.CheckError.find(error)}".split("\n"):
                    print(">", line)
        print(f"> {way}: afterwards {total}")
        print(">", tracefilter.summarize(data(True)).leaves[0].nan, "NaN in the summary")

    for jit in jax.jit, tracefilter.jit:
        step, state = jit(lambda w, x: w + check(x).sum(), donate_argnums=0), data(False)
        for bad in [True, False, True, False]:
            try:
                state = step(state, data(bad))
            except tracefilter.CheckError as error:
                history = error.report.history
                assert history is None or history.sizes[""][-2] == 1
                assert (error.report.process, state.sharding.spec) == (rank, jax.P("i"))
        print(f"> after two skipped steps {float(state.sum())}")

    rows = jax.NamedSharding(mesh, jax.P("i"))

    def spread(x):
        x = jax.lax.with_sharding_constraint(x, rows)
        x = jax.lax.with_sharding_constraint(jax.numpy.log(x - x.mean()), rows)
        return check((x.T @ x).sum())

    # Every argument is local. One process would soon give up its replay, and leave the other.
    os.environ["TRACEFILTER_EXPLAIN"] = "0.001" if rank else "60"
    try:
        jax.jit(spread)(np.arange(16, dtype="float32").reshape(4, 4))
    except tracefilter.CheckError as error:
        print("> local arguments:", error.report.no_origin)

    def load(x):
        if rank == 1:
            raise OSError("The disk is full.")
        return x

    def loading(x):
        total = jax.lax.psum(x, "i")
        return jax.pure_callback(load, jax.ShapeDtypeStruct(x.shape, x.dtype), total)

    specs = {"in_specs": jax.P("i"), "out_specs": jax.P("i"), "check_vma": False}
    step = jax.jit(lambda x: jax.shard_map(loading, mesh=mesh, **specs)(check(x)))
    try:
        jax.block_until_ready(step(data(False)))
        has_raised = False
    except jax.errors.JaxRuntimeError as error:
        has_raised = "The disk is full" in str(error)
    print("> an error on one process stays there:", has_raised == (rank == 1))
    print("> and both go on", float(data(False).sum()), flush=True)
    jax.distributed.shutdown()
    os._exit(0)  # JAX would raise the callback's error again at exit.


if __name__ == "__main__":
    work(int(sys.argv[1])) if sys.argv[1:] else launch()
