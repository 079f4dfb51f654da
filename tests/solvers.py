"""The table of solvers that the transform grid runs over. A new solver adds a row."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental import sparse
from jax.flatten_util import ravel_pytree

import convexa as cx
from tests.sets.table import CASES


class Solver(NamedTuple):
    """A solver on a problem whose solution is smooth in every entry of `data`.

    `spoil` makes the problem fail. Rows that are `whole` get the whole grid: one per derivative
    rule. The others get one composite check.
    """

    name: str
    solve: Callable[[Any], cx.Solution]
    data: dict[str, np.ndarray]
    spoil: Callable[[Any], Any]
    whole: bool = False


_times = functools.partial(jnp.matmul, precision="highest")


def _arrays(**values):
    return {name: np.array(value, float) for name, value in values.items()}


_ROWS = {"A": [[1, 1, 1, 0.5]], "b": [1], "G": [[1, -1, 0.3, 0], [-1, 0.2, 2, 1]], "h": [0.2, 3]}
_BOUNDS = {"lb": [-1, -2, -0.1, -3], "ub": [2, 2.5, 3, 0.4], "offset": 0.5}
_P = [[2, 0.5, 0, 0.1], [0.3, 1, 0.2, 0], [0, 0.1, 1.5, 0.3], [0.2, 0, 0.1, 1]]
_QP = _arrays(P=_P, q=[-2, 0.5, 2, -0.2], **_ROWS, **_BOUNDS)
_LP = _arrays(c=[-2, 0.5, 2, -1], **_ROWS, **_BOUNDS)


def _infeasible(data):
    return data | {"b": data["b"] + 100}


_SYSTEM = _arrays(A=[[4, 1, 0], [1, 3, -1], [0, -1, 2]], b=[1, 2, -1])
_FIT = _arrays(
    A=[[1, 2, 0], [0, 1, 1], [3, -1, 2], [1, 1, 1]], b=[1, 0, 2, -1], weights=[1, 2, 3, 1]
)
_WIDE_FIT = _arrays(A=_FIT["A"].T, b=[1, 0, 2])
_RANK_TWO = _arrays(left=_FIT["A"][:, :2], right=[[1, 0, 2], [1, 1, -1]])
_ENTRIES = scipy.sparse.coo_array(_SYSTEM["A"])


def _negated(name):
    return lambda data: data | {name: -data[name]}


def _overflowed(name):
    return lambda data: data | {name: data[name] + np.inf}


def _tightly(solver, A, data, **more):
    """Finite differences need more digits than the default tol gives."""
    options = {"tol": 3e-15} if data["b"].dtype == np.float64 else {}
    options |= {
        name: data[name] for name in ("tol", "max_iter", "weights", "ridge") if name in data
    }
    return solver(A, data["b"], **options, **more)


def _krylov(solver, spoil=None):
    symmetrise = solver is cx.minres

    def solve(data):
        return _tightly(solver, (data["A"] + data["A"].T) / 2 if symmetrise else data["A"], data)

    return Solver(solver.__name__, solve, _SYSTEM, spoil or _negated("A"))


def _cg_on_a_closure(data):
    A, shift = data["A"], data["shift"]
    M = cx.precondition.jacobi(A)
    return _tightly(cx.cg, lambda v: A @ v + jnp.sqrt(shift) * v, data, M=M)


def _cg_on_entries(data):
    A = sparse.BCOO((data["values"], np.transpose(_ENTRIES.coords)), shape=_ENTRIES.shape)
    return _tightly(cx.cg, A, data, M=cx.precondition.block_jacobi(A, 2))


def _product(data):
    """A matrix of rank two. Like any product, it would send NaN back to factors that hold one."""
    return _times(jnp.nan_to_num(data["left"]), jnp.nan_to_num(data["right"]))


def _sampled_logdet(data):
    """For a diagonal matrix the estimate and its derivatives are exact."""
    A = cx.operator(jnp.diag(data["diagonal"]))
    return cx.logdet(A, key=jax.random.key(0), probes=2, M=cx.precondition.jacobi(A))


def _of_arrays(name, function, data):
    """A function that returns arrays, and NaN for infinite data."""

    def solve(data):
        x = ravel_pytree(function(data))[0]
        status = jnp.where(jnp.isfinite(x).all(), 0, jnp.int32(cx.Status.INVALID_INPUT))
        return cx.Solution(x, x[0], None, status, status, x[0], x)

    return Solver(name, solve, data, _overflowed(next(iter(data))))


def _projector(subspace):
    basis = jnp.nan_to_num(subspace.basis)
    return jnp.where(subspace.dimension < 0, jnp.nan, _times(basis, basis.T))


def _of_set(case):
    x = np.array([1.3, -0.9, 2.1, 0.4, 1.7, -1.6, 0.9, 0.3, -0.5])[: np.prod(case.shape)]
    finite = {name: np.minimum(value, 9) for name, value in case.parameters.items()}

    def apply(data):
        tight = {"tol": 1e-14} if case.name == "intersection" else {}
        return case.function(data["x"], **tight, **{name: data[name] for name in finite})

    solver = _of_arrays(f"set-{case.name}", apply, {"x": x.reshape(case.shape)} | finite)
    return solver._replace(
        spoil=lambda data: data | {"x": data["x"] + np.nan}, whole=case.name in _WHOLE_SETS
    )


_WHOLE_SETS = ("simplex", "psd")
_GAUSSIANS = _arrays(mean1=[1, 0, 2], cov1=_SYSTEM["A"], mean2=[0, 1, 1], cov2=np.diag([1, 2, 3]))
_VARIANCES = _GAUSSIANS | _arrays(cov1=[1, 2.1, 4], cov2=[3, 2, 1])

_BOWL = _arrays(A=_SYSTEM["A"], b=[1, 2, -3], weight=0.4)
_WALLED = _BOWL | _arrays(lb=[-5, -5, -0.5], ub=[5, 0.2, 5])
_EXAMPLES = _arrays(rows=_FIT["A"] / 3, b=_FIT["b"], step=0.3)


def _bowl(x, data):
    return x @ data["A"] @ x / 2 - data["b"] @ x + jnp.sqrt(data["weight"]) * jnp.cosh(x).sum()


def _descent(name, method, data=_BOWL, whole=False, more=lambda data: {}, **fixed):
    def solve(data):
        options = {"tol": 1e-14} if data["b"].dtype == np.float64 else {}
        options |= {key: data[key] for key in ("lb", "ub", "tol", "max_iter") if key in data}
        arrays = {key: data[key] for key in _BOWL}
        found = method(_bowl, 0 * data["b"], args=(arrays,), **options | fixed | more(data))
        spent = found.status == cx.Status.MAX_ITER.value  # For unrolled steps, that is success.
        return dataclasses.replace(found, status=jnp.where(spent, 0, found.status))

    return Solver(name, solve, data, _negated("weight"), whole)


def _budgeted(method, **options):
    def loss(x, batch):
        return jnp.mean(jnp.cosh(batch[0] @ x - batch[1]))

    def solve(data):
        examples, x0 = (data["rows"], data["b"]), 0 * data["rows"][0]
        common = {"step": data["step"], "project": cx.project.ball, **options}
        if method is cx.subgradient:
            return method(loss, x0, args=(examples,), **common)
        return method(loss, x0, examples, **common)

    return Solver(method.__name__, solve, _EXAMPLES, _overflowed("b"))


def _soft_threshold(data):
    return {"prox": lambda x, step: cx.prox.l1(x, 3 * step * data["weight"])}


_SOC = _arrays(
    F=[[1, 0, 0.2, 0], [0, 1, 0, 0.3], [0.1, 0, 1, 1]], g=[0.1, 0, 0], d=[0, 0.1, 0, 0], e=0.9
)
_ROOT = _arrays(root=_SOC["F"][:2], slope=[0.1, 0, 0.2, 0.1], r=-0.6)
_MIX = [cx.cones.PSD(2), cx.cones.Zero(1), cx.cones.Exponential(), cx.cones.Power(0.4)]
_MIXED = _arrays(
    q=[1, 0.5, 1, -1],
    A=-np.eye(4)[[0, 1, 2, 1, 3, 1, 0, 0, 2, 3]]
    * np.array([1, 1, 1, 1, 2, 0.1, 1, 1, 1, 1.5])[:, None],
    b=[-1, 0.5, -1, -0.5, -0.5, 1, 0, 0, 0, 0],
    alpha=0.4,
)
_SDP = _arrays(C=_SYSTEM["A"], A=[np.eye(3), np.diag([1, -1, 0.5])], b=[1, 0.2])


def _without(data, *names):
    return {name: part for name, part in data.items() if name not in names}


def _socp(data):
    return cx.socp(soc=[tuple(data[name] for name in _SOC)], **_without(data, *_SOC))


def _qcqp(data):
    root = jnp.nan_to_num(data["root"])
    return cx.qcqp(
        quad=[(_times(root.T, root), data["slope"], data["r"])], tol=1e-12, **_without(data, *_ROOT)
    )


def _conic(data, **options):
    cones = [*_MIX[:-1], cx.cones.Power(data["alpha"])]
    return cx.conic(None, cones=cones, tol=1e-12, **_without(data, "alpha"), **options)


def _by_products(data):
    options = {"tol": 1e-13} if data["b"].dtype == np.float64 else {}
    return cx.qp(**options | data, method="first_order")


def _constrained(data):
    def ineq(x, data):
        return {"ball": jnp.sum(x**2) - data["weight"], "slack": x[0] - 9}

    rows = {"A": data["A"][:1], "b": data["weight"][None], "ineq": ineq}
    return cx.minimize(_bowl, 0 * data["b"], args=(data,), **rows)


_SAMPLES = _arrays(
    X=[[0, 0.3], [1, 1.2], [2, 0.1], [0.4, 2], [3, 2.2], [1.5, 0.4], [-1, 0]],
    C=[1, 2, 1.5, 3, 1, 2, 1],
)
_CLASSES = np.array([0, 0, 1, 0, 1, 1, 0])


def _svm(kernel):
    def solve(data):
        options = {"tol": 1e-14} if data["X"].dtype == np.float64 else {}
        options |= {name: data[name] for name in ("tol", "max_iter") if name in data}
        model = cx.svm(data["X"], _CLASSES, C=data["C"], kernel=kernel(data), **options)
        scores = model.decision(data["X"][:2] + 0.2)
        return dataclasses.replace(model.solution, dual=(scores, model.margin))

    return solve


def _lasso(data):
    found = cx.lasso(
        data["A"],
        data["b"],
        data["alpha"],
        l1_ratio=data["ratio"],
        intercept=True,
        weights=data["weights"],
    )
    return dataclasses.replace(found, dual=found.intercept)


def _cauchy(data):
    return lambda x, z: jnp.prod(1 / (1 + jnp.sqrt(data["gamma"]) * (x - z) ** 2))


SOLVERS = [
    Solver(
        "svm",
        _svm(lambda data: cx.kernels.RBF(data["gamma"])),
        _SAMPLES | _arrays(gamma=0.4),
        _negated("gamma"),
        True,
    ),
    Solver("svm-linear", _svm(lambda _: None), _SAMPLES, _negated("C")),
    Solver("svm-closure", _svm(_cauchy), _SAMPLES | _arrays(gamma=0.4), _negated("gamma")),
    Solver(
        "perceptron",
        lambda data: cx.perceptron(data["X"], _CLASSES).solution,
        {"X": _SAMPLES["X"]},
        _overflowed("X"),
    ),
    Solver("lasso", _lasso, _FIT | _arrays(alpha=0.15, ratio=0.8), _negated("alpha")),
    Solver("socp", _socp, _LP | _SOC, _infeasible, whole=True),
    Solver("qcqp", _qcqp, _QP | _ROOT | _arrays(soft=[0.3, 2]), _infeasible),
    Solver("qcqp-smooth", _qcqp, _QP | _ROOT | _arrays(smooth=0.3), _infeasible),
    Solver("sdp", lambda data: cx.sdp(**data, tol=1e-12), _SDP, _negated("b")),
    Solver("conic", _conic, _MIXED, _negated("alpha")),
    Solver("conic-smooth", _conic, _MIXED | _arrays(smooth=0.2), _negated("alpha")),
    Solver("minimize-constrained", _constrained, _BOWL, _negated("weight")),
    Solver(
        "enclosing_ball",
        lambda data: cx.enclosing_ball(**data),
        _arrays(points=[[0, 0], [4, 0.5], [2, 3], [2, 1]]),
        _overflowed("points"),
    ),
    _descent("minimize", cx.minimize, _WALLED, whole=True),
    _descent("gradient_descent", cx.gradient_descent, more=_soft_threshold),
    _descent("accelerated_gradient", cx.accelerated_gradient, project=cx.project.ball),
    _descent("coordinate_descent", cx.coordinate_descent),
    _descent("nonlinear_cg-unrolled", cx.nonlinear_cg, step="exact", unroll=True, max_iter=2),
    _descent("newton", cx.newton, hessian="cg"),
    _descent("lbfgs-unrolled", cx.lbfgs, unroll=True, max_iter=3),
    _budgeted(cx.subgradient, max_iter=5, answer="average"),
    _budgeted(cx.online_gradient_descent),
    _budgeted(cx.sgd, key=jax.random.key(0), batch_size=2, epochs=2),
    *map(_of_set, CASES),
    Solver(
        "trust_region",
        lambda data: cx.trust_region(**data),
        _arrays(P=_SYSTEM["A"] - 3 * np.eye(3), q=[1, 2, -1], radius=2),
        _negated("radius"),
    ),
    Solver(
        "linear_over_ellipsoid",
        lambda data: cx.linear_over_ellipsoid(**data),
        _arrays(c=[1, 2, -1], A=_SYSTEM["A"], center=[1, 0, 1]),
        _negated("A"),
    ),
    _of_arrays("gaussian_kl", lambda data: cx.gaussian_kl(**data), _GAUSSIANS),
    _of_arrays(
        "gaussian_kl-factors", lambda data: cx.gaussian_kl(**data, cholesky=True), _GAUSSIANS
    ),
    _of_arrays("gaussian_kl-diagonal", lambda data: cx.gaussian_kl(**data), _VARIANCES),
    Solver(
        "cg-closure", _cg_on_a_closure, _SYSTEM | _arrays(shift=[1, 2, 1]), _negated("shift"), True
    ),
    Solver(
        "cg-sparse",
        _cg_on_entries,
        _arrays(values=_ENTRIES.data, b=_SYSTEM["b"]),
        _negated("values"),
    ),
    *map(_krylov, (cx.cg, cx.steepest_descent, cx.richardson, cx.chebyshev)),
    _krylov(cx.minres, _overflowed("b")),
    Solver(
        "lstsq", lambda data: cx.lstsq(**data), _FIT | _arrays(ridge=0.3), _negated("weights"), True
    ),
    Solver("lstsq-wide", lambda data: cx.lstsq(**data), _WIDE_FIT, _overflowed("A")),
    Solver(
        "lstsq-wide-ridge",
        lambda data: cx.lstsq(**data),
        _WIDE_FIT | _arrays(ridge=0.3),
        _negated("ridge"),
    ),
    Solver(
        "lstsq-deficient",
        lambda data: cx.lstsq(_product(data), data["b"], weights=data["weights"]),
        _RANK_TWO | {name: _FIT[name] for name in ("b", "weights")},
        _overflowed("b"),
    ),
    Solver(
        "lstsq-operator",
        lambda data: _tightly(cx.lstsq, cx.operator(data["A"]), data),
        _WIDE_FIT,
        _overflowed("A"),
    ),
    Solver("logdet", lambda data: cx.logdet(data["A"]), {"A": _SYSTEM["A"]}, _negated("A")),
    Solver("logdet-sampled", _sampled_logdet, _arrays(diagonal=[1, 2, 3]), _negated("diagonal")),
    _of_arrays("householder", lambda data: cx.householder(data["a"], 1), _arrays(a=[1, 2, -1, 3])),
    _of_arrays(
        "qr",
        lambda data: cx.qr(data["A"], mode="complete", pivoting=True)[:2],
        {"A": _FIT["A"][:, :2]},
    ),
    _of_arrays("qr-wide", lambda data: cx.qr(data["A"]), {"A": _WIDE_FIT["A"]}),
    _of_arrays("range_space", lambda data: _projector(cx.range_space(data["A"])), {"A": _FIT["A"]}),
    _of_arrays(
        "null_space", lambda data: _projector(cx.null_space(data["A"])), {"A": _WIDE_FIT["A"]}
    ),
    Solver("qp", lambda data: cx.qp(**data), _QP, _infeasible, whole=True),
    Solver("qp-soft", lambda data: cx.qp(**data), _QP | _arrays(soft=[0.3, 2]), _infeasible),
    Solver(
        "qp-soft-interior",
        lambda data: cx.qp(**data, method="interior_point"),
        _QP | _arrays(soft=[0.3, 2]),
        _infeasible,
    ),
    Solver("qp-first-order", _by_products, _QP | _arrays(soft=[0.3, 2]), _infeasible, whole=True),
    Solver(
        "conic-first-order",
        functools.partial(_conic, method="first_order"),
        _MIXED,
        _negated("alpha"),
    ),
    Solver("lp", lambda data: cx.lp(**data), _LP, _infeasible),
    Solver(
        "lp-smooth",
        lambda data: cx.lp(**data),
        _LP | _arrays(smooth=0.1, soft=[0.3, 2]),
        _infeasible,
    ),
]
