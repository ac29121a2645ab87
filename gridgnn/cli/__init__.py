"""Picks the command by its first word, and imports only what that needs."""

import gc
import io
import signal
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from types import ModuleType

from gridgnn.errors import GridGNNError

TERMINATED = 128 + signal.SIGTERM  # the exit status
_COMMANDS = {
    "fit": ("training", "Train a model, test it and write its report"),
    "validate": ("training", "Errors of a trained model on the validation set"),
    "test": ("training", "Errors of a trained model on the test set"),
    "predict": ("training", "Write a trained model's voltages as CSV"),
    "generate": ("generate", "Write a dataset of solved outage scenarios"),
    "evaluate": ("evaluate", "Compare trained models and the baselines in a robustness report"),
    "screen": ("screen", "Check the contingencies of a grid, with every answer verified"),
    "cache": ("cache", "List or clear the cached datasets"),
}


def program() -> None:
    """`main`, in a process of its own.

    Most of a short command's time goes into imports. Looking for cycles among what they create, as they run and
    again at the exit, would add a third to it.
    """
    if sys.argv[1:2] in (["screen"], ["generate"]):  # which import as they go, and make little garbage
        gc.set_threshold(500_000)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))  # which lets a run remove its stage
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a redirected console on Windows has no α
    sys.path.append("")  # a user's own classes lie in the present folder, as under `python -m gridgnn`
    try:
        main(load=_import_for_good)
    finally:
        if "triton" in sys.modules:  # it lists whatever is not collected at the exit as a leak
            gc.unfreeze()
        else:
            gc.freeze()


def _import_for_good(name: str) -> ModuleType:
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def _ending_as_signalled() -> Iterator[None]:
    """numba, torch and Lightning turn what a signal raises into errors of their own."""
    try:
        yield
    except BaseException as error:
        cause = error.__context__
        while cause is not None:
            if isinstance(cause, KeyboardInterrupt) or (isinstance(cause, SystemExit) and cause.code == TERMINATED):
                raise cause from None
            cause = cause.__context__
        raise


def main(arguments: list[str] | None = None, load: Callable[[str], ModuleType] = import_module) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments or arguments[0] in ("-h", "--help"):
        lines = [f"  {name:10}{purpose}" for name, (_, purpose) in _COMMANDS.items()]
        print("usage: gridgnn COMMAND [options]", "", *lines, "", "gridgnn COMMAND --help lists its options.", sep="\n")
        return
    if arguments[0] == "--version":
        print(f"gridgnn {version('gridgnn')}")
        return
    if arguments[0] not in _COMMANDS:
        sys.exit(f"error: Unknown command {arguments[0]!r}. The commands are {', '.join(_COMMANDS)}.")
    from gridgnn.cli.option_index import handle_from_index  # here, so that `python -m` can run that module

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        for category in (FutureWarning, DeprecationWarning):  # between our libraries: users cannot act on them
            warnings.simplefilter("ignore", category)
        try:
            with _ending_as_signalled():
                handle_from_index(arguments[0], arguments[1:])
                load(f"gridgnn.cli.{_COMMANDS[arguments[0]][0]}").run(arguments)
        except GridGNNError as error:
            sys.exit(f"error: {error}")
        except OSError as error:  # such as a full disk under a library's own writing
            sys.exit(f"error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}.")
        except KeyboardInterrupt:
            print("\nInterrupted.", file=sys.stderr)
            sys.exit(130)
