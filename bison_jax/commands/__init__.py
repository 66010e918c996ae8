"""The commands parse their arguments, print their results, and report a mistake in one message.

Each command has a module with `add_arguments(parser)` and `run(arguments)`. `--help` must not
wait for JAX, so those modules import whatever needs it inside their functions.
"""

import argparse
import functools
import importlib
import io
import logging
import re
import signal
import sys
from collections import Counter
from collections.abc import Callable, Sequence

from bison_jax.errors import RunError, Stopped, UserError, is_out_of_memory
from bison_jax.runtime import VERSION, log

_log = logging.getLogger(__name__)

COMMANDS = {
    "train": "train a model, or resume a run, and score it",
    "generate": "write outputs for a text or a file",
    "evaluate": "score predictions, or a model, against a gold file",
    "label": "choose texts to label, for a person or for a larger model",
    "compare": "train a bidirectional and a left-to-right model alike, and score both",
    "analyze": "measure and draw where a model looks while it writes",
    "chat": "talk with a model in the terminal",
    "serve": "answer HTTP requests, and show a model in the browser",
    "export": "make a model run without JAX, or save a checkpoint as a model",
    "check": "test this machine's devices, and measure their speed",
    "reproduce": "run the paper's experiments, and print its tables",
    "plan": "compile for a TPU without having one, and see what fits",
}

_EXIT_SUCCESS = 0
_EXIT_FAILURE = 1
_EXIT_USER_ERROR = 2
_EXIT_SIGNAL_BASE = 128  # A shell reports an end by signal N as 128 + N.
_EXIT_BROKEN_PIPE = 141  # SIGPIPE is signal 13.

_SETTING_FLAG = re.compile(r"--\w+\.[\w.]+")  # such as --config.train.steps
_COLUMN_KEYS = ("source", "target")
_MEMORY_ADVICE = "Lower --batch_size or --beams, or take a smaller file or model"


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that the first argument names, and returns its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    parser = argparse.ArgumentParser(prog="bison-jax", description="BiSon: BERT as a generator.")
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command_name = parser.parse_args(argv[:1]).command
    return run(command_name, argv[1:])


def entry_point(name: str) -> Callable[..., int]:
    """Returns a `main` function for one command."""
    return functools.partial(run, name)


def run(name: str, argv: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    if argv is None:
        argv = sys.argv[1:]
    command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(
        prog=f"bison-jax {name}",
        description=COMMANDS[name].capitalize() + ".",
        allow_abbrev=False,  # An abbreviation would break as soon as a flag is added.
    )
    command.add_arguments(parser)
    arguments = _parse_arguments(parser, argv)
    return _run_reporting_errors(functools.partial(command.run, arguments))


def _parse_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """Parses the flags, and collects the words that the parser does not know in `overrides`.

    Those are settings such as `--config.train.steps=3`. A command says that it takes settings
    by giving `overrides` a default.
    """
    arguments, unknown_words = parser.parse_known_args(_join_settings_with_values(argv))
    if unknown_words and "overrides" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(unknown_words)}")
    _refuse_repeated_flags(parser, argv)
    arguments.overrides = unknown_words
    return arguments


def _join_settings_with_values(words: Sequence[str]) -> list[str]:
    """Turns `--config.KEY VALUE` into `--config.KEY=VALUE`.

    Otherwise the parser would take the value for the file to train on.
    """
    joined: list[str] = []
    for word in words:
        if joined and _SETTING_FLAG.fullmatch(joined[-1]) and not word.startswith("--"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _refuse_repeated_flags(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    counts = Counter(word.partition("=")[0] for word in argv)
    for flag, count in counts.items():
        # A setting may be repeated, and the later one wins. A setting that names a column may
        # not, since the user would expect the later column to be added to the earlier one.
        may_repeat = "." in flag and flag.rpartition(".")[2] not in _COLUMN_KEYS
        if flag.startswith("--") and count > 1 and not may_repeat:
            parser.error(f"{flag} is given twice. Give it once; commas separate several values.")


@log.to_standard_error()
def _run_reporting_errors(command: Callable[[], None]) -> int:
    """Returns the command's exit status. An expected error is logged without a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale.
    try:
        command()
        sys.stdout.flush()
        return _EXIT_SUCCESS
    except (UserError, PermissionError) as error:
        _log.error("%s", error)
        return _EXIT_USER_ERROR
    except BrokenPipeError:
        log.discard(sys.stdout)  # The reader, say `head`, has had enough.
        return _EXIT_BROKEN_PIPE
    except (RunError, OSError) as error:  # An OSError, such as a full disk, names its cause.
        _log.error("%s", error)
        return _EXIT_FAILURE
    except KeyboardInterrupt as stop:
        _log.info("Stopped. %s", stop)
        signal_number = stop.signal_number if isinstance(stop, Stopped) else signal.SIGINT
        return _EXIT_SIGNAL_BASE + signal_number
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _log.error("The device ran out of memory. %s.", _MEMORY_ADVICE)
        return _EXIT_FAILURE
