"""Runs the model in this folder. It needs Python 3.10 or later, and requirements.txt.

python bison.py < sources.txt      writes a row of JSON for each line
bison.load(folder).generate([...]) gives objects with text, finished, truncated, p_correct,
                                   unfamiliar, error and, for a record, value and p_fields

In an exported folder, this file holds its own copy of the modules of bison_jax that it uses.
"""

import io
import json
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import tokenizers

from bison_jax.inference.chances import Confidence
from bison_jax.records.assembling import entries_of, record_text
from bison_jax.records.field_scores import scores_by_key
from bison_jax.records.schema import Schema
from bison_jax.records.values import python_value
from bison_jax.text.caution import Caution, undo_doubtful_edits
from bison_jax.text.codes import token_of
from bison_jax.text.forms import Forms
from bison_jax.text.splitting import Splitting, split_source
from bison_jax.text.strict_json import fault

FORMAT_VERSION = 2

_FIRST_TRY_SLOTS = 512  # They are doubled until the output ends, loops, or has the model's limit.
_LOOP_TAIL_TOKENS = 8  # An output loops if this many of its last tokens repeat.
_SECOND_TRY_NGRAM = 4  # After a loop, no n-gram of this size may occur twice.
_NO_NGRAM_BAN = 2**30  # No output has an n-gram of this size.
# Python reads a byte that is not UTF-8 as a lone surrogate. A NUL is a sign of UTF-16.
_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_LINE_BREAK = re.compile(r"\r\n|[\r\n]")
_INVALID_JSON = "The model wrote no valid JSON for this source. Try other words."
_ERROR_STATUS = 2
_ALL_THREADS = 0  # as ONNX Runtime takes it


class Generation(NamedTuple):
    text: str
    finished: bool = True  # false if the output reached its limit before the model ended it
    p_correct: float | None = None  # the chance that it is exactly right, if that is known
    error: str | None = None  # why there is no output
    truncated: bool = False  # true if the source was cut
    value: Any = None  # the text parsed, if it is a record
    unfamiliar: bool = False  # true if the source is unlike those of training
    p_fields: dict[str, float] | None = None  # the chance that each field of a record is right


class PieceOutput(NamedTuple):
    codes: list[int]  # without the closing token
    log_probs: list[float]  # with the closing token's
    finished: bool
    is_unfamiliar: bool

    @property
    def score(self) -> float:
        return sum(self.log_probs)


class ExportedTokenizer:
    """Gives `Forms` what it needs of a tokeniser, from the folder's two JSON files."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self._backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._word_marker: str = settings["piece_mark"]  # WordPiece's "##", or SentencePiece's "▁"
        # A byte-level vocabulary writes each byte as a visible letter. Others have no such table.
        byte_letters = settings["byte_letters"] or ""
        self._byte_of_letter = {letter: byte for byte, letter in enumerate(byte_letters)}
        self.first_mark: int = settings["first_byte"]
        self.first_phrase: int = settings["first_phrase"]
        self.phrases: Sequence[bytes] = [bytes(phrase) for phrase in settings["phrases"]]
        self.special: list[int] = settings["barred"][:-1]
        self.unknown: int | None = settings["barred"][-1]
        self.is_uncased: bool = settings["is_uncased"]

    def encode_word(self, word: str) -> list[int]:
        return self._encode(f" {word}" if self._byte_of_letter else word)

    def encode_after_word(self, text: str) -> list[int]:
        prefix = self._encode("a")
        joined = self._encode(f"a{text}")
        if joined[: len(prefix)] == prefix:
            return joined[len(prefix) :]
        return self._encode(text)

    def spelling(self, token: int) -> bytes:
        entry = self._backend.id_to_token(token) or ""
        if set(entry) <= self._byte_of_letter.keys():
            utf8 = bytes(self._byte_of_letter[letter] for letter in entry)
            return utf8.removeprefix(b" ")
        if entry == "##":  # With nothing after it, it is text.
            return b"##"
        return entry.removeprefix(self._word_marker).encode()

    def _encode(self, text: str) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)


class Model:
    """An exported model writes greedily, one source at a time. Get one from `load`."""

    def __init__(self, folder: Path, threads: int | None) -> None:
        self.settings = json.loads((folder / "settings.json").read_bytes())
        if self.settings["format_version"] != FORMAT_VERSION:
            raise ValueError(f"{folder} is of another format. Use the bison.py that came with it.")
        tokenizer = ExportedTokenizer(folder, self.settings)
        unit_pattern = self.settings["patterns"]["unit"]
        self.codec = Forms(tokenizer, bool(self.settings["in_letters"]), unit_pattern)
        records = self.settings["records"]
        self.schema = Schema.from_json(records) if records else None
        self.confidence = Confidence.from_json(self.settings["confidence"])

        options = onnxruntime.SessionOptions()
        is_narrow = self.settings["is_narrow"]
        options.intra_op_num_threads = threads or (1 if is_narrow else _ALL_THREADS)
        if is_narrow:  # Packing its small weights makes a product slower.
            options.add_session_config_entry("session.disable_prepacking", "1")
        self.session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, ["CPUExecutionProvider"]
        )

    def generate(self, sources: Iterable[str]) -> list[Generation]:
        """Returns one generation for each source, in order."""
        if isinstance(sources, str):
            raise TypeError("sources must be a list of texts. Write [text] for a single one.")
        return [self._generate_one(source) for source in sources]

    def write(self, piece: list[int]) -> PieceOutput:
        """Returns the output for the codes of one piece. If it loops, there is a second try."""
        slots = _FIRST_TRY_SLOTS
        while True:
            output = self._run_graph(piece, slots, _NO_NGRAM_BAN)
            if output.finished:
                return output
            if _is_looping(output.codes, piece):
                second_try = self._run_graph(piece, slots, _SECOND_TRY_NGRAM)
                return second_try if second_try.finished else output
            if slots >= self.settings["slots"]:
                return output
            slots *= 2

    def _run_graph(self, piece: list[int], slots: int, no_repeat_ngram: int) -> PieceOutput:
        start_token = self.settings["start"]
        end_token = self.settings["end"]
        inputs = {
            "source": np.array([start_token, *piece, end_token], np.int64),
            "most": np.array(min(slots, self.settings["slots"]), np.int64),
            "no_repeat_ngram": np.array(no_repeat_ngram, np.int64),
        }
        codes, log_probs, *source_mean = self.session.run(None, inputs)
        familiarity = self.confidence.familiarity
        is_unfamiliar = bool(familiarity and familiarity.is_unfamiliar(*source_mean))
        finished = bool(codes[-1] == end_token)
        if finished:
            codes = codes[:-1]
        return PieceOutput(codes.tolist(), log_probs.tolist(), finished, is_unfamiliar)

    def _generate_one(self, source: str) -> Generation:
        if not isinstance(source, str):
            raise TypeError("Each source must be a text.")
        if not source.strip() and not self.settings["reads_blanks"]:
            return Generation("")
        if surrogate := _LONE_SURROGATE.search(source):
            line = _line_after(source[: surrogate.start()])
            return _failure(f"Line {line} of the source has half of a character. Remove it.")

        # 1. Split and encode the source. The parts are gaps and pieces in turn.
        parts = split_source(source, Splitting(**self.settings["splitting"]), self._fits)
        pieces = [self.codec.encode(text) for text in parts[1::2]]
        max_tokens = self.settings["source_tokens"]
        too_long = [index for index, piece in enumerate(pieces) if len(piece) > max_tokens]
        if too_long and not self.settings["cut"]:
            line = _line_after("".join(parts[: 2 * too_long[0] + 1]))
            return _failure(
                f"The text from line {line} of the source is too long: this model reads "
                f"{max_tokens} tokens (words or parts of words) at once. Shorten it."
            )

        # 2. Put each piece's output in its place.
        pieces = [self._cut_to_fit(piece) for piece in pieces]
        outputs = [self.write(piece) for piece in pieces]
        parts[1::2] = map(self._text_of, pieces, outputs)
        text = "".join(parts)

        # 3. Check the whole.
        json_keys = self.settings["json_keys"]
        if json_keys is not None and not self.schema and fault(text, json_keys):
            return _failure(_INVALID_JSON)
        finished = all(output.finished for output in outputs)
        value = None if json_keys is None else python_value(text)
        unfamiliar = any(output.is_unfamiliar for output in outputs)
        scores = [output.score for output in outputs]
        p_correct = self.confidence.p_correct(scores, finished and not unfamiliar)
        p_fields = self.confidence.p_fields(self._field_scores(value, outputs), p_correct)
        return Generation(
            text, finished, p_correct, None, bool(too_long), value, unfamiliar, p_fields
        )

    def _fits(self, text: str) -> bool:
        max_tokens: int = self.settings["source_tokens"]
        return len(self.codec.encode(text)) <= max_tokens

    def _text_of(self, piece: list[int], output: PieceOutput) -> str:
        codes = output.codes
        if self.schema:
            first_token = self.settings["first_phrase"]
            entries = entries_of(codes, first_token, self.schema, self.codec.decode)
            return record_text(entries, self.schema)
        if output.finished:
            caution = Caution(**self.settings["caution"])
            codes, _ = undo_doubtful_edits(
                piece, codes, output.log_probs, self.codec.bytes_of, caution
            )
        return self.codec.decode(codes)

    def _cut_to_fit(self, piece: list[int]) -> list[int]:
        max_tokens = self.settings["source_tokens"]
        if self.settings["cut"] == "start":
            return piece[-max_tokens:]
        return piece[:max_tokens]

    def _field_scores(self, value: Any, outputs: list[PieceOutput]) -> dict[str, float] | None:
        if not (self.schema and isinstance(value, dict)):
            return None
        (output,) = outputs
        log_probs = output.log_probs if output.finished else [*output.log_probs, 0.0]
        first_token = self.settings["first_phrase"]
        return scores_by_key(
            value, output.codes, log_probs, first_token, self.schema, self.codec.decode
        )


def load(folder: str | Path = Path(__file__).parent, threads: int | None = None) -> Model:
    """Opens an exported folder, by default the one that this file is in."""
    return Model(Path(folder), threads)


def _failure(error: str) -> Generation:
    return Generation("", finished=False, error=error)


def _line_after(text: str) -> int:
    """Returns the number of the line on which the text after this one starts."""
    return len(_LINE_BREAK.split(text))


def _is_looping(output_codes: list[int], source_codes: list[int]) -> bool:
    """Returns whether the output's last tokens recur in it, and more often than in the source."""
    output = [token_of(code) for code in output_codes]
    source = [token_of(code) for code in source_codes]
    tail = output[-_LOOP_TAIL_TOKENS:]
    return _count_tail(tail, output) > max(_count_tail(tail, source), 1)


def _count_tail(tail: list[int], tokens: list[int]) -> int:
    windows = (tokens[start : start + _LOOP_TAIL_TOKENS] for start in range(len(tokens)))
    return sum(window == tail for window in windows)


def _as_row(source: str, generation: Generation) -> dict[str, Any]:
    row = {
        "source": source,
        "output": generation.text,
        "finished": generation.finished,
        "truncated": generation.truncated,
        "p_correct": generation.p_correct,
        "unfamiliar": generation.unfamiliar,
    }
    if generation.error:
        row["output"] = None
        row["error"] = generation.error
    if generation.value is not None:
        row["value"] = generation.value
    if generation.p_fields is not None:
        row["p_fields"] = generation.p_fields
    return row


def main() -> int:
    """Answers each line of the standard input with a row of JSON. Returns the exit status."""
    model = load()
    status = 0
    lines = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", errors="surrogateescape")
    for number, line in enumerate(lines, 1):
        source = line.removesuffix("\n")
        if _NOT_UTF8.search(source):
            print(f"Line {number} is not UTF-8. Save the file in that encoding.", file=sys.stderr)
            return _ERROR_STATUS
        [generation] = model.generate([source])
        if generation.error:
            status = _ERROR_STATUS
        row = json.dumps(_as_row(source, generation), ensure_ascii=False)
        sys.stdout.buffer.write(row.encode() + b"\n")
        sys.stdout.buffer.flush()
    return status


if __name__ == "__main__":
    sys.exit(main())
