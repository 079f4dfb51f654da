"""Projections, and the Gaussian KL divergence."""

import functools
from collections.abc import Callable
from typing import Any

import distrax
import jax
import jax.numpy as jnp
import numpy as np
from optax import projections

import convexa as cx
from benchmarks.harness import Entrant, Run, compiled, race


def _sorted_simplex(x: np.ndarray) -> np.ndarray:
    sums = np.cumsum(np.sort(x)[:, ::-1], axis=1) - 1
    sums /= np.arange(1, x.shape[1] + 1, dtype=x.dtype)
    return np.maximum(x - sums.max(axis=1, keepdims=True), 0)


def _sorted_l1_ball(x: np.ndarray) -> np.ndarray:
    sizes = np.abs(x)
    return np.where(
        sizes.sum(axis=1, keepdims=True) <= 1, x, np.copysign(_sorted_simplex(sizes), x)
    )


def _race_both(
    run: Run, rivals: dict[str, Callable[..., Any]], x: np.ndarray, *more: Any, by_numpy: Any = None
) -> None:
    """Alone, and with the gradient of ⟨weights, p⟩ in x. The last rival is the reference."""
    weights = run.normal(*x.shape)

    def alone(function: Callable[..., Any], x: jax.Array, _: jax.Array, *more: Any) -> jax.Array:
        if len(x) == 1:
            return function(x[0], *more)[None]
        return jax.vmap(lambda x: function(x, *more))(x)

    def gradient(
        function: Callable[..., Any], x: jax.Array, weights: jax.Array, *more: Any
    ) -> jax.Array:
        return jax.vjp(lambda x: alone(function, x, weights, *more), x)[1](weights)[0]

    for title, mode in ((run.title, alone), (f"{run.title}, gradient", gradient)):
        entrants = [
            compiled(name, functools.partial(mode, f), x, weights, *more)
            for name, f in rivals.items()
        ]
        if by_numpy and mode is alone:
            entrants.append(Entrant("NumPy", lambda: by_numpy(x)))
        reference = mode(
            [*rivals.values()][-1], *(np.float64(part) for part in (x, weights, *more))
        )
        race(run._replace(title=title), entrants, np.asarray(reference), 1e-9, 1e-3)


def simplex(run: Run, count: int, n: int) -> None:
    """BATCH,N: normal entries on the simplex."""
    rivals = {"convexa": cx.project.simplex, "optax": projections.projection_simplex}
    _race_both(run, rivals, run.normal(count, n), by_numpy=_sorted_simplex)


def l1_ball(run: Run, count: int, n: int) -> None:
    """BATCH,N: normal entries on the ℓ1 ball."""
    rivals = {"convexa": cx.project.l1_ball, "optax": projections.projection_l1_ball}
    _race_both(run, rivals, run.normal(count, n), by_numpy=_sorted_l1_ball)


def simple_sets(run: Run, count: int, n: int) -> None:
    """BATCH,N: the other projections that optax has."""
    half, a = run.dtype(0.5), run.normal(n)
    for ours, theirs, *more in [
        (cx.project.nonnegative, projections.projection_non_negative),
        (cx.project.box, projections.projection_box, -half, half),
        (cx.project.ball, projections.projection_l2_ball, half),
        (cx.project.hyperplane, projections.projection_hyperplane, a, half),
        (cx.project.halfspace, projections.projection_halfspace, a, half),
    ]:
        named = run._replace(title=f"{run.title}, {ours.__name__}")
        _race_both(named, {"convexa": ours, "optax": theirs}, run.normal(count, n), *more)


def _clipped_spectrum(library: Any, X: Any) -> Any:
    eigenvalues, V = library.linalg.eigh((X + X.mT) / 2)
    return (V * library.maximum(eigenvalues, 0)[..., None, :]) @ V.mT


def psd(run: Run, count: int, n: int) -> None:
    """BATCH,ORDER: the PSD cone, against clipping the eigenvalues by hand."""
    rivals = {"convexa": cx.project.psd, "jax.numpy": functools.partial(_clipped_spectrum, jnp)}
    _race_both(
        run, rivals, run.normal(count, n, n), by_numpy=functools.partial(_clipped_spectrum, np)
    )


def _by_distrax(mean1: jax.Array, cov1: jax.Array, mean2: jax.Array, cov2: jax.Array) -> jax.Array:
    normal = distrax.MultivariateNormalFullCovariance
    return normal(mean1, cov1).kl_divergence(normal(mean2, cov2))


def kl(run: Run, count: int, n: int) -> None:
    """BATCH,N: the KL divergence of full Gaussians, with its gradient in everything."""
    roots = run.normal(2, count, n, 2 * n)
    (mean1, mean2), (cov1, cov2) = run.normal(2, count, n), roots @ roots.mT / (2 * n)

    def entrant(name: str, function: Callable[..., jax.Array]) -> Entrant:
        both = jax.vmap(jax.value_and_grad(function, range(4)))
        made = compiled(name, both, mean1, cov1, mean2, cov2)
        return made._replace(run=lambda: made.run()[1][1])

    reference = (np.linalg.inv(np.float64(cov2)) - np.linalg.inv(np.float64(cov1))) / 2
    race(
        run,
        [entrant("convexa", cx.gaussian_kl), entrant("distrax", _by_distrax)],
        reference,
        1e-8,
        1e-1,
    )


_VECTORS = ("10000,10", "1000,100", "100,3000", "1,1000000")
WORKLOADS = {
    "simplex": (simplex, _VECTORS),
    "l1-ball": (l1_ball, _VECTORS),
    "simple-sets": (simple_sets, ("10000,10", "1,1000000")),
    "psd": (psd, ("10000,3", "1000,10", "100,32", "1,1000")),
    "kl": (kl, ("10000,2", "1000,10", "100,50", "8,200")),
}
