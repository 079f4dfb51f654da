"""Fit an elastic net: by working sets if X is an array, else by accelerated proximal steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from convexa.core.batching import put, take
from convexa.core.control import choose, repeat, when, while_loop
from convexa.core.dense import clamp, diagonal, dot, epsilon, inner, largest, quotient, reciprocal
from convexa.core.loop import Log, Snapshot, final_status, iterate
from convexa.core.operators import Products
from convexa.core.status import RUNNING, Status, first_status
from convexa.models import subsets
from convexa.models.regression import Regression, judge, violations

_ROUNDS, _PROXIMAL_ROUNDS = 200, 5000
_STEPS = 20
"""Proximal steps between tests."""


class State(NamedTuple):
    """An iterate. It has the residual r, and what the proximal steps remember."""

    w: jax.Array
    r: jax.Array
    pull: jax.Array
    value: jax.Array
    residual: jax.Array
    memory: tuple
    status: jax.Array


def _sweep(
    H: jax.Array, l1: jax.Array, w: jax.Array, pull: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Minimise over each coordinate in turn."""
    steps = reciprocal(diagonal(H), 0)

    def update(j: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        w, pull = carry
        old, step = take(w, j), take(steps, j)
        aim, threshold = old + step * take(pull, j), step * take(l1, j)
        new = aim - clamp(aim, -threshold, threshold)
        return put(w, j, new), pull - (new - old) * take(H, j)

    return repeat(len(w), update, (w, pull))


def _newton_step(
    H: jax.Array, l1: jax.Array, w: jax.Array, pull: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The best weights with these signs. Sweeps crawl where features are correlated."""
    lower, upper = (
        jnp.where((side * w > 0) & (l1 > 0), 0, -side * jnp.full_like(w, jnp.inf))
        for side in (1, -1)
    )
    new = subsets.descend_face(
        subsets.damped_inverse(H, w != 0), pull - l1 * jnp.sign(w), w, lower, upper
    )
    pushed = dot(H, new - w)
    gain = inner(new - w, pull - pushed / 2 - l1 * jnp.sign(w))
    return choose(gain > 0, (new, pull - pushed), (w, pull))


def _improve(
    H: jax.Array, l1: jax.Array, w: jax.Array, pull: jax.Array, targets: jax.Array
) -> jax.Array:
    def unmet(w: jax.Array, pull: jax.Array) -> jax.Array:
        return jnp.any(jnp.abs(violations(w, pull, l1)) > targets)

    def sweeps(point: tuple, most: int) -> tuple:
        return while_loop(
            lambda carry: (carry[2] == 0) | (carry[2] < most) & unmet(*carry[:2]),
            lambda carry: (*_sweep(H, l1, *carry[:2]), carry[2] + 1),
            (*point, jnp.int32(0)),
        )[:2]

    def cycle(carry: tuple) -> tuple:
        point, count = carry[:2], carry[2]
        point = when(count > 0, lambda: _newton_step(H, l1, *point), point)
        return *sweeps(point, 10 + len(w) // 2), count + 1

    return while_loop(
        lambda carry: (carry[2] == 0) | (carry[2] < 8) & unmet(*carry[:2]),
        cycle,
        (w, pull, jnp.int32(0)),
    )[0]


def _working_round(problem: Regression, sizes: jax.Array, tol: jax.Array, state: State) -> State:
    """Solve for the support and the features that are nearest to joining it."""
    w, pull, l1, y = state.w, state.pull, problem.l1, problem.centred(problem.y)
    count, off = jnp.sum(w != 0), jnp.abs(violations(w, pull, l1))
    wanted = count + jnp.minimum(jnp.sum((w == 0) & (off > 0)), jnp.maximum(count * 3 // 4, 32))
    score = quotient(jnp.where(w == 0, jnp.abs(pull) - l1, off), sizes)
    score = jnp.where((w != 0) & (wanted <= subsets.LARGEST), 2, quotient(score, largest(score)))
    terms = sizes * jnp.sqrt(inner(problem.shares * y, y))
    targets = jnp.maximum(
        tol / 16 * jnp.where(l1 > 0, jnp.minimum(l1, terms), terms), epsilon(w) * terms
    )

    def on_set(size: int) -> State:
        chosen = jnp.arange(size, dtype=jnp.int32)
        chosen = chosen if size == len(w) else lax.top_k(score.astype(jnp.float32), size)[1]
        live = sizes[chosen] > 0
        H = jnp.where(live[:, None] & live[None, :], problem.block(chosen), 0)
        part = _improve(H, l1[chosen], w[chosen], jnp.where(live, pull[chosen], 0), targets[chosen])
        new, narrow = w.at[chosen].set(part), 8 * size < len(w) and size < subsets.LARGEST
        return state._replace(
            w=new, r=problem.residual_of(chosen, part) if narrow else problem.residual(new)
        )

    return subsets.by_size(wanted, len(w), on_set)


def _proximal_round(problem: Regression, sizes: jax.Array, tol: jax.Array, state: State) -> State:
    """The step lengthens while it can: near the answer only the support's curvature limits it."""
    metric = reciprocal(sizes**2, 0)

    def advance(_: jax.Array, carry: tuple) -> tuple:
        here, (ahead, momentum, length) = carry
        steps = length * metric
        aim = ahead[0] + steps * problem.pull(*ahead)
        move = aim - clamp(aim, -steps * problem.l1, steps * problem.l1) - ahead[0]
        change = problem.centred(problem.times(move))
        bend = inner(problem.shares * change, change) + inner(problem.l2 * move, move)
        longest = inner(sizes * move, sizes * move) / bend
        new = (ahead[0] + move, ahead[1] - change)
        momentum = jnp.where(inner(sizes**2 * move, new[0] - here[0]) < 0, 0, momentum + 1)
        onward = jax.tree.map(lambda a, b: a + momentum / (momentum + 3) * (a - b), new, here)
        taken = (new, (onward, momentum, jnp.where(longest > 1.5 * length, 1.1 * length, length)))
        return choose(longest < length, (here, (ahead, carry[1][1], 0.8 * longest)), taken)

    lead, *rest = state.memory
    here = (state.w, state.r)
    here, (ahead, *rest) = repeat(
        _STEPS, advance, (here, (jax.tree.map(jnp.add, here, lead), *rest))
    )
    memory = (jax.tree.map(jnp.subtract, ahead, here), *rest)
    return state._replace(w=here[0], r=problem.residual(here[0]), memory=memory)


def solve(
    problem: Regression,
    sizes: jax.Array,
    init: jax.Array | None,
    options: tuple[jax.Array, ...],
    log: Log,
) -> tuple[State, Log]:
    """Fit, without derivatives. `options` are tol, max_iter and the status of bad input."""
    (tol, max_iter, fault), zero = options, jnp.zeros_like(sizes)

    def judged(state: State) -> State:
        r = state.r
        pull, value = problem.pull(state.w, r), problem.value(state.w, r)
        residual = judge(problem, sizes, state.w, r, pull)
        status = first_status(
            (fault != RUNNING, fault),
            (~jnp.isfinite(value), Status.NOT_CONVERGED),
            (residual <= tol, Status.SOLVED),
        )
        return state._replace(pull=pull, value=value, residual=residual, status=status)

    w, r = zero, problem.centred(problem.y)
    if init is not None:  # A start that is worse than none is dropped.
        warm = jnp.where(sizes > 0, init, 0)
        left = problem.residual(warm)
        w, r = choose(problem.value(warm, left) < problem.value(w, r), (warm, left), (w, r))
    by_products = isinstance(problem.X, Products)
    advance, rounds = (
        (_proximal_round, _PROXIMAL_ROUNDS) if by_products else (_working_round, _ROUNDS)
    )
    memory = ((zero, 0 * r), 0 * tol, jnp.ones_like(tol)) if by_products else ()
    state, log = iterate(
        lambda state: judged(advance(problem, sizes, tol, state)),
        judged(State(w, r, w, tol, tol, memory, fault)),
        lambda state: Snapshot(state.value, state.residual, state.w),
        log,
        jnp.minimum(max_iter, rounds),
    )
    return state._replace(status=final_status(state.status, log, max_iter)), log
