"""Least squares on an operator, from its products alone."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial

from convexa.core import devices
from convexa.core.control import vary_alike
from convexa.core.loop import Log, Recording
from convexa.core.solution import with_dtype
from convexa.core.status import Status, has_answer
from convexa.linalg import fit, lsmr
from convexa.linalg.columns import each_column
from convexa.linalg.fit import Context, Data, LeastSquares, Pair, row_scales
from convexa.linalg.lsmr import Lsmr
from convexa.linalg.rounds import Limits
from convexa.linalg.system import guarded, report


class _Products(NamedTuple):
    """An operator, with its rows scaled and the rows √ridge·I beneath them."""

    A: Partial
    At: Partial
    scales: jax.Array
    damping: jax.Array | None
    limits: Limits

    def times(self, x: jax.Array) -> jax.Array:
        image = self.scales * self.A(x)
        return image if self.damping is None else jnp.concatenate([image, self.damping * x])

    def transposed_times(self, y: jax.Array) -> jax.Array:
        m = len(self.scales)
        image = self.At(self.scales * y[:m])
        return image if self.damping is None else image + self.damping * y[m:]

    def both(self) -> Lsmr:
        return Lsmr(Partial(_Products.times, self), Partial(_Products.transposed_times, self))

    def padded(self, b: jax.Array, n: int) -> jax.Array:
        return b if self.damping is None else jnp.pad(b, (0, n))

    def solve(self, b: jax.Array, c: jax.Array) -> Pair:
        def fitted(products: Lsmr, target: jax.Array) -> jax.Array:
            outcome, _ = lsmr.solve(products, target, None, self.limits, Log.silent())
            return jnp.where(outcome.status == Status.SOLVED.value, outcome.x, jnp.nan)

        A, At = self.both()
        # c's part of r is known before its part of x, which is κ times larger and would blur it.
        lifted = fitted(Lsmr(At, A), c)
        of_b, of_c = lax.map(
            functools.partial(fitted, Lsmr(A, At)),
            jnp.stack(vary_alike([self.padded(b, len(c)), lifted])),
        )
        return b - self.scales * self.A(of_b) - lifted[: len(b)], of_b + of_c


@devices.solver("recording")
def solve_by_products(
    data: Data, init: jax.Array | None, limits: Limits, recording: Recording
) -> LeastSquares:
    data, init, limits = vary_alike((data, init, limits))
    fixed, init, limits = lax.stop_gradient((data, init, limits))
    scales = row_scales(fixed.b, fixed.weights)
    damping = None if fixed.ridge is None else jnp.sqrt(fixed.ridge)
    exact = limits._replace(tol=jnp.minimum(limits.tol, lsmr.default_tol(scales.dtype)))
    products = _Products(fixed.A, fixed.At, scales, damping, exact.for_derivative())
    like = jax.eval_shape(fixed.At, scales)
    unique = jnp.bool(False) if fixed.ridge is None else fixed.ridge > 0
    context = Context(products, jnp.ones_like(scales), scales, ~unique)
    data = data._replace(A=guarded(data.A, like), At=guarded(data.At, scales))

    def solve(b: jax.Array, init: jax.Array | None) -> LeastSquares:
        target = scales * lax.stop_gradient(b)
        log = recording.log(like)
        init = None if init is None else jnp.where(unique, init, 0)
        outcome, log = lsmr.solve(
            products.both(), products.padded(target, like.size), init, limits, log
        )
        log.close(outcome.residual)
        root = (target - scales * fixed.A(outcome.x), outcome.x)
        x, value = fit.differentiable(data._replace(b=b), root, context, has_answer(outcome.status))
        return report(LeastSquares, x, value, outcome, log, rank=None)

    return with_dtype(each_column(solve, data.b, init), recording.dtype)
