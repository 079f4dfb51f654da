"""Limited-memory BFGS, in Byrd, Nocedal and Schnabel's compact form, which has no inner loop."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from convexa.core import inputs
from convexa.core.batching import put
from convexa.core.dense import dot, epsilon, inner, quotient, unit_of
from convexa.core.inputs import Array
from convexa.core.trees import STATIC, pytree
from convexa.descent.face import Face
from convexa.descent.line_search import first_step, search
from convexa.descent.problem import Method, Point, Problem, State
from convexa.descent.solve import solve
from convexa.descent.task import Task


class Pairs(NamedTuple):
    """The latest moves s and changes of gradient y, in a ring, and the estimate of H⁻¹ they give.

    `inverse` is R⁻¹, where Rᵢⱼ = sᵢᵀyⱼ if pair i is no later than pair j, and otherwise zero.
    """

    S: jax.Array
    Y: jax.Array
    inverse: jax.Array
    curvatures: jax.Array  # sᵢᵀyᵢ.
    scale: jax.Array  # The estimate of H⁻¹ in the directions that no pair has seen.
    seen: jax.Array

    @classmethod
    def none(cls, size: int, at: Point) -> Self:
        """Room for this many pairs."""
        rows, square = (jnp.zeros((size, n), at.x.dtype) for n in (len(at.x), size))
        return cls(rows, rows, square, square[0], first_step(at, at.gradient), jnp.int32(0))

    def times(self, g: jax.Array) -> jax.Array:
        """The estimate of H⁻¹g."""
        a = dot(self.inverse, dot(self.S, g))
        q = self.scale * (g - dot(a, self.Y))
        return q + dot(dot(self.curvatures * a - dot(self.Y, q), self.inverse), self.S)

    def learn(self, s: jax.Array, y: jax.Array) -> Pairs:
        """Replace the oldest pair. One with no positive curvature leaves a blank in its place."""
        unit = unit_of(y)
        s, y = s / unit, y / unit
        sy, yy = inner(s, y), inner(y, y)
        usable = sy > epsilon(s) * inner(jnp.abs(s), jnp.abs(y))
        slot = self.seen % len(self.S)
        others = jnp.arange(len(self.S), dtype=slot.dtype) != slot
        # The inverse of a triangle's trailing block is the trailing block of its inverse.
        kept = jnp.where(others[:, None] & others[None, :], self.inverse, 0)
        column = jnp.where(others, -dot(kept, dot(self.S, y)), 1) * quotient(
            usable.astype(s.dtype), sy
        )
        return Pairs(
            put(self.S, slot, jnp.where(usable, s, 0)),
            put(self.Y, slot, jnp.where(usable, y, 0)),
            jnp.where(others[None, :], kept, column[:, None]),
            jnp.where(others, self.curvatures, jnp.where(usable, sy, 0)),
            jnp.where(usable, quotient(sy, yy), self.scale),
            self.seen + 1,
        )


@pytree
class LBFGS(Method):
    """Search along −H⁻¹g, with H⁻¹ estimated from the last few steps."""

    pairs: int = dataclasses.field(metadata=STATIC)

    patience: ClassVar[int] = 8

    def start(self, problem: Problem, at: Point) -> State:
        return State.first(at, jnp.ones_like(at.value), Pairs.none(self.pairs, at))

    def advance(self, problem: Problem, state: State, count: jax.Array) -> State:
        face = Face.near(problem.region, state.at, state.memory.scale)
        direction = face.complete(-state.memory.times(face.restrict(state.at.gradient)))
        new = search(problem, state, direction, "wolfe")
        s, y = new.x - state.x, new.at.gradient - state.at.gradient
        held = (s == 0) & ~problem.region.movable(new.x, new.at.gradient)
        pairs = state.memory.learn(s, jnp.where(held, 0, y))
        # A failed search may be the memory's fault, so it counts only once that is empty.
        stuck = new.stuck & jnp.all(state.memory.inverse == 0)
        pairs = pairs._replace(inverse=jnp.where(new.stuck, 0, pairs.inverse))
        return new._replace(step=state.step, stuck=stuck, memory=pairs)

    def remaining(self, old: State, new: State, span: jax.Array) -> jax.Array:
        """Its progress is too uneven to extrapolate."""
        return new.moved * jnp.maximum(span / 4, 1)


def lbfgs(
    f: Callable[..., Any],
    x0: Any,
    *,
    args: tuple[Any, ...] = (),
    lb: Any = None,
    ub: Any = None,
    memory: int = 10,
    has_aux: bool = False,
    tol: Array = None,
    max_iter: Array = None,
    unroll: bool = False,
    history: int = 0,
    iterates: bool = False,
    progress: bool = False,
) -> Any:
    """Minimise f by steps x ← x − t·B∇f(x), where B fits the last `memory` steps. See `minimize`.

    Example:
        >>> print(cx.lbfgs(lambda x: ((x - jnp.array([3.0, 0.5])) ** 2).sum(), [0, 0], ub=1).x)
        [1.  0.5]
    """
    task, method = Task.of(f, x0, args, has_aux), LBFGS(inputs.static_count("memory", memory, 1))
    return solve(
        "lbfgs", task, method, task.box(lb, ub), tol, max_iter, unroll, history, iterates, progress
    )
