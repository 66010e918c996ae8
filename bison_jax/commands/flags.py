"""Declares the flags that several commands share, and parses their values."""

import argparse
import dataclasses
import typing
from collections.abc import Sequence
from typing import Any

from bison_jax.config import Config, Lists, override
from bison_jax.data.files import checked_text
from bison_jax.decoding.controls import CONTROLS
from bison_jax.errors import UserError
from bison_jax.settings import Settings


def add_config(parser: argparse.ArgumentParser, required: bool = True) -> None:
    """Adds --config, and lets the command take settings of the form --config.KEY=VALUE."""
    parser.add_argument(
        "--config",
        required=required,
        metavar="NAME",
        help="pairs, dd, sharc, demo and others, or a Python file",
    )
    parser.set_defaults(overrides=[])


def add_model(parser: "argparse._ActionsContainer", required: bool) -> None:
    parser.add_argument(
        "--model", required=required, metavar="DIR", help="a workdir, model folder or hub name"
    )


def add_strategy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strategy",
        metavar="NAME",
        help="such as right_to_left, lowest_entropy, one_step_greedy, confidence@0.99 or "
        "module:function",
    )


def add_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=positive_int, metavar="N", help="take the first N examples")


def add_batch_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch_size", type=positive_int, metavar="N", help="examples at work at once"
    )


def add_controls(parser: argparse.ArgumentParser, without: Sequence[str] = ()) -> None:
    """Adds a flag for each control of generation.

    The help lists them all in one closing paragraph, so that it fits a screen.
    """
    usages = []
    for name, control in CONTROLS.items():
        if name in without:
            continue
        flag = f"--{name}"
        value_type = control.metadata["kind"]
        if value_type is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=argparse.SUPPRESS)
        else:
            parser.add_argument(flag, type=value_type, help=argparse.SUPPRESS)
        usages.append(f"{flag} {control.metadata['shown']}".strip())
    parser.epilog = f"controls: {', '.join(usages)}"


def add_input_format(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say how to read --input."""
    parser.add_argument("--task", metavar="TASK", help="the input's: sharc, dailydialog or pairs")
    parser.add_argument(
        "--source", metavar="COLUMN", help="for pairs, the column, or several: subject,body"
    )
    add_encoding_and_sheet(parser)


def add_encoding_and_sheet(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="such as cp1252 (UTF-8, 16 or 32)")
    parser.add_argument("--sheet", metavar="NAME", help="of a workbook (the one that fits)")


def add_fields_and_lists(parser: argparse.ArgumentParser, hidden: bool = False) -> None:
    fields_help = argparse.SUPPRESS if hidden else "columns to write as one record, as in city,zip"
    lists_help = argparse.SUPPRESS if hidden else "a target list is one answer, or references"
    parser.add_argument("--fields", metavar="COLUMNS", help=fields_help)
    parser.add_argument("--lists", metavar="KIND", choices=typing.get_args(Lists), help=lists_help)


def add_description(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--about", metavar="TEXT", help="what the model does, for pages and card")
    parser.add_argument("--example", metavar="TEXT", help="a source that they offer to try")


def given_description(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns what the user gave of --about and --example. A blank text takes the old one away."""
    description = {}
    for name in ("about", "example"):
        text = getattr(arguments, name)
        if text is not None:
            description[name] = checked_text(text, f"--{name}") if text.strip() else None
    return description


def with_description(settings: Settings, arguments: argparse.Namespace) -> Settings:
    return dataclasses.replace(settings, **given_description(arguments))


def describe(config: Config, arguments: argparse.Namespace) -> None:
    """Puts --about and --example into the config, as they are: "none" is a text like any other."""
    for name, text in given_description(arguments).items():
        setattr(config.data, name, text)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def positive_ints(text: str) -> list[int]:
    """Parses a list such as "1,2,3"."""
    return [positive_int(part.strip()) for part in text.split(",")]


def given_controls(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the controls that the user gave, as keyword arguments of `Model.generate`."""
    return {
        name: value
        for name, value in vars(arguments).items()
        if name in CONTROLS and value is not None
    }


def refuse_unused(arguments: argparse.Namespace, names: Sequence[str], where: str) -> None:
    """Raises if one of these flags was given. `where` ends the message, as in "on --text"."""
    for name in names:
        if getattr(arguments, name) is not None:
            raise UserError(f"--{name} has no effect {where}. Drop it.")


def parse_overrides(words: Sequence[str]) -> list[tuple[str, str]]:
    """Turns each word such as --config.train.steps=3 into a pair ("config.train.steps", "3")."""
    overrides = []
    for word in words:
        flag, equals_sign, value = word.partition("=")
        if not (flag.startswith("--") and "." in flag):
            raise UserError(f"Unknown argument {word}. A setting is written --config.KEY=VALUE.")
        if not equals_sign:
            raise UserError(f"{flag} needs a value: {flag}=VALUE.")
        overrides.append((flag.removeprefix("--"), value))
    return overrides


def apply_overrides(config: Config, words: Sequence[str]) -> None:
    """Sets each --config.KEY=VALUE in the config, and then validates it."""
    from bison_jax.training.choosing.checks import validate  # It needs JAX.

    for flag, value in parse_overrides(words):
        if not flag.startswith("config."):
            raise UserError(f"Unknown argument --{flag}. Did you mean --config.{flag}?")
        override(config, flag.removeprefix("config."), value)
    validate(config)
