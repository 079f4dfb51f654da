"""How far to go along a direction.

Near a minimum the objective stops changing by more than its rounding error, long before the
gradient does. There the searches measure its change from the gradients alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.control import choose, while_loop
from convexa.core.dense import clamp, epsilon, inner, largest, power_of_two, quotient
from convexa.core.implicit import implicit_root
from convexa.descent.problem import Point, Problem, State

TRIALS = 100
_ARMIJO = 1e-4


def first_step(at: Point, direction: jax.Array) -> jax.Array:
    """A step that moves each entry of x by a fraction of its size, whatever f's units."""
    sizes, pulls = lax.stop_gradient((jnp.abs(at.x), jnp.abs(direction)))
    overall = jnp.where(largest(sizes) > 0, largest(sizes), 1) / largest(pulls)
    each = jnp.min(sizes / pulls, where=sizes > 0, initial=jnp.inf)
    step = clamp(each, 1e-9 * overall, overall) / 2
    return jnp.where((step > 0) & jnp.isfinite(step), power_of_two(step), 1)


class Change(NamedTuple):
    """f(end) − f(start) = linear + bend, with the rounding error now known to be in f."""

    linear: jax.Array
    bend: jax.Array
    slack: jax.Array


def change(start: Point, end: Point, slack: jax.Array, most: jax.Array) -> Change:
    """Split the change in f. An error up to `most` is put down to rounding if the slope held."""
    move = end.x - start.x
    linear, by_slopes = inner(start.gradient, move), inner(end.gradient - start.gradient, move) / 2
    by_values = end.value - start.value - linear
    error = jnp.abs(by_values - by_slopes)
    straight = jnp.abs(by_slopes) <= jnp.abs(linear) / 20
    eps, size = epsilon(move), jnp.abs(start.value)
    learnt = straight & (error > slack) & (error <= jnp.where(most > 0, most + eps**0.5 * size, 0))
    slack = jnp.where(learnt, 4 * error, slack)
    # Terms that cancel in f are at least as large as its linear and quadratic parts about zero.
    reach = quotient(largest(start.x), largest(move))
    terms = size + jnp.abs(linear) * reach + jnp.abs(by_slopes) * reach * reach
    blurred = (error <= slack + 32 * eps * terms) | (end.value == start.value)
    return Change(linear, jnp.where(blurred, by_slopes, by_values), slack)


class _End(NamedTuple):
    """One end of the bracket."""

    step: jax.Array
    rise: jax.Array
    slope: jax.Array


class _Search(NamedTuple):
    trial: jax.Array
    low: _End
    high: _End
    best: Point
    step: jax.Array  # The one that gave `best`.
    slack: jax.Array
    tries: jax.Array
    done: jax.Array


def _next_trial(origin: _End, low: _End, high: _End, count: jax.Array, margin: float) -> jax.Array:
    """Extrapolate the slope to zero, or minimise the cubic through both ends of the bracket."""
    leap = jnp.exp2(jnp.minimum(count + 3, 32).astype(low.step.dtype))
    secant = jnp.where(low.slope > origin.slope, origin.slope / (origin.slope - low.slope), leap)
    further = low.step * clamp(secant, 1 + 10 * margin, leap)

    width = high.step - low.step
    unit = jnp.abs(low.slope) + jnp.abs(high.slope)
    left, right, chord = low.slope / unit, high.slope / unit, (high.rise - low.rise) / width / unit
    mean = left + right - 3 * chord
    root = jnp.sqrt(mean**2 - left * right)
    cubic = 1 - (right + root - mean) / (right - left + 2 * root)
    parabola = left / (2 * (left - chord))
    share = jnp.where((chord > 0) & (parabola < cubic), (cubic + parabola) / 2, cubic)
    # Across a narrow bracket the change in f is lost in rounding, and the slopes alone do better.
    share = jnp.where((right > 0) & (width < low.step / 8), -left, share)
    share = jnp.where(jnp.isnan(share), 1 / leap, clamp(share, margin / leap * 8, 1 - margin))
    between = low.step + width * jnp.where(low.step > 0, jnp.maximum(share, margin), share)
    wide = (low.step > 0) & (high.step > 64 * low.step)
    between = jnp.where(wide, jnp.sqrt(low.step) * jnp.sqrt(high.step), between)
    return jnp.where(high.step < jnp.inf, between, further)


def _bracket(
    problem: Problem, state: State, direction: jax.Array, flat: tuple[float, float]
) -> _Search:
    """Find a step where f has fallen, and the slope over the first slope is within `flat`."""
    start, eps = state.at, epsilon(direction)
    zero = jnp.zeros_like(start.value)
    origin = _End(zero, zero, inner(start.gradient, direction))
    unseen = _End(zero + jnp.inf, zero, zero)
    exact = flat[1] < 1e-3
    narrow, margin = (4 * eps, 1e-3) if exact else (1 / 8 if problem.unrolled else 1e-3, 0.1)

    def attempt(search: _Search) -> _Search:
        t = search.trial
        if problem.unrolled and not exact:
            t = power_of_two(t) * jnp.round(64 * t / power_of_two(t)) / 64
        aim = start.x + t * direction
        end = problem.at(problem.region.nearest(aim, t))
        most = jnp.where(search.tries > 0, -1e4 * origin.slope * state.step, 0)
        linear, bend, slack = change(start, end, search.slack, most)
        here = _End(t, linear + bend, inner(end.gradient, jnp.where(end.x == aim, direction, 0)))
        finite = jnp.isfinite(end.value + here.rise + here.slope)
        fell = finite & (here.rise <= _ARMIJO * jnp.minimum(linear, 0))
        level = (here.slope >= flat[1] * origin.slope) & ~(here.slope > flat[0] * origin.slope)
        # A rise that has turned out to be rounding error is no end of the bracket.
        high = choose(slack > search.slack + 64 * eps * jnp.abs(start.value), unseen, search.high)
        here = here._replace(rise=jnp.where(finite, here.rise, jnp.nan))
        low, high = choose(fell & (here.slope < 0), (here, high), (search.low, here))
        width = high.step - low.step
        closed = (width <= narrow * low.step) | (low.rise < -(jnp.finfo(t.dtype).max ** 0.75))
        closed |= jnp.all(start.x + high.step * direction == start.x + low.step * direction)
        done = (fell & level) | closed | (search.tries >= TRIALS)
        trial = _next_trial(origin, low, high, search.tries, margin)
        best = choose(fell, (end, t), (search.best, search.step))
        return _Search(trial, low, high, *best, slack, search.tries + 1, done)

    idle = ~(largest(direction) > 0) | ~(origin.slope <= 0) | (state.step == 0)
    search = _Search(state.step, origin, unseen, start, zero, state.slack / 2, jnp.int32(0), idle)
    return while_loop(lambda search: ~search.done, attempt, search)


def search(
    problem: Problem, state: State, direction: jax.Array, kind: str, at_rest: float = 0.0
) -> State:
    """Move along `direction`, trying `state.step` first. The new `step` is the one taken.

    The search ends once f has fallen and its slope is at most 0.9 of the first (`"wolfe"`), within
    0.1 of it either way (`"strong"`), or zero (`"exact"`). A direction of zero still has a
    derivative, which unrolled steps follow for the length `at_rest`.
    """
    level = epsilon(direction) ** (0.9 if problem.unrolled else 2 / 3)
    flat = {"wolfe": (-jnp.inf, 0.9), "strong": (-0.1, 0.1), "exact": (-level, level)}[kind]
    found = _bracket(*lax.stop_gradient((problem, state, direction)), flat)
    end, step = found.best, found.step
    if problem.unrolled:
        step = jnp.where(largest(direction) == 0, at_rest, step)
        if kind == "exact":
            step = _as_root(step, (problem, state.at.x, direction))
        end = problem.at(problem.region.nearest(state.at.x + step * direction, step))
    unbalanced = problem.region.unbalanced(end.x, end.gradient, step)
    new = state.moved_to(end, unbalanced, step=step, slack=found.slack)
    return new._replace(stuck=new.moved == 0)


def _as_root(step: jax.Array, line: tuple[Problem, jax.Array, jax.Array]) -> jax.Array:
    """Give the exact step its derivative."""

    def slope(t: jax.Array, line: tuple[Problem, jax.Array, jax.Array], _: None) -> jax.Array:
        problem, x, direction = line
        return inner(problem.gradient(x + t * direction), direction)

    def inverse(t: jax.Array, line: tuple, _: None) -> jax.tree_util.Partial:
        return jax.tree_util.Partial(jnp.multiply, quotient(t**0, jax.grad(slope)(t, line, None)))

    return implicit_root(slope, inverse, step, line, None, step > 0)
