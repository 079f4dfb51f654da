"""A cone program's optimality conditions, stated for the implicit rule, in equilibrated units."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import by_data
from convexa.core.control import choose, while_loop, zero_unless
from convexa.core.dense import epsilon, inner, largest
from convexa.core.implicit import finite_part, implicit_root, optimal_value
from convexa.core.slopes import with_slope
from convexa.core.status import has_answer
from convexa.programs.conic.complementarity import Split, is_tight
from convexa.programs.conic.engine import Outcome
from convexa.programs.conic.normal_equations import Factored
from convexa.programs.conic.optimality import residuals
from convexa.programs.conic.path import factor_in
from convexa.programs.conic.product import Cones, Scaled
from convexa.programs.conic.units import Units
from convexa.programs.data import Data
from convexa.programs.derivative import finite_problem
from convexa.programs.newton_system import Pair
from convexa.programs.problem import Problem

Inputs = tuple[Data, Cones, jax.Array | None]
_SOLVES = 12


class _Context(NamedTuple):
    units: Units
    live: jax.Array
    found: jax.Array


def _scaled(inputs: Inputs, context: _Context) -> tuple[Problem, Cones, jax.Array | None]:
    data, cones, mu = inputs
    cones = jax.tree.map(lambda leaf: jnp.where(context.found, leaf, 0.5), cones)
    problem, cost = context.units.apply(finite_problem(data), cones), context.units.scaling.cost
    lower, upper = (jnp.where(context.live, end, 0) for end in lax.stop_gradient(problem[4:]))
    level = None if mu is None else jnp.where(context.found, finite_part(mu) * cost, 1)
    return problem._replace(lower=lower, upper=upper), cones, level


def _pair(problem: Problem, cones: Cones, mu: jax.Array | None, w: jax.Array) -> Pair:
    """s and z from the root's second part, which is z − s, or z on the central path."""
    if mu is None:
        z = cones.map(
            jnp.where(is_tight(problem, w), w, 0),
            lambda cone, v: cone.onto_dual(v),
            cones.groups,
            w,
        )
        return z - w, z
    signed = cones.orthant(problem).signed
    linear = jnp.where(signed, 1 / jnp.where(signed, w, 1), 0)
    slack = mu * cones.map(linear, lambda cone, z: cone.partner(z), cones.groups, w)
    return slack, jnp.where(problem.live, w, 0)


def _condition(root: Pair, inputs: Inputs, context: _Context) -> Pair:
    problem, cones, mu = _scaled(inputs, context)
    gradient, excess = residuals(problem, root[0], *_pair(problem, cones, mu, root[1]))
    return gradient, jnp.where(problem.live, excess, -root[1])


def _lagrangian(root: Pair, inputs: Inputs, context: _Context) -> jax.Array:
    problem, cones, mu = _scaled(inputs, context)
    x, (s, z) = root[0], _pair(problem, cones, mu, root[1])
    # A power cone's exponent moves the value through the slack.
    excess = problem.C.times(x) - problem.b + s
    return inner(x, problem.curvature(x) / 2 + problem.q) + inner(z, excess)


def _least_norm(system: Factored, rhs: Pair) -> Pair:
    """The pseudo-inverse's solution, or NaN.

    Damped solves converge to it if the system is consistent. If not, they add a huge null vector,
    which is removed by solving again for the left-hand side that was reached.
    """
    eps = epsilon(rhs[0])

    def size(pair: Pair) -> jax.Array:
        return jnp.maximum(largest(pair[0]), largest(pair[1] / (1 + system.softness)))

    def refine(carry: tuple) -> tuple:
        rhs, step, left, before, count, rounds, _ = carry
        step = jax.tree.map(jnp.add, step, system.once(*left))
        reached = system.times(step)
        left = jax.tree.map(jnp.subtract, rhs, reached)
        error, noise = size(left), eps * (size(rhs) + jnp.maximum(*map(largest, step)))
        ended = (error <= 4 * noise) | ~(error < 0.7 * before) | (count >= _SOLVES)
        accurate = error <= eps**0.5 * size(rhs)
        again = ended & (rounds < 2) & (~accurate | (rounds == 1))
        restart = (reached, zero, reached, worst, 0 * count, rounds + 1)
        onward = (
            rhs,
            choose(ended & ~accurate, jax.tree.map(lambda v: v * jnp.nan, step), step),
            left,
            error,
            count + 1,
            rounds,
        )
        return *choose(again, restart, onward), ended & ~again

    zero, worst = jax.tree.map(jnp.zeros_like, rhs), jnp.full((), jnp.inf, rhs[0].dtype)
    first = (rhs, zero, rhs, worst, jnp.int32(0), jnp.int32(0), jnp.bool(False))
    return while_loop(lambda carry: ~carry[-1], refine, first)[1]


def _solve(transpose: bool, inputs: Inputs, context: _Context, w: jax.Array, rhs: Pair) -> Pair:
    problem, cones, mu = _scaled(inputs, context)
    top, bottom = zero_unless(context.found, (rhs[0], jnp.where(problem.live, rhs[1], 0)))
    if mu is not None:
        frame = Scaled.at(cones, problem, *_pair(problem, cones, mu, w))
        dx, dw = _least_norm(factor_in(frame, problem, mu), (top, frame.enter(bottom)))
        dw = frame.leave(dw)
    else:
        split = Split.of(problem, cones, w)
        top += problem.C.weighted_by(bottom) if transpose else 0
        dx, dz = _least_norm(split.factor(problem, 0.6), (top, split.enter(bottom)))
        dw = split.leave(dz) - bottom + (0 if transpose else problem.C.times(dx))
    return zero_unless(context.found, (dx, jnp.where(problem.live, dw, -rhs[1])))


def _inverse(
    transpose: bool, root: Pair, inputs: Inputs, context: _Context
) -> Callable[[Pair], Pair]:
    solve = by_data(functools.partial(_solve, transpose), singly=False)
    return lambda rhs: solve(inputs, context, root[1], rhs)


def differentiable(
    data: Data, cones: Cones, mu: jax.Array | None, outcome: Outcome
) -> tuple[jax.Array, ...]:
    """x, z and the value, in the caller's units, as functions of the data."""
    found, inputs = has_answer(outcome.status), (data, cones, mu)
    units = choose(found, outcome.units, jax.tree.map(jnp.ones_like, outcome.units))
    x, s, z = zero_unless(found, outcome.point[:3])
    fixed = lax.stop_gradient(finite_problem(data))
    # An empty row that the engine switched off has neither slack nor multiplier.
    orthant = cones.orthant(fixed)
    empty = (orthant.signed | orthant.pinned) & (fixed.C.sizes(jnp.ones_like(x)) == 0) & (z == 0)
    context = _Context(units, fixed.live & ~empty, found)
    problem, cones, level = _scaled(inputs, context)
    w = z - s
    if mu is not None:
        w = jnp.where(found, z, lax.stop_gradient(cones.centre(problem._replace(b=0 * z))[1]))

    forward, backward = (functools.partial(_inverse, flag) for flag in (False, True))
    root = implicit_root(
        _condition, forward, (x, w), inputs, context, found, backward if mu is None else None
    )
    x, z = root[0], with_slope(z, _pair(problem, cones, level, root[1])[1])
    value = inner(x, problem.curvature(x) / 2 + problem.q)
    if mu is None:
        value = optimal_value(_lagrangian, value, root, inputs, context)
    return x * units.scaling.column, units.to_original(cones, z), value / units.scaling.cost
