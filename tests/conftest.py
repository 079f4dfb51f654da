import os

import jax
from hypothesis import settings

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Compiling is nearly all of the tests' time. Set XLA_FLAGS, even to nothing, to optimise as usual.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
