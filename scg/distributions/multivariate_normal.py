"""The normal distribution of a vector."""

import numpy as np

from scg.distributions.base import WHOLE_LINE, Distribution, as_float
from scg.errors import GraphError
from scg.frontend.linalg import solve_lower
from scg.ir.decompose.formulas import quiet, smooth, standardised
from scg.ir.expr import Array, Expr, Shape
from scg.ir.interval import POSITIVE
from scg.ir.ops.linalg import CHOLESKY
from scg.ir.ops.markers import IMAGE, PREIMAGE
from scg.ir.ops.noise import Noise
from scg.ir.ops.special import LOG_SQRT_2PI


@smooth
def _cholesky(matrix: Expr) -> Expr:
    """Return the Cholesky factor, as smooth: at a singular matrix a column flips, but the distribution does not."""
    return CHOLESKY.make(matrix)


class MultivariateNormal(Distribution):
    """The normal distribution of a vector of n correlated elements, on the last axis.

    Density: exp(−(x − loc)ᵀ Σ⁻¹ (x − loc) / 2) / √((2π)ⁿ det Σ), for any real vector x.

    Give exactly one of the three matrices, on the last two axes. The gradient in a symmetric one is symmetric.

    Args:
        loc: The mean: a vector, or one number for all elements.
        covariance_matrix: Σ, symmetric and positive definite.
        precision_matrix: Σ⁻¹, symmetric and positive definite.
        scale_tril: The Cholesky factor L of Σ = L Lᵀ, lower triangular with a positive diagonal.
    """

    entropy_pays = "unless pathwise"

    @quiet
    def __init__(
        self, loc: Array, covariance_matrix: Array = None, precision_matrix: Array = None, scale_tril: Array = None
    ) -> None:
        options = {
            "covariance_matrix": covariance_matrix,
            "precision_matrix": precision_matrix,
            "scale_tril": scale_tril,
        }
        given = [name for name, matrix in options.items() if matrix is not None]
        if len(given) != 1:
            raise GraphError(f"MultivariateNormal needs exactly one of {', '.join(f'`{x}=`' for x in options)}.")
        (name,) = given
        matrix = self.argument(name, options[name], event_axes=2)
        self.event_shape = (size,) = matrix.shape[-1:]
        self.loc = self.argument("loc", loc, event_axes=min(as_float(loc).ndim, 1))
        if matrix.shape[-2] != size or self.loc.shape[-1:] not in ((), (1,), (size,)):
            raise GraphError(
                f"`{name}` of MultivariateNormal must be square, with a row for each element of `loc`: "
                f"got shapes {matrix.shape} and {self.loc.shape}."
            )
        self.scale_tril = self._triangle(matrix) if name == "scale_tril" else self._factor(matrix, name)
        self._map = object()  # by which `log_prob` knows a draw of this distribution, and need not solve for it
        self._log_volume = np.log(np.linalg.diagonal(self.scale_tril)).sum(-1) + size * LOG_SQRT_2PI

    def _triangle(self, matrix: Array) -> Array:
        """Return `scale_tril`, checked to be lower triangular with a positive diagonal."""
        above = np.triu(matrix, 1).any((-2, -1), keepdims=True)
        zero = self.forbid(above, "`scale_tril` of MultivariateNormal must be lower triangular. Use `np.tril`")
        diagonal = self.require("The diagonal of `scale_tril`", np.linalg.diagonal(matrix), POSITIVE)
        return np.tril(matrix, -1) + (diagonal[..., None] + zero) * np.eye(matrix.shape[-1])

    def _factor(self, matrix: Array, name: str) -> Array:
        """Return the covariance's Cholesky factor, given a covariance or a precision matrix, which is checked."""
        sizes = np.sqrt(np.abs(np.linalg.diagonal(matrix)))
        asymmetric = np.abs(matrix - matrix.mT) > 1e-3 * sizes[..., None] * sizes[..., None, :]
        zero = self.forbid(asymmetric.any((-2, -1), keepdims=True), f"`{name}` of MultivariateNormal must be symmetric")
        matrix = 0.5 * (matrix + matrix.mT) + zero
        # Read backwards, a precision's factor is the transposed inverse of the covariance's.
        matrix = matrix if name == "covariance_matrix" else matrix[..., ::-1, ::-1]
        factor = _cholesky(matrix) if isinstance(matrix, Expr) else CHOLESKY.evaluate(matrix, matrix)
        diagonal: Array = np.linalg.diagonal(factor)
        failed = ~(diagonal > 0).all(-1)[..., None, None]
        factor = factor + self.forbid(failed, f"`{name}` of MultivariateNormal must be positive definite")
        if name == "covariance_matrix":
            return factor
        return solve_lower(factor[..., ::-1, ::-1].mT, np.eye(matrix.shape[-1]))

    @property
    def covariance_matrix(self) -> Array:
        """The covariance Σ, whichever matrix was given."""
        return self.scale_tril @ self.scale_tril.mT

    @property
    def precision_matrix(self) -> Array:
        """The inverse of the covariance, whichever matrix was given."""
        inverse = solve_lower(self.scale_tril, np.eye(self.event_shape[0]))
        return inverse.mT @ inverse

    def draw(self, noise: Noise, shape: Shape) -> Array:
        z = noise.normal(shape + self.event_shape)
        offset = (z[..., None, :] @ self.scale_tril.mT)[..., 0, :]
        return self.loc + IMAGE.make(offset, z, attr=self._map)

    def log_density(self, value: Array) -> Array:
        offset = standardised(value, self.loc, None)
        z = solve_lower(self.scale_tril, offset[..., None])[..., 0]
        z = PREIMAGE.make(z, offset, attr=self._map) if isinstance(offset, Expr) else z
        return -0.5 * np.square(z).sum(-1) - self._log_volume

    def bounds(self) -> tuple[Array, Array]:
        return WHOLE_LINE

    def cross_entropy(self, q: "MultivariateNormal") -> Array:
        """Return −E[log p(x)], where p is this distribution.

        Args:
            q: The multivariate normal distribution of x.
        """
        trace = np.square(solve_lower(self.scale_tril, q.scale_tril)).sum((-2, -1))
        return 0.5 * trace - self.log_density(q.mean)

    def _mean(self) -> Array:
        return self.loc

    def _variance(self) -> Array:
        return np.square(self.scale_tril).sum(-1)

    def _entropy(self) -> Array:
        return self._log_volume + 0.5 * self.event_shape[0]
