import numpy as np

import convexa as cx


def test_qp0():
    solution = cx.qp(np.eye(2), [-2, -1.5], G=[[1, 1], [-1, 0], [0, -1]], h=[1, 0, 0])
    np.testing.assert_allclose(solution.x, [0.75, 0.25])
