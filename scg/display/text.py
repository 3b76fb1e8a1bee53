"""Makes users' names fit to show."""

import itertools
from collections.abc import Iterable

_MOST_NAMES = 12  # in one list or formula
_JOINERS = "\u200c\u200d"  # invisible, but a part of emoji and of Persian words


def visible(text: str) -> str:
    """Return one line of valid Unicode, with escapes for line breaks, control characters and lone surrogates."""
    return "".join(c if c.isprintable() or c in _JOINERS else ascii(c)[1:-1] for c in text)


def shortened(text: str, most: int = 48) -> str:
    """Cut the middle out of a long text, since names that start alike tend to differ at the end."""
    return text if len(text) <= most else f"{text[: most - most // 3 - 1]}…{text[-(most // 3) :]}"


def first_few(items: Iterable[str], more: str = "…", most: int = _MOST_NAMES) -> list[str]:
    """Return at most `most` items, followed by `more` if any are left out."""
    shown = list(itertools.islice(items, most + 1))
    return shown if len(shown) <= most else [*shown[:-1], more]
