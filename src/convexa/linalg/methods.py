"""The steps of the methods for Ax = r. M is the preconditioner, an approximate inverse of A.

Each starts from x = 0 and keeps `size`, its estimate of √(rᴴMr).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core.dense import inner, reciprocal, scaled
from convexa.core.status import Status, first_status


class Descent(NamedTuple):
    """An iterate, its residual r, the next direction p, and rᴴMr."""

    x: jax.Array
    r: jax.Array
    p: jax.Array
    rMr: jax.Array
    status: jax.Array
    memory: jax.Array
    """The last step's length, or Chebyshev's ratio of successive polynomials."""

    @property
    def size(self) -> jax.Array:
        return jnp.sqrt(jnp.abs(self.rMr))


def _at_rest(M: Partial, r: jax.Array) -> Descent:
    z = M(r)
    rMr = inner(r, z)
    status = first_status((rMr < 0, Status.NOT_CONVEX))
    return Descent(jnp.zeros_like(r), r, z, rMr, status, jnp.zeros_like(rMr))


def _move(M: Partial, old: Descent, Ap: jax.Array, step: jax.Array) -> Descent:
    """Go along p, and turn downhill."""
    new = _at_rest(M, old.r - scaled(step, Ap))
    return new._replace(x=old.x + scaled(step, old.p), memory=step)


class SteepestDescent(NamedTuple):
    """x ← x + (rᴴp / pᴴAp)·p, with p = Mr."""

    A: Partial
    M: Partial

    def start(self, r: jax.Array) -> Descent:
        return _at_rest(self.M, r)

    def step(self, old: Descent) -> Descent:
        Ap = self.A(old.p)
        curvature = inner(old.p, Ap)
        new = _move(self.M, old, Ap, jnp.where(curvature > 0, old.rMr / curvature, 0))
        return new._replace(status=jnp.where(curvature > 0, new.status, Status.NOT_CONVEX.value))


class ConjugateGradient(NamedTuple):
    """Steepest descent, with each direction made A-orthogonal to the one before, and so to all."""

    A: Partial
    M: Partial

    def start(self, r: jax.Array) -> Descent:
        return _at_rest(self.M, r)

    def step(self, old: Descent) -> Descent:
        new = SteepestDescent(*self).step(old)
        # Unless x moves first, XLA copies p to update both at once.
        x, overlap = jax.lax.optimization_barrier((new.x, new.rMr / old.rMr))
        return new._replace(x=x, p=new.p + scaled(overlap, old.p))


class Richardson(NamedTuple):
    """x ← x + rate·Mr."""

    A: Partial
    M: Partial
    rate: jax.Array

    def start(self, r: jax.Array) -> Descent:
        return _refuse_unless(self.rate > 0, _at_rest(self.M, r))

    def step(self, old: Descent) -> Descent:
        return _move(self.M, old, self.A(old.p), self.rate)


class Chebyshev(NamedTuple):
    """The steps whose residual polynomial is least on [low, high]."""

    A: Partial
    M: Partial
    low: jax.Array
    high: jax.Array

    def start(self, r: jax.Array) -> Descent:
        centre, radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        rest = _refuse_unless((self.low > 0) & (radius >= 0), _at_rest(self.M, r))
        return rest._replace(p=scaled(1 / centre, rest.p), memory=radius / centre)

    def step(self, old: Descent) -> Descent:
        centre, radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        new = _move(self.M, old, self.A(old.p), jnp.ones_like(centre))
        gain = 1 / (2 * centre - radius * old.memory)
        p = scaled(2 * gain, new.p) + scaled(radius * gain * old.memory, old.p)
        return new._replace(p=p, memory=radius * gain)


def _refuse_unless(valid: jax.Array, state: Descent) -> Descent:
    return state._replace(status=jnp.where(valid, state.status, Status.INVALID_INPUT.value))


class Rotation(NamedTuple):
    """A plane rotation."""

    cos: jax.Array
    sin: jax.Array

    @classmethod
    def zeroing(cls, kept: jax.Array, dropped: jax.Array) -> tuple[Rotation, jax.Array]:
        """The rotation of (kept, dropped) onto the first axis, and their length."""
        length = jnp.hypot(kept, dropped)
        return cls(kept * reciprocal(length), dropped * reciprocal(length)), length


class Lanczos(NamedTuple):
    """MINRES's state. Each pair holds the latest first."""

    x: jax.Array
    basis: tuple[jax.Array, jax.Array]
    z: jax.Array  # M times the latest basis vector.
    coupling: jax.Array
    directions: tuple[jax.Array, jax.Array]
    rotations: tuple[Rotation, Rotation]
    remainder: jax.Array
    status: jax.Array

    @property
    def size(self) -> jax.Array:
        return jnp.abs(self.remainder)


class Minres(NamedTuple):
    """Paige and Saunders' method: Lanczos steps, with a running QR of their tridiagonal matrix."""

    A: Partial
    M: Partial

    def start(self, r: jax.Array) -> Lanczos:
        rest = _at_rest(self.M, r)
        v, z = (scaled(reciprocal(rest.size), part) for part in (r, rest.p))
        zero, nothing = rest.memory, rest.x
        still = Rotation(zero + 1, zero)
        pairs = ((nothing, nothing), (still, still))
        return Lanczos(nothing, (v, nothing), z, zero, *pairs, rest.size, rest.status)

    def step(self, old: Lanczos) -> Lanczos:
        (v, v_before), (w, w_before), (turn, turn_before) = old.basis, old.directions, old.rotations
        Az = self.A(old.z) - scaled(old.coupling, v_before)
        diagonal = inner(old.z, Az)
        new = self.start(Az - scaled(diagonal, v))
        coupling = new.remainder

        far, near = turn_before.sin * old.coupling, turn_before.cos * old.coupling
        near, pivot = turn.cos * near + turn.sin * diagonal, turn.cos * diagonal - turn.sin * near
        rotation, pivot = Rotation.zeroing(pivot, coupling)
        direction = scaled(reciprocal(pivot), old.z - scaled(near, w) - scaled(far, w_before))
        return Lanczos(
            x=old.x + scaled(rotation.cos * old.remainder, direction),
            basis=(new.basis[0], v),
            z=new.z,
            coupling=coupling,
            directions=(direction, w),
            rotations=(rotation, turn),
            remainder=-rotation.sin * old.remainder,
            status=jnp.where(pivot == 0, Status.NOT_CONVERGED.value, new.status),
        )
