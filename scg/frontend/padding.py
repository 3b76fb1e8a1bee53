"""`np.pad`, one axis after another. Axes that get no padding keep their per-element credit assignment."""

from typing import Any

import numpy as np

from scg.frontend.operands import along, as_nodes, check_option, require_static, slice_axis
from scg.ir.expr import Array, Expr, constant
from scg.ir.ops.elementwise import cast
from scg.ir.ops.shapes import broadcast, concatenate, with_size
from scg.ir.protocol import handles

_STATISTICS: dict[str, Any] = {
    "maximum": np.max,
    "minimum": np.min,
    "mean": np.mean,
    "median": np.median,
}
# Each mode's own keyword, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(("reflect", "symmetric"), ("reflect_type", "even")),
    **dict.fromkeys(("edge", "wrap", "empty"), (None, 0)),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
}


def _pairs(value: Any, ndim: int) -> Any:
    """Broadcast a setting to shape (ndim, 2): one value before each axis, and one after."""
    return np.broadcast_to(value if isinstance(value, Expr) else np.asarray(value), (ndim, 2))


def _margin(x: Array, axis: int, mode: str, width: int, after: bool, option: Any) -> Array:
    """Return the padding for one side of an axis, or something that broadcasts to it."""
    n = x.shape[axis]

    def nearest(count: int) -> Expr:
        return slice_axis(x, axis, max(n - count, 0), None) if after else slice_axis(x, axis, None, count)

    if mode in ("constant", "empty"):
        return option
    if n == 0:
        raise ValueError(f"mode {mode!r} cannot extend an empty axis")
    if mode == "edge":
        return nearest(1)
    if mode == "linear_ramp":
        fractions = along(constant(np.arange(width)[:: -1 if after else 1] / width, x.context.dtype), axis, x.ndim)
        ramp = option + (nearest(1) - option) * fractions
        return ramp if x.is_float else np.floor(ramp)
    if mode in _STATISTICS:
        statistic = _STATISTICS[mode](nearest(n if option is None else option), axis, keepdims=True)
        return statistic if x.is_float else np.rint(statistic)
    sources = np.pad(np.arange(n), (0, width) if after else (width, 0), mode)  # type: ignore[call-overload]
    copied = x.take(sources[n:] if after else sources[:width], axis)
    if mode == "wrap" or option == "even":
        return copied
    check_option(option, "reflect_type", "even", "odd")
    if width > n - (mode == "reflect"):
        raise ValueError("an odd reflection cannot be wider than the axis. Pad in several steps")
    return 2 * nearest(1) - copied


@handles(np.pad)
def _pad(x: Expr, pad_width: Any, mode: str = "constant", **options: Any) -> Expr:
    check_option(mode, "mode", *_OPTIONS)
    keyword, default = _OPTIONS[mode]
    if unknown := options.keys() - {keyword}:
        raise ValueError(f"mode {mode!r} does not take `{unknown.pop()}=`")
    if isinstance(pad_width, dict):
        by_axis = {range(x.ndim)[axis]: np.broadcast_to(width, 2) for axis, width in pad_width.items()}
        pad_width = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    widths = _pairs(require_static(pad_width, "the widths"), x.ndim)
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"the widths must be whole numbers from zero up, not {pad_width}")
    option = options.get(keyword or "", default)
    settings = _pairs(as_nodes(option, x)[0] if mode in ("constant", "empty", "linear_ramp") else option, x.ndim)

    for axis in range(x.ndim):
        pieces = [x]
        for after, width in enumerate(map(int, widths[axis])):
            if width:
                margin = cast(_margin(x, axis, mode, width, bool(after), settings[axis, after]), x.dtype)
                pieces.insert(2 * after, broadcast(margin, with_size(x.shape, axis - x.ndim, width)))
        x = concatenate(pieces, axis)
    return x
