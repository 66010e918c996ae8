"""The `label` command chooses texts, and writes a sheet for a person or asks a teacher."""

import argparse
import asyncio
import logging
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from bison_jax.commands import flags, input_files, output_file, output_table, teaching
from bison_jax.data import columns, pairs
from bison_jax.data.examples import Example, references
from bison_jax.errors import UserError

if TYPE_CHECKING:
    from bison_jax.inference.saved_model import SavedModel

_log = logging.getLogger(__name__)

_USUAL_COUNT = 100  # for a person
_SHEET_ENDINGS = (".xlsx", ".csv", ".tsv")
_SECONDS_FOR_AN_ANSWER = 120
_RETRIES = 6  # The client waits longer each time, or as long as the server asks it to.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s --model DIR --input FILE --output todo.xlsx [--count N]\n"
        "       %(prog)s --input FILE --output FILE.jsonl --teacher URL --teacher_model NAME [...]"
    )
    parser.epilog = "A teacher's key is read from BISON_TEACHER_KEY."
    add = parser.add_argument
    add("--input", required=True, metavar="FILE", help="texts without labels")
    add("--output", required=True, metavar="FILE", help="a sheet, or a teacher's .jsonl")
    flags.add_model(parser, required=False)
    add("--count", type=flags.positive_int, metavar="N", help="texts (100; for a teacher, all)")
    add("--teacher", metavar="URL", help="the base URL of a server with OpenAI's chat route")
    add("--teacher_model", metavar="NAME", help="the model to ask there")
    add("--about", metavar="TEXT", help="the task, as the teacher is told it")
    add("--examples", metavar="FILE", help="labelled pairs (the rows of --model's workdir)")
    add("--source", metavar="COLUMN", help="of --input and --examples (the model's)")
    add("--target", metavar="COLUMN", help="of --examples (the model's)")
    flags.add_fields_and_lists(parser, hidden=True)
    flags.add_encoding_and_sheet(parser)


def run(arguments: argparse.Namespace) -> None:
    if arguments.examples is None:
        flags.refuse_unused(arguments, ("target", "fields", "lists"), "without --examples")
    input_files.refuse_overwriting(arguments.output, [arguments.input, arguments.examples])
    if arguments.teacher is None:
        _write_sheet(arguments)
    else:
        _ask_teacher(arguments)


def _write_sheet(arguments: argparse.Namespace) -> None:
    flags.refuse_unused(arguments, ("teacher_model", "about"), "without --teacher")
    if arguments.model is None:
        raise UserError("Give --model for a sheet of its answers, or --teacher for a teacher's.")
    path = Path(arguments.output).expanduser()
    if path.suffix.lower() not in _SHEET_ENDINGS:
        raise UserError(f"A sheet's --output must end in one of {', '.join(_SHEET_ENDINGS)}.")
    if path.exists():
        raise UserError(f"{path} exists, and may hold somebody's work. Choose another --output.")

    from bison_jax.codec import RecordCodec
    from bison_jax.labelling import choosing, sheet

    saved = _find_model(arguments)
    assert saved
    labelled = _labelled_pairs(arguments, saved)
    texts = _new_texts(arguments, saved, labelled)
    table = b""
    with output_file.open_output(arguments.output, lambda: table):
        model = saved.load()
        sources = [row.source for row in labelled]
        chosen = choosing.choose(model, texts, sources, arguments.count or _USUAL_COUNT)
        if not chosen:
            raise UserError(f"{arguments.input} has no text that is left to label.")
        codec = model.codec
        has_key_order = not isinstance(codec, RecordCodec) or codec.schema.has_key_order
        keys = output_table.field_names(model)
        header, rows = sheet.table(chosen, references(labelled), keys, has_key_order)
        table = output_table.to_bytes(path.suffix.lower(), header, rows)
    _log.info(
        f"{path} has {len(chosen):,} texts, the most useful first. Mend the model's answers, and "
        f"put an x under {columns.CHECKED!r} in each row that you have read. Then run:\n"
        f"  {_training_command(arguments)}"
    )


def _ask_teacher(arguments: argparse.Namespace) -> None:
    from bison_jax.labelling import answers_file, asking, choosing
    from bison_jax.labelling.prompt import Prompt
    from bison_jax.labelling.teacher import Address, Teacher

    # 1. Tell the teacher of the task.
    address = Address.checked(arguments.teacher, arguments.teacher_model, "--teacher")
    saved = _find_model(arguments)
    labelled = _labelled_pairs(arguments, saved)
    about = arguments.about or (saved.settings.about if saved else None)
    if not (about or labelled):
        raise UserError("The teacher would not know the task. Give --about or --examples.")
    outline = teaching.outline_of_model(saved.without_weights()) if saved else None
    teacher = Teacher(address, Prompt(about, labelled, outline), _SECONDS_FOR_AN_ANSWER, _RETRIES)

    with answers_file.opened(arguments.output, "--output") as answers:
        # 2. What an earlier run has asked counts toward --count, and is not asked again.
        unused = asking.unused_answers(answers)
        asked = [*answers.rows, *sorted(asking.answered_by(address.model, unused))]
        new = _new_texts(arguments, saved, labelled)
        texts = choosing.new_texts(new, asked)
        asked_count = len(new) - len(texts)
        count = (arguments.count or len(new)) - asked_count
        if asked_count:
            _log.info(f"{asked_count:,} of them were asked before, and are not sent again.")
        if count <= 0 or not texts:
            _log.info("Nothing is left to ask.")
            return

        # 3. Choose among the others, and ask.
        if count < len(texts) and saved:
            sources = [*(row.source for row in labelled), *asked]
            texts = [each.source for each in choosing.choose(saved.load(), texts, sources, count)]
        elif count < len(texts):
            texts = choosing.sample(texts, count)
        asyncio.run(asking.label(teacher, texts, answers, unused))
    _log.info("To train on them, run:\n  %s", _training_command(arguments))


def _find_model(arguments: argparse.Namespace) -> "SavedModel | None":
    if arguments.model is None:
        return None
    from bison_jax.inference.saved_model import find_model

    saved = find_model(arguments.model)
    if not input_files.task_named(saved.settings.task).is_of_pairs:
        raise UserError(f"{arguments.model} is no model of pairs, so no rows can be added to it.")
    return saved


def _labelled_pairs(arguments: argparse.Namespace, saved: "SavedModel | None") -> list[Example]:
    labelled = teaching.kept_pairs(arguments.model) if saved else []
    if arguments.examples:
        request = input_files.request_for_pairs(arguments, saved.settings if saved else None)
        labelled += teaching.read_pairs(arguments.examples, request)
    if saved and not labelled:
        _log.warning(
            f"{arguments.model} keeps no rows, so a text that it was trained on may be chosen. To "
            "prevent that, name its workdir, or give its pairs as --examples."
        )
    return labelled


def _new_texts(
    arguments: argparse.Namespace, saved: "SavedModel | None", labelled: list[Example]
) -> list[str]:
    from bison_jax.labelling import choosing

    request = input_files.request_from_flags(arguments, saved.settings if saved else None, None)
    texts = [row.source for row in pairs.read(arguments.input, request)]
    if not texts:
        raise UserError(f"{arguments.input} has no examples. Check the file.")
    new = choosing.new_texts(texts, (row.source for row in labelled))
    _log.info(
        f"{arguments.input} has {len(texts):,} texts. {len(new):,} are neither blank, repeated "
        "nor labelled already."
    )
    return new


def _training_command(arguments: argparse.Namespace) -> str:
    words = ["bison-jax", "train", arguments.output]
    if arguments.model:
        words += ["--update", teaching.workdir_of(arguments.model)]
    return shlex.join(words)
