"""The ``bayes-cardio`` command: arguments, progress and printing. The work is in `workflows`.

No module here imports NumPy or a workflow until a command runs, so that ``--help`` is fast.
"""

import atexit
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from functools import cache

from bayes_cardio.cli import console
from bayes_cardio.errors import BayesCardioError, BayesCardioWarning
from bayes_cardio.findings import Finding, Severity, add_finding, record_findings

INTERRUPTED_STATUS = 128 + signal.SIGINT  # the shell's convention
EXIT_TIMEOUT_SECONDS = 2.0  # from Ctrl-C to a forced exit; a heuristic that was not fitted
# Allocations between garbage collections. The libraries create about a million objects, and each
# full collection visits them all.
GC_THRESHOLD = 100_000


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit with its status. `arguments` defaults to `sys.argv`."""
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.freeze)  # skips the collection at exit
    console.configure_encoding()
    previous_handler = signal.signal(signal.SIGINT, _handle_interrupt)
    try:
        from bayes_cardio.cli.commands import app

        with warnings.catch_warnings(), record_findings():
            # A fit and its folds may raise the same warning.
            show_once = cache(_show_warning)
            warnings.showwarning = lambda message, category, *_: show_once(str(message), category)
            app(arguments, prog_name="bayes-cardio")
    except (Exception, KeyboardInterrupt) as error:
        if _is_caused_by_interrupt(error):
            sys.exit(INTERRUPTED_STATUS)
        if not isinstance(error, BayesCardioError | OSError):
            raise
        console.print_warning(f"Error: {error}")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Detect Ctrl-C, also where a library's clean-up then failed, as `zipfile`'s can."""
    while error is not None and not isinstance(error, KeyboardInterrupt):
        error = error.__context__
    return error is not None


def _show_warning(message: str, category: type[Warning]) -> None:
    """Print a warning. One from a library also joins the verdict, as the package's own do."""
    console.print_warning(f"Warning: {message}")
    if issubclass(category, RuntimeWarning | UserWarning) and category is not BayesCardioWarning:
        add_finding(Finding.from_text(f"{category.__name__}: {message}", Severity.WARNING))


def _handle_interrupt(*_: object) -> None:
    # Compilers and samplers can catch the exception, or block on their threads. A forced exit is
    # safe, since every write is atomic.
    timer = threading.Timer(EXIT_TIMEOUT_SECONDS, os._exit, [INTERRUPTED_STATUS])
    timer.daemon = True
    timer.start()
    # A sampler's threads may outlive the interpreter, and crash it during shutdown.
    atexit.register(os._exit, INTERRUPTED_STATUS)
    os.write(2, b"\nInterrupted. Finished results are kept.\n")  # `print` is not re-entrant
    raise KeyboardInterrupt
