"""Every error that a user's input can cause."""

from numbers import Real


class GridGNNError(Exception):
    """The base of every error that a mistake in the input causes. The command line prints its message alone."""


class GridError(GridGNNError):
    """A grid cannot be read or solved."""


class SettingError(GridGNNError):
    """An option has an impossible value."""


class DatasetError(GridGNNError):
    """A dataset is missing or damaged, or its labels failed the audit."""


class ModelError(GridGNNError):
    """A trained model is missing or damaged."""


class TableError(GridGNNError):
    """A contingency list or a profile cannot be understood."""


class NoHeaderError(TableError):
    """A file has no table of the kind that was looked for."""


class OutputError(GridGNNError):
    """Results cannot be written where they were asked for."""


class WorkerError(GridGNNError):
    """An executor's workers could not run a study's jobs."""


class TrainingError(GridGNNError):
    """Training broke down."""


class UnsupportedError(GridGNNError, ValueError):
    """A layer or a model was used in a way that it does not support."""


class ConvergenceError(GridGNNError):
    """An iterative solve did not reach its tolerance."""


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def require(condition: object, message: str) -> None:
    """Refuse an option unless the condition holds."""
    if not condition:
        raise SettingError(message)


def require_positive(**values: float | None) -> None:
    """Refuse any of these options that is given, and is not a finite number above zero."""
    for name, value in values.items():
        if value is not None:
            require(isinstance(value, Real), f"{name} must be a number, not {value!r}.")
            require(0 < value < float("inf"), f"{name} must be above zero, not {value!r}.")
