"""The optimality conditions in one unknown per row, v = z − s, and Newton's method on them.

    Px + q + Cᵀz = 0,    Cx + s = b,    z = the projection of v on the dual cones,    s = z − v

Complementarity then holds exactly. In the eigenvectors of the projection's Jacobian, with gains J,
the linearised conditions are a quadratic program's, with a softness of (1 − J)/J in each row.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from convexa.core.control import choose, when, while_loop
from convexa.core.dense import epsilon
from convexa.programs.conic.normal_equations import Factored
from convexa.programs.conic.optimality import Candidate, judge, residuals
from convexa.programs.conic.product import Cones
from convexa.programs.problem import Problem

_NEWTON_STEPS = 8


def is_tight(problem: Problem, v: jax.Array) -> jax.Array:
    """Which linear rows hold with equality."""
    return problem.equality | (problem.live & (v >= 0))


class Split(NamedTuple):
    """A v with its projection z, and the projection's Jacobian."""

    cones: Cones
    bases: tuple
    z: jax.Array
    gains: jax.Array

    @classmethod
    def of(cls, problem: Problem, cones: Cones, v: jax.Array) -> Self:
        """Project v."""
        bases = cones.each(lambda cone, v: cone.basis(v), cones.groups, v)
        tight = is_tight(problem, v)
        z = cones.map(jnp.where(tight, v, 0), lambda basis: basis.z, bases)
        return cls(
            cones, bases, z, cones.map(tight.astype(v.dtype), lambda basis: basis.gains, bases)
        )

    def enter(self, v: jax.Array) -> jax.Array:
        """A vector in the eigenvectors."""
        return self.cones.map(v, lambda basis, v: basis.enter(v), self.bases, v)

    def leave(self, v: jax.Array) -> jax.Array:
        """The inverse of `enter`."""
        return self.cones.map(v, lambda basis, v: basis.leave(v), self.bases, v)

    def factor(self, problem: Problem, power: float) -> Factored:
        """The linearised conditions, in the eigenvectors, damped by epsilon to this power."""
        C = self.cones.enter_rows(problem.C, jnp.ones_like(self.z), self.bases)
        damping = jnp.asarray(epsilon(self.z) ** power, self.z.dtype)
        return Factored.of(problem.P, C, (1 - self.gains) / self.gains, damping, damping)


def polish(
    problem: Problem, cones: Cones, start: Candidate, target: jax.Array, wanted: jax.Array
) -> Candidate:
    """The best of Newton's iterates from here. They stop at `target`, or once they stop gaining."""

    def step(carry: tuple) -> tuple:
        x, v, best, count, _ = carry
        split = Split.of(problem, cones, v)
        here = judge(problem, cones, x, split.z - v, split.z, jnp.zeros_like(target))
        gaining = (count < 2) | (here.residual < best.residual / 2)
        going = gaining & (here.residual > target) & (count < _NEWTON_STEPS)

        def newton() -> tuple[jax.Array, jax.Array]:
            gradient, excess = residuals(problem, *here[:3])
            dx, dz = split.factor(problem, 0.5).solve(2, -gradient, -split.enter(excess))
            return x + dx, v + split.leave(dz) + jnp.where(
                problem.live, problem.C.times(dx) + excess, 0
            )

        best = choose(here.residual < best.residual, here, best)
        return *when(going, newton, (x, v)), best, count + 1, going

    unknown = start._replace(residual=jnp.full_like(target, jnp.inf))
    first = (start.x, start.z - start.s, unknown, jnp.int32(0), wanted)
    return while_loop(lambda carry: carry[-1], step, first)[2]
