"""Race convexa against its peers: python -m benchmarks.speed [WORKLOAD ...]"""

import argparse

import jax
import numpy as np

from benchmarks.harness import Run
from benchmarks.workloads import cones, descent, layers, linalg, models, programs, sets, sparse

WORKLOADS = {
    name: workload
    for module in (programs, cones, linalg, sets, descent, models, sparse, layers)
    for name, workload in module.WORKLOADS.items()
}


def main() -> None:
    """Run the chosen workloads at each size."""
    listing = "\n".join(f"  {name:14}{race.__doc__}" for name, (race, _) in WORKLOADS.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=listing, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--sizes", nargs="+", help="each a list of integers, as 256,32,8,64")
    parser.add_argument("--shared", action="store_true", help="one set of matrices for the batch")
    parser.add_argument("--linear", action="store_true", help="LPs in place of QPs")
    parser.add_argument("--float32", action="store_true")
    parser.add_argument("--device", help="cpu, gpu or tpu; by default JAX's choice")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    jax.config.update("jax_enable_x64", True)
    device = jax.devices(arguments.device)[0]
    jax.config.update("jax_default_device", device)

    rng = np.random.default_rng(arguments.seed)
    dtype = np.float32 if arguments.float32 else np.float64
    print(f"jax {jax.__version__} on {device.device_kind}")
    for name in arguments.workloads:
        race, sizes = WORKLOADS[name]
        for size in arguments.sizes or sizes:
            flags = ", shared" * arguments.shared + ", linear" * arguments.linear
            title = f"{name}: {dtype.__name__}{flags}, {size}"
            run = Run(title, rng, dtype, arguments.turns, arguments.shared, arguments.linear)
            race(run, *map(int, size.split(",")))


if __name__ == "__main__":
    main()
