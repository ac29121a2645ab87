"""Results that live exactly as long as the object they were derived from."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast


class CacheOwner:
    """An object that `derived` can store on. Copies and pickles start without what it stored."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_derived"}


def derived[Function: Callable[..., Any]](function: Function) -> Function:
    """Cache on the first argument, a `CacheOwner`. A global cache would keep every grid that was ever solved."""

    @wraps(function)
    def cached(owner: CacheOwner, *arguments: Any) -> Any:
        store = vars(owner).setdefault("_derived", {})
        key = (function, *arguments)
        return store[key] if key in store else store.setdefault(key, function(owner, *arguments))

    return cast(Function, cached)
