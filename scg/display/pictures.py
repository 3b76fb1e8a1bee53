from typing import Any


class Picture: ...


def surrogate_picture(compiler: Any, path: Any, highlight: Any) -> Picture:
    raise NotImplementedError
