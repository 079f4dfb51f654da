"""One problem split by rows over four devices, in one process and in two."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import convexa as cx

M, N = 2400, 24
RNG = np.random.default_rng(0)
TALL, SIDE = RNG.normal(size=(M, N)) / 10, RNG.uniform(1, 2, size=M)
DEPENDENT = np.column_stack([TALL[:, 1:], TALL[:, 1]])
DEFINITE = np.eye(N) + TALL.T @ TALL
ENTRIES = sparse.BCOO.fromdense(TALL)


def logistic(x, A, b):
    return jnp.sum(jnp.logaddexp(0, A @ x) - b * (A @ x) / 3) + x @ x


def on_entries(entries, b):
    return cx.lstsq(sparse.BCOO((entries[0], entries[1].astype(int)), shape=(M, N)), b)


CASES = {
    "cg": (cx.cg, DEFINITE, SIDE[:N]),
    "lstsq": (cx.lstsq, DEPENDENT, SIDE),
    "ridge": (lambda A, b: cx.lstsq(A, b, ridge=0.5, weights=b), TALL, SIDE),
    "sparse": (on_entries, (ENTRIES.data, ENTRIES.indices.astype(float)), SIDE),
    "descent": (
        lambda *args: cx.accelerated_gradient(logistic, np.zeros(N), args=args),
        TALL,
        SIDE,
    ),
    "program": (
        lambda G, h: cx.qp(np.eye(N), np.ones(N), G=G, h=h, method="first_order", tol=1e-10),
        TALL,
        SIDE,
    ),
}


def gathers(text, entries):
    """The collective operations that move at least so many numbers."""
    moves = re.findall(
        r"= (.*?) (?:all-gather|all-reduce|all-to-all|collective-permute)\S*\(", text
    )
    shapes = (shape for move in moves for shape in re.findall(r"\[([\d,]+)\]", move))
    assert moves
    return [shape for shape in shapes if np.prod([*map(int, shape.split(","))]) >= entries]


def check(name, kind):
    solve, *data = CASES[name]

    def total(A, b):
        found = solve(A, b)
        return jnp.sum(jnp.sin(found.x)) + found.value

    both = jax.jit(jax.value_and_grad(total, (0, 1)))
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(kind,), devices=jax.devices("cpu"))
    split = jax.device_put(
        jax.tree.map(np.asarray, data), NamedSharding(mesh, PartitionSpec("rows"))
    )
    with jax.set_mesh(mesh):
        program = both.lower(*split).compile()
    assert gathers(program.as_text(), jax.tree.leaves(data)[0].size // 4) == []
    for found, wanted in zip(*map(jax.tree.leaves, (program(*split), both(*data))), strict=True):
        for shard in found.addressable_shards:
            assert_allclose(
                shard.data, np.asarray(wanted)[shard.index], 1e-5, 1e-6 * np.abs(wanted).max()
            )


def rows(name, kind):
    quick = (name, kind) in (("ridge", AxisType.Explicit), ("descent", AxisType.Explicit))
    return pytest.param(name, kind, marks=[] if quick else [pytest.mark.slow])


@pytest.mark.parametrize(
    ("name", "kind"),
    [rows(name, kind) for name in CASES for kind in (AxisType.Auto, AxisType.Explicit)],
)
def test_a_split_problem_matches_a_whole_one(name, kind):
    check(name, kind)


_PROCESS = """
import sys, jax
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
from tests.test_devices import check
for name in ("cg", "lstsq", "program"):
    check(name, jax.sharding.AxisType.Explicit)
"""


@pytest.mark.slow
def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command, root = [sys.executable, "-c", _PROCESS, address], Path(__file__).parent.parent
    processes = [subprocess.Popen([*command, rank], cwd=root) for rank in "01"]
    try:
        assert [process.wait(280) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
