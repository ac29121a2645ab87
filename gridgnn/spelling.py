"""Names as people type them."""

import unicodedata
from typing import Any


def key(text: Any) -> str:
    """What compares equal however it was typed."""
    return "_".join(unicodedata.normalize("NFKC", str(text)).casefold().split())
