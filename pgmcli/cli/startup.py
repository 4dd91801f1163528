"""Applies process-wide settings, which are safe only in a process that pgm itself started."""

import ctypes
import gc
import os
import signal
import sys
import threading
from typing import NoReturn

from pgmcli.errors import Terminated

THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def configure_process() -> None:
    # BLAS threads would change the summation order, and therefore the chains.
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    # Imports allocate many objects and produce no garbage.
    gc.set_threshold(100_000)
    # A thread that returns from native code would otherwise wait 5 ms for the GIL.
    sys.setswitchinterval(2e-4)
    _configure_malloc()
    signal.signal(signal.SIGTERM, _handle_sigterm)
    sys.unraisablehook = _resend_interrupt


def _configure_malloc() -> None:
    """Stop glibc from unmapping each large temporary, which costs page faults on the next allocation."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(M_MMAP_THRESHOLD, 16 << 20)
        mallopt(M_TRIM_THRESHOLD, 64 << 20)


def _handle_sigterm(*_: object) -> NoReturn:
    raise Terminated


def _resend_interrupt(hook_args: sys.UnraisableHookArgs) -> None:
    """Resend a signal whose exception Python discarded because it was raised in a finaliser."""
    if not isinstance(hook_args.exc_value, KeyboardInterrupt):
        return sys.__unraisablehook__(hook_args)
    signal_number = signal.SIGTERM if isinstance(hook_args.exc_value, Terminated) else signal.SIGINT
    return threading.Timer(0.01, os.kill, [os.getpid(), signal_number]).start()


def exit_process(status: int) -> NoReturn:
    """Flush output and exit with `status`, skipping the slow teardown. All files must be closed."""
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    except OSError:
        status = status or 1
    os._exit(status)
