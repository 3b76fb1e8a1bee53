from typing import Any


def surrogate_bundle(compiler: Any) -> dict[str, Any]:
    raise NotImplementedError
