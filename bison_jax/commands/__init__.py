"""The commands: arguments in, results out, and a mistake as one message.

Each has a module with `add_arguments(parser)` and `run(arguments)`. Its `--help` needs no JAX.
"""

import argparse
import functools
import importlib
import io
import logging
import re
import signal
import sys
from collections.abc import Callable, Sequence

from bison_jax.errors import RunError, Stopped, UserError, is_out_of_memory
from bison_jax.runtime import VERSION, log

_log = logging.getLogger(__name__)
_MEMORY_ADVICE = "Lower --batch_size or --beams, or take a smaller file or model"
_NOT_ADDED = ("source", "target")
COMMANDS = {
    "train": "train a model, or resume a run, and score it",
    "generate": "write outputs for a text or a file",
    "evaluate": "score predictions, or a model, against a gold file",
    "analyze": "measure and draw where a model looks while it writes",
    "chat": "talk with a model in the terminal",
    "serve": "answer HTTP requests, and show a model in the browser",
    "export": "make a model run without JAX, or save a checkpoint as a model",
    "check": "test this machine's devices, and measure their speed",
    "reproduce": "run the paper's experiments, and print its tables",
    "plan": "compile for a TPU without having one, and see what fits",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="bison-jax", description="BiSon: BERT as a generator.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return run(parser.parse_args(argv[:1]).command, argv[1:])


def entry_point(name: str) -> Callable[..., int]:
    return functools.partial(run, name)


def run(name: str, argv: Sequence[str] | None = None) -> int:
    """One command's exit status."""
    command = importlib.import_module(f"{__name__}.{name}")
    parser = argparse.ArgumentParser(
        prog=f"bison-jax {name}",
        description=COMMANDS[name].capitalize() + ".",
        allow_abbrev=False,  # An abbreviation would break as soon as a flag is added.
    )
    command.add_arguments(parser)
    argv = sys.argv[1:] if argv is None else argv
    arguments, rest = parser.parse_known_args(_with_values_joined(argv))
    if rest and "overrides" not in arguments:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    given = [word.partition("=")[0] for word in argv]
    for flag in dict.fromkeys(given):
        # A later setting overrides an earlier one, but a later column does not add to it.
        is_setting = "." in flag and flag.rpartition(".")[2] not in _NOT_ADDED
        if flag.startswith("--") and given.count(flag) > 1 and not is_setting:
            parser.error(f"{flag} is given twice. Give it once; commas separate several values.")
    arguments.overrides = rest
    return _status_of(functools.partial(command.run, arguments))


def _with_values_joined(words: Sequence[str]) -> list[str]:
    """Else the value in `--config.KEY VALUE` would pass for the file to train on."""
    joined = list[str]()
    for word in words:
        if joined and re.fullmatch(r"--\w+\.[\w.]+", joined[-1]) and not word.startswith("--"):
            word = f"{joined.pop()}={word}"
        joined.append(word)
    return joined


@log.to_standard_error()
def _status_of(command: Callable[[], None]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale.
    try:
        command()
        sys.stdout.flush()
        return 0
    except (UserError, RunError) as error:
        _log.error("%s", error)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as stop:
        _log.info("Stopped. %s", stop)
        return 128 + (stop.signal_number if isinstance(stop, Stopped) else signal.SIGINT)
    except BrokenPipeError:
        log.discard(sys.stdout)  # The reader, say `head`, has had enough.
        return 141
    except OSError as error:  # a full disk or a folder that cannot be read, which it names
        _log.error("%s", error)
        return 2 if isinstance(error, PermissionError) else 1
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _log.error("The device ran out of memory. %s.", _MEMORY_ADVICE)
        return 1
