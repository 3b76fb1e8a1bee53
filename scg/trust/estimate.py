from typing import Any


class Estimate: ...


def estimate(compiler: Any, draw: Any, repeats: int, rtol: Any, atol: Any, max_repeats: Any) -> Estimate:
    raise NotImplementedError
