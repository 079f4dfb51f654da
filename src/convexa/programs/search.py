"""Goldfarb and Idnani's search for the tight rows, on a tableau.

The multipliers stay within their limits. Each step makes a violated row tight, or stops short to
release a tight row whose multiplier has reached a limit on the way.

This loop is where the time goes. Whatever concerns one row is done on scalars and `put` in place:
selecting by a mask compiles, on a CPU, to a badly predicted branch for every entry.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from convexa.core.batching import put, take
from convexa.core.control import while_loop
from convexa.core.dense import best_candidate, clamp, epsilon
from convexa.core.status import RUNNING, Status, first_status
from convexa.programs.tableau import Tableau, Whitened

_NONE = -1

_SHORTEST_EDGE = 1e-3
"""Keeps a row that depends on the tight ones from being chosen for a violation of rounding size."""


class Search(NamedTuple):
    """The state of a search, in the units of the whitened rows.

    Attributes:
        free: What moves with each step: a tight row's multiplier, and a loose row's Cx − b.
        low, high: The range in which `free` calls for no step.
        held: The loose rows' multipliers. All multipliers count from where the search began.
        tight: One for a tight row, and zero for a loose one.
        row: The row that the next step works on.
        waiting: The row that was on its way to tight when another blocked it.
        status: `INFEASIBLE` if nothing can mend `row`, and `MAX_ITER` if the tableau is full.
    """

    free: jax.Array
    low: jax.Array
    high: jax.Array
    held: jax.Array
    tight: jax.Array
    tableau: Tableau
    row: jax.Array
    waiting: jax.Array
    status: jax.Array

    def multipliers(self) -> jax.Array:
        """The change in y."""
        return self.tight * self.free + (1 - self.tight) * self.held

    def dependence(self) -> jax.Array:
        """Weights that cancel the row that nothing can mend against the tight rows."""
        column = self.tight * self.tableau.last_column()
        column = jnp.where(jnp.abs(column) > _pivot_floor(column), column, 0)
        weights = put(-column, self.row, jnp.ones((), column.dtype))
        return jnp.sign(take(self.free, self.row)) * weights


class Rules(NamedTuple):
    """What is fixed during a search. An entry of Cx − b below its `noise` is not worth a step."""

    whitened: Whitened
    lower: jax.Array
    upper: jax.Array
    noise: jax.Array

    def start(self, excess: jax.Array, rows: jax.Array) -> Search:
        """Make these rows tight, equalities first, whatever that does to their multipliers."""

        def tighten(carry: tuple[Search, jax.Array]) -> tuple[Search, jax.Array]:
            state, left = carry
            j = state.row
            column = state.tableau.column(self.whitened, j)
            pivot = take(column, j)
            independent = pivot > _pivot_floor(pivot)
            length = jnp.where(independent, take(state.free, j) / pivot, 0)
            state = self._move(
                state, column, pivot, length, take(state.held, j) + length, independent
            )
            return aim(state, put(left, j, jnp.bool(False)))

        def aim(state: Search, left: jax.Array) -> tuple[Search, jax.Array]:
            row, found, _ = best_candidate(
                jnp.ones_like(excess), left, left & (self.lower == -jnp.inf)
            )
            return state._replace(row=jnp.where(found, row, _NONE)), left

        none, tableau = jnp.int32(_NONE), Tableau.empty(self.whitened)
        y = jnp.zeros_like(excess)
        calm = _calm_range(y, self.lower, self.upper, self.noise)
        state = Search(excess, *calm, y, y, tableau, none, none, jnp.int32(RUNNING))
        state, _ = while_loop(lambda carry: carry[0].row != _NONE, tighten, aim(state, rows))
        row, found, _ = _next_row(state, state.free)
        return state._replace(row=row, status=first_status((~found, Status.SOLVED)))

    def step(self, state: Search) -> Search:
        """Release `state.row` if it is tight, or else work towards making it so."""
        j = state.row
        column = state.tableau.column(self.whitened, j)
        leaving, own = take(state.tight, j) > 0, take(state.free, j)
        lower, upper = take(self.lower, j), take(self.upper, j)
        pivot, floor = take(column, j), _pivot_floor(column)
        pivot = jnp.where(leaving, pivot - 2, clamp(pivot, floor, jnp.inf))

        # A leaving row's multiplier goes to its limit. An entering one's may meet a limit too.
        before = take(state.held, j)
        wanted = jnp.where(
            leaving, jnp.where(own - lower > upper - own, upper, lower), before + own / pivot
        )
        y = clamp(wanted, lower, upper)
        capped = y != wanted
        length = jnp.where(capped, y - before, jnp.where(leaving, own - y, own) / pivot)

        # The first other multiplier to pass a limit blocks an entering row: go only that far.
        k, found, passes = _next_row(state, state.free - length * column, skip=j)
        blocked = passes & ~leaving
        stuck = ~passes & ~leaving & ~capped & (pivot <= floor)
        start, change = take(state.free, k), -length * take(column, k)
        limit = clamp(start + change, take(state.low, k), take(state.high, k))
        length *= jnp.where(blocked, clamp((limit - start) / change, 0, 1), jnp.where(stuck, 0, 1))
        y = jnp.where(blocked | stuck, before + length, y)

        moved = self._move(state, column, pivot, length, y, ~(blocked | stuck | capped))
        resumes = leaving & ~passes & (state.waiting != _NONE)
        return moved._replace(
            row=jnp.where(stuck, j, jnp.where(resumes, state.waiting, k)),
            waiting=jnp.where(blocked, j, jnp.where(leaving & passes, state.waiting, _NONE)),
            status=first_status(
                (stuck, Status.INFEASIBLE),
                (~found & ~resumes, Status.SOLVED),
                (moved.tableau.full, Status.MAX_ITER),
            ),
        )

    def _move(
        self,
        state: Search,
        column: jax.Array,
        pivot: jax.Array,
        length: jax.Array,
        y: jax.Array,
        flips: jax.Array,
    ) -> Search:
        """Raise the row's multiplier to y if it is loose, or its slack if it is tight."""
        j, leaving = state.row, pivot < 0
        tight = flips & ~leaving
        excess = jnp.where(leaving, -length, take(state.free, j) - length * pivot)
        lower, upper = take(self.lower, j), take(self.upper, j)
        low, high = _calm_range(y, lower, upper, take(self.noise, j))
        return state._replace(
            free=put(state.free - length * column, j, jnp.where(tight, y, excess)),
            low=put(state.low, j, jnp.where(tight, lower, low)),
            high=put(state.high, j, jnp.where(tight, upper, high)),
            held=put(state.held, j, y),
            tight=put(state.tight, j, tight.astype(y.dtype)),
            tableau=state.tableau.swept(column, j, pivot, flips),
        )


def _pivot_floor(array: jax.Array) -> float:
    """A row with a smaller pivot depends on the tight rows, as far as rounding can tell."""
    return 32 * epsilon(array)


def _calm_range(
    y: jax.Array, lower: jax.Array, upper: jax.Array, noise: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The values of Cx − b that a loose row's multiplier need not, or cannot, answer."""
    return jnp.where(y > lower, -noise, -jnp.inf), jnp.where(y < upper, noise, jnp.inf)


def _next_row(
    state: Search, trial: jax.Array, skip: jax.Array | int = _NONE
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The first multiplier to pass a limit on the way to `trial`, or else the steepest edge.

    That is the violated row whose repair raises the objective most.
    """
    limit = clamp(trial, state.low, state.high)
    tight = state.tight > 0
    measure = jnp.where(tight, (limit - state.free) ** 2, state.tableau.diagonal + _SHORTEST_EDGE)
    outside = (jnp.abs(trial - limit) > 0) & (jnp.arange(len(trial), dtype=jnp.int32) != skip)
    return best_candidate((trial - limit) ** 2 / measure, outside, outside & tight)
