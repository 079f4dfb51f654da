"""The loop driver. A method supplies a step; the driver counts, records and stops."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from convexa.core.control import while_loop
from convexa.core.inputs import static_count
from convexa.core.progress import Meter
from convexa.core.solution import History
from convexa.core.status import RUNNING, Status, first_status


class HasStatus(Protocol):
    """A method's state. Its status is `RUNNING` until the method has a verdict."""

    @property
    def status(self) -> jax.Array: ...


class Snapshot(NamedTuple):
    """What history and progress show of an iterate."""

    value: jax.Array
    residual: jax.Array
    x: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Log:
    """The work done on one problem. It passes from loop to loop when several methods share it."""

    iterations: jax.Array
    history: History | None
    meter: Meter | None = dataclasses.field(metadata={"static": True})

    @classmethod
    def start(cls, x: Any, history: int, iterates: bool, meter: Meter | None) -> Self:
        """An empty log with room for `history` iterates like `x`."""

        def blank(leaf: jax.Array) -> jax.Array:
            return jnp.full((history, *leaf.shape), jnp.nan, leaf.dtype)

        scalars = blank(jnp.zeros((), jnp.finfo(jnp.result_type(*jax.tree.leaves(x))).dtype))
        record = History(scalars, scalars, jax.tree.map(blank, x) if iterates else None)
        return cls(jnp.int32(0), record if history else None, meter)

    @classmethod
    def silent(cls) -> Self:
        """An empty log that only counts, for a solve inside another."""
        return cls(jnp.int32(0), None, None)

    def after_step(self, observe: Callable[[], Snapshot], steps: ArrayLike = 1) -> Self:
        """Count steps, and record the last. `observe` runs only if someone is watching."""
        history = self.history
        if history is not None or self.meter is not None:
            value, residual, x = observe()
            if self.meter is not None:
                self.meter.tick(residual)
            if history is not None:
                entry = History(value, residual, None if history.x is None else x)
                history = jax.tree.map(
                    lambda past, new: past.at[self.iterations + steps - 1].set(new, mode="drop"),
                    history,
                    entry,
                )
        return dataclasses.replace(self, iterations=self.iterations + steps, history=history)

    def close(self, residual: jax.Array) -> None:
        """Finish the progress bar, if there is one."""
        if self.meter is not None:
            self.meter.close(residual)


class Recording(NamedTuple):
    """The options that shape a solver's compiled program, and the type of its result."""

    name: str
    history: int
    iterates: bool
    progress: bool
    dtype: np.dtype

    @classmethod
    def of(cls, name: str, history: Any, iterates: Any, progress: Any, dtype: np.dtype) -> Self:
        """Check the caller's options."""
        return cls(name, static_count("history", history), bool(iterates), bool(progress), dtype)

    def log(self, x: Any) -> Log:
        """An empty log for iterates like `x`."""
        return Log.start(
            x, self.history, self.iterates, Meter(self.name) if self.progress else None
        )


def iterate[State: HasStatus](
    step: Callable[[State], State],
    state: State,
    observe: Callable[[State], Snapshot],
    log: Log,
    limit: ArrayLike,
) -> tuple[State, Log]:
    """Step until the state has a verdict or the log counts `limit` iterations."""

    def running(carry: tuple[State, Log]) -> jax.Array:
        state, log = carry
        return (state.status == RUNNING) & (log.iterations < limit)

    def advance(carry: tuple[State, Log]) -> tuple[State, Log]:
        state = step(carry[0])
        return state, carry[1].after_step(lambda: observe(state))

    return while_loop(running, advance, (state, log))


def final_status(status: jax.Array, log: Log, max_iter: jax.Array) -> jax.Array:
    """Name the end of a run without a verdict: only the caller's own budget gives `MAX_ITER`."""
    return first_status(
        (status != RUNNING, status),
        (log.iterations >= max_iter, Status.MAX_ITER),
        otherwise=Status.NOT_CONVERGED,
    )
