"""Runs Triton kernels with no GPU."""

import contextlib
import dataclasses
import functools
import os


@functools.cache
def use_interpreter():
    """Triton reads the variable when a kernel is defined, so call this before anything imports one."""
    os.environ["TRITON_INTERPRET"] = "1"
    with contextlib.suppress(ImportError):
        patch_once_a_launch()
        skip_unread_overflow_checks()


def patch_once_a_launch():
    """The interpreter patches triton.language anew at each call of a helper, which takes half of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_anew(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew


def skip_unread_overflow_checks():
    """After each integer operation the interpreter works out whether it overflowed, but only its debug mode looks."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
