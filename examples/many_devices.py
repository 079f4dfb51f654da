"""Split a batch of QPs, and then one least-squares problem, over all devices of all hosts.

JAX_NUM_CPU_DEVICES=4 python examples/many_devices.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

import convexa as cx

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coordinator", help="the first host's address and a free port")
parser.add_argument("--hosts", type=int, default=1)
parser.add_argument("--host", type=int, default=0, help="this one's number")
arguments = parser.parse_args()
if arguments.coordinator:
    jax.distributed.initialize(arguments.coordinator, arguments.hosts, arguments.host)

devices, rows = jax.device_count(), PartitionSpec("rows")
jax.set_mesh(jax.make_mesh((devices,), ("rows",)))
rng = np.random.default_rng(0)  # Each host draws the same data, and keeps its own share.


@jax.jit
@jax.shard_map(out_specs=rows)  # The devices exchange nothing while they iterate.
@jax.vmap
def allocate(returns: jax.Array) -> jax.Array:
    return cx.qp(np.eye(5), -returns, A=np.ones((1, 5)), b=[1], lb=0).x


shares = allocate(jax.device_put(rng.normal(size=(256 * devices, 5)), rows))
print(f"{len(shares)} portfolios on {devices} devices hold {shares.sum():.1f} in all")

truth, A = np.arange(8.0), rng.normal(size=(10_000 * devices, 8))
A, b = jax.device_put((A, A @ truth + rng.normal(size=len(A))), rows)


@jax.jit
@jax.value_and_grad
def error(ridge: jax.Array, A: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.linalg.norm(cx.lstsq(A, b, ridge=ridge).x - truth)  # A is never gathered.


miss, slope = error(1.0, A, b)
print(f"a fit to {len(A)} rows misses by {miss:.4f}, with slope {slope:.1e} in the ridge")
