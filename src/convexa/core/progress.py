"""A progress bar driven from compiled code."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap


class Meter:
    """Counts one solver call's iterations, over all of its batch, on one tqdm bar."""

    def __init__(self, label: str) -> None:
        from tqdm.auto import tqdm

        self._open = lambda: tqdm(desc=label)
        self._bar: Any = None

    def tick(self, residual: jax.Array) -> None:
        """Count one iteration."""
        _tell_host(self._advance, residual)

    def close(self, residual: jax.Array) -> None:
        """Finish the bar, once the final residual exists."""
        _tell_host(self._finish, residual)

    def _advance(self, residual: jax.Array, steps: int = 1) -> None:
        if self._bar is None:
            self._bar = self._open()
        self._bar.set_postfix(residual=f"{float(residual):.1e}", refresh=False)
        self._bar.update(steps)

    def _finish(self, residual: jax.Array) -> None:
        self._advance(residual, steps=0)
        self._bar.close()
        self._bar = None


def _tell_host(listener: Callable[[jax.Array], None], residual: jax.Array) -> None:
    """Send a batch's worst residual: plain `vmap` would compile one callback per element."""

    @custom_vmap
    def send(residual: jax.Array) -> tuple[()]:
        jax.debug.callback(listener, residual)
        return ()

    send.def_vmap(lambda _size, _batched, residuals: (send(jnp.nanmax(residuals)), ()))
    send(residual)
