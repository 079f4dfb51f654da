"""What every projection and proximal operator must satisfy, on seeded points."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.sets.table import CASES, by_clarabel, violation

COUNT, STEP = 60, 1e-4


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_properties_in_both_precisions(case):
    rng = np.random.default_rng(1)
    sizes = np.resize([0.2, 1, 3], COUNT).reshape(-1, *[1] * len(case.shape))
    points = np.float64(np.float32(sizes * rng.normal(size=(COUNT, *case.shape))))
    smooth = np.arange(COUNT) >= COUNT // 3
    points[~smooth] = np.round(2 * points[~smooth]) / 2  # Ties, zeros and points on the boundary.
    moves = jax.tree.map(lambda part: rng.normal(size=part.shape), (points, case.parameters))

    @jax.jit
    def apply(points, parameters, moves):
        batch = jax.vmap(lambda x, parameters: case.function(x, **parameters), (0, None))
        return jax.jvp(batch, (points, parameters), moves)

    def moved(step):
        data = jax.tree.map(lambda part, move: part + step * move, (points, case.parameters), moves)
        return apply(*data, moves)[0]

    wanted = by_clarabel(case, points)
    differences = (moved(STEP) - moved(-STEP)) / (2 * STEP)
    for dtype in (np.float64, np.float32):
        error = (
            (1e-7 if dtype is np.float64 else 5e-5)
            if case.name in ("intersection", "correlation")
            else 300 * np.finfo(dtype).eps
        )
        data = jax.tree.map(dtype, (points, case.parameters, moves))
        found, slopes = apply(*data)
        assert found.dtype == slopes.dtype == dtype
        assert_allclose(found, wanted, atol=1e-4)
        assert np.isfinite(slopes).all()
        assert_allclose(
            slopes[smooth], differences[smooth], atol=2e-4 if dtype is np.float64 else 2e-3
        )

        p, x = np.float64(found).reshape(COUNT, -1), points.reshape(COUNT, -1)
        apart, before = (np.linalg.norm(v[:, None] - v, axis=2) for v in (p, x))
        assert np.all(apart <= before + error)
        if case.cost is None:
            assert max(violation(case, each) for each in np.float64(found)) <= error
            assert_allclose(apply(found, *data[1:])[0], found, atol=error)
            assert np.einsum("ik,ijk->ij", x - p, p[None] - p[:, None]).max() <= 10 * error
