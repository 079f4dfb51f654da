"""The system of `newton_system`, by Cholesky factors: a cone's rows are too many to pivot on.

    P·dx + Cᵀ·dy = top,    C·dx − softness·dy = bottom

Where squaring C has cost too many digits, the factor is taken again of the rows that the first one
has whitened, which wins them back as a QR factorisation would.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from convexa.core.batching import where_needed
from convexa.core.control import repeat, while_loop
from convexa.core.dense import diagonal, dot, epsilon, inverse_cholesky
from convexa.programs import newton_system
from convexa.programs.newton_system import Pair
from convexa.programs.problem import Rows

_PASSES = 4


class Factored(NamedTuple):
    """The system, with T such that TTᵀ inverts P + damping + Cᵀ·diag(stiffness)·C."""

    P: jax.Array | None
    C: Rows
    softness: jax.Array
    stiffness: jax.Array
    T: jax.Array
    delicate: jax.Array  # One solve is not accurate.

    @classmethod
    def of(
        cls, P: jax.Array | None, C: Rows, softness: jax.Array, damping: jax.Array, give: jax.Array
    ) -> Self:
        """Factor with `damping` added to P, and no softness below `give`."""
        stiffness = 1 / jnp.maximum(softness, give)
        first, *rest = C.split(stiffness)
        bounds = (d * d * w for d, w in zip(C.diagonals, rest, strict=True))
        corner = jnp.diag(sum(bounds, jnp.full(C.dense.shape[1], damping)))
        corner, rows = corner if P is None else P + corner, jnp.sqrt(first)[:, None] * C.dense
        T, condition = _shifted_factor(corner + dot(rows.T, rows), jnp.bool(False))
        T = where_needed(~(condition < epsilon(T) ** -0.7), _factor_again, (corner, rows, T), T)
        return cls(P, C, softness, stiffness, T, ~(condition < epsilon(T) ** -0.35))

    def times(self, step: Pair) -> Pair:
        """The left-hand side."""
        return newton_system.apply(self.P, self.C, self.softness, *step)

    def once(self, top: jax.Array, bottom: jax.Array) -> Pair:
        """Solve the damped system."""
        dx = dot(self.T, dot(top + self.C.weighted_by(self.stiffness * bottom), self.T))
        return dx, self.stiffness * (self.C.times(dx) - bottom)

    def solve(self, solves: jax.Array | int, top: jax.Array, bottom: jax.Array) -> Pair:
        """Refine against the undamped system, using this many solves in all."""

        def refine(_: jax.Array, step: Pair) -> Pair:
            reached = self.times(step)
            return jax.tree.map(jnp.add, step, self.once(top - reached[0], bottom - reached[1]))

        return repeat(solves - 1, refine, self.once(top, bottom))


def _shifted_factor(matrix: jax.Array, rough: jax.Array) -> tuple[jax.Array, jax.Array]:
    """T and about the condition number. The shift should outweigh the matrix's rounding error."""
    eps, sizes = epsilon(matrix), diagonal(matrix)
    shift = jnp.where(rough, eps**0.5 * sizes, (8 + len(matrix) ** 0.5) * eps * sizes)
    T = inverse_cholesky(matrix + jnp.diag(shift))
    return T, jnp.max(jnp.sum(T * T, axis=1) * sizes)


def _factor_again(args: tuple[jax.Array, jax.Array, jax.Array]) -> jax.Array:
    """A pass that meets a negative pivot is repeated with a larger shift."""
    corner, rows, first = args

    def whiten(carry: tuple) -> tuple:
        T, rough, passes, _ = carry
        whitened = dot(rows, T)
        more, condition = _shifted_factor(
            dot(T.T, dot(corner, T)) + dot(whitened.T, whitened), rough
        )
        sound = jnp.isfinite(condition)
        done = (condition < epsilon(T) ** -0.7) & ~rough | (rough & ~sound) | (passes >= _PASSES)
        return jnp.where(sound, dot(T, more), T), ~sound, passes + 1, done

    sound = jnp.all(jnp.isfinite(first))
    start = jnp.where(sound, first, jnp.eye(len(first), dtype=first.dtype))
    return while_loop(
        lambda carry: ~carry[-1], whiten, (start, ~sound, jnp.int32(1), jnp.bool(False))
    )[0]
