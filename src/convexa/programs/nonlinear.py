"""A program whose objective and inequalities are functions, and its derivative.

Its linearised optimality conditions are those of the quadratic program that models it at x.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from convexa.core.control import zero_unless
from convexa.core.dense import dot, inner
from convexa.core.implicit import finite_part, guarded, implicit_root, optimal_value
from convexa.core.status import has_answer
from convexa.linalg.jacobians import materialise
from convexa.programs import derivative
from convexa.programs.data import Data
from convexa.programs.derivative import RowStates
from convexa.programs.newton_system import Pair
from convexa.programs.problem import Point


class Program(NamedTuple):
    """Minimise f(x) subject to g(x) ≤ 0 and the constraints in `linear`. g's rows follow G's."""

    f: Partial
    g: Partial
    linear: Data

    def weights(self, y: jax.Array) -> jax.Array:
        """The multipliers of g."""
        linear = self.linear
        return y[len(linear.b) + len(linear.h) : len(y) - len(linear.q) * len(linear.signs())]

    def lagrangian(self, x: jax.Array, y: jax.Array) -> jax.Array:
        """f + yᵀg."""
        return self.f(x) + inner(self.weights(y), finite_part(self.g(x)))

    def with_rows(self, P: jax.Array | None, q: jax.Array, G: jax.Array, h: jax.Array) -> Data:
        """The linear constraints and these, under this objective."""
        linear = self.linear
        return linear._replace(
            P=P, q=q, G=jnp.concatenate([linear.G, G]), h=jnp.append(linear.h, h)
        )

    def model(self, x: jax.Array, y: jax.Array) -> Data:
        """The quadratic program with the same conditions as this one, to first order at (x, y)."""
        times: Any = jax.linearize(lambda x: jax.grad(self.lagrangian)(x, y), x)[1]
        H = finite_part(materialise(times, x))
        J = jax.jacrev(self.g)(x)
        return self.with_rows(H, jax.grad(self.f)(x) - dot(H, x), J, dot(J, x) - self.g(x))


Inputs = tuple[Program, jax.Array | None]


def _at(program: Program, q: jax.Array, x: jax.Array) -> Data:
    """Rows of zeros whose excess is g(x)."""
    excess = program.g(x)
    return program.with_rows(None, q, jnp.zeros((len(excess), len(x)), x.dtype), -excess)


def _condition(root: Pair, inputs: Inputs, states: RowStates) -> Pair:
    (program, mu), (x, y) = inputs, root
    gradient = jax.grad(program.lagrangian)(x, jnp.where(states.tight, y, 0))
    return derivative.condition(root, (_at(program, gradient, x), mu), states)


def _lagrangian(root: Pair, inputs: Inputs, states: RowStates) -> jax.Array:
    program, x = inputs[0], root[0]
    return program.f(x) + derivative.lagrangian(root, (_at(program, 0 * x, x), None), states)


def _inverse(root: Pair, inputs: Inputs, states: RowStates) -> Callable[[Pair], Pair]:
    return derivative.inverse(root, (inputs[0].model(*root), inputs[1]), states)


def differentiable(
    program: Program, mu: jax.Array | None, point: Point, status: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """x, y and the value as functions of the program. On failure they are constant."""
    found = has_answer(status)
    tight, inputs = found & point.tight, (program, mu)
    states, x = RowStates(tight, jnp.zeros_like(tight), found), zero_unless(found, point.x)
    root = implicit_root(
        guarded(_condition), _inverse, (x, jnp.where(tight, point.y, 0)), inputs, states, found
    )
    value = guarded(lambda x, f, _: f(x))(root[0], program.f, states)
    if mu is None:
        value = optimal_value(guarded(_lagrangian), value, root, inputs, states)
    return root[0], jnp.where(tight, root[1], 0), value
