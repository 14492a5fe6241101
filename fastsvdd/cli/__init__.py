"""The ``fastsvdd`` command. This module imports nothing slow, so that ``--help`` is instant."""

import gc
import importlib
import os
import signal
import sys
import warnings

from fastsvdd.cli.arguments import make_parser, say

_OF_MODELS = ("fit", "calibrate", "export", "info")  # Each other command has a module of its own.


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options, rest = parser.parse_known_args(arguments)
    if rest and (not hasattr(options, "data") or any(word.startswith("-") and word != "-" for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    getattr(options, "data", []).extend(rest)  # argparse takes only the files that come before the first option.
    _start_arrow_without_pandas()
    try:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            from fastsvdd.cli.writing import require_safe_outputs

            require_safe_outputs(options)
            name = "models" if options.command in _OF_MODELS else options.command
            getattr(importlib.import_module(f"fastsvdd.cli.{name}"), options.command)(options)
    except BrokenPipeError:  # The reader has seen enough, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, TypeError, OSError, RuntimeError, ImportError, MemoryError, EOFError) as error:
        located = isinstance(error, OSError) and error.filename and f"{error.filename}: {error.strerror}"
        say(f"fastsvdd: error: {located or str(error) or type(error).__name__}")
        return 1
    return 0


def start() -> None:
    """The program. Collecting garbage among the objects that importing torch makes would take a third of a second."""
    gc.set_threshold(200_000)
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # Idle threads give way soon to other jobs, and to the writer.
    # Unwinding removes a half-written output.
    for request in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(request) == signal.SIG_DFL:
            signal.signal(request, lambda number, _: sys.exit(128 + number))
    status = main()
    gc.freeze()
    sys.exit(status)


def _start_arrow_without_pandas() -> None:
    """On first use Arrow imports pandas, only to learn whether it is there. That would add a fifth to a short run."""
    import pyarrow as pa

    class WithoutPandas:
        @staticmethod
        def find_spec(name: str, *_: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name=name)

    sys.meta_path.insert(0, WithoutPandas)
    pa.array([0])
    sys.meta_path.remove(WithoutPandas)
