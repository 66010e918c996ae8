"""Runs the model in this folder. It needs only onnxruntime, tokenizers and NumPy.

python bison.py < sources.txt      writes a row of JSON for each line
bison.load(folder).generate([...]) gives objects with text, finished, p_correct and error
"""

import functools
import io
import itertools
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import tokenizers

FORMAT_VERSION = 1
# A code is a token, plus FORM times its form. The form is its case (as it is, capitalised or
# upper), plus GLUED if no space stands before it.
FORM, GLUED = 2**24, 3
MANY_SLOTS, TAIL, SECOND_TRY_NGRAM, NO_BAN = 512, 8, 4, 2**30


class Generation(NamedTuple):
    text: str
    finished: bool = True  # false if the output reached its limit before the model ended it
    p_correct: float | None = None  # the chance that it is exactly right, if dev could tell
    error: str | None = None  # why there is no output


class Codec:
    """Any text as codes that read back exactly. What no token spells is written in bytes."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.settings, self.first_byte = settings, settings["first_byte"]
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.bytes_of_letter = {x: byte for byte, x in enumerate(settings["byte_letters"] or "")}
        self.units, self.of_unit = (
            re.compile(settings["unit"]),
            functools.lru_cache(2**16)(self._unit),
        )

    def encode(self, text: str) -> list[int]:
        units = self.units.finditer(f" {text}" if text else "")
        return [code for unit in units for code in self.of_unit(unit[0])]

    def decode(self, codes: Iterable[int]) -> str:
        return b"".join(map(self._bytes_of, codes)).decode(errors="replace").removeprefix(" ")

    def _bytes_of(self, code: int) -> bytes:
        form, token = divmod(code, FORM)
        if (phrase := token - self.settings["first_phrase"]) >= 0:
            return bytes(self.settings["phrases"][phrase])
        gap, byte = b" " * (form < GLUED), token - self.first_byte
        return gap + (bytes([byte]) if byte >= 0 else _cased(self._spelling(token), form % GLUED))

    def _spelling(self, token: int) -> bytes:
        piece = self.tokenizer.id_to_token(token) or ""
        if self.bytes_of_letter.keys() >= set(piece):
            return bytes(map(self.bytes_of_letter.__getitem__, piece)).removeprefix(b" ")
        bare = piece.removeprefix(self.settings["piece_mark"])
        return (bare or piece * (piece == "##")).encode()

    def _unit(self, unit: str) -> list[int]:
        if unit.isspace():
            return self._in_bytes(unit)
        word = unit.removeprefix(" ")
        cuts = [i for i in range(1, len(word)) if self._is_cut(word, i)]
        parts = (word[start:end] for start, end in itertools.pairwise([0, *cuts, len(word)]))
        first, *rest = (code for part in parts for code in self._word(part))
        return [first if word == unit else first - GLUED * FORM, *rest]

    def _is_cut(self, word: str, i: int) -> bool:
        changes_case = word[i].isupper() and (
            word[i - 1].islower() or word[i + 1 : i + 2].islower()
        )
        return bool(self.settings["in_letters"] or (self.settings["is_uncased"] and changes_case))

    def _word(self, word: str) -> list[int]:
        """Where the tokeniser's pieces do not spell it, it is taken apart until they do."""
        if codes := self._in_pieces(word):
            return codes
        has_piece = {letter: bool(self._in_pieces(letter)) for letter in set(word)}
        if not any(has_piece.values()):
            return self._in_bytes(word)
        runs, half = ["".join(x) for _, x in itertools.groupby(word, has_piece.get)], len(word) // 2
        return [
            x
            for part in (runs if runs[1:] else [word[:half], word[half:]])
            for x in self._word(part)
        ]

    def _in_pieces(self, word: str) -> list[int]:
        rest, codes = word.encode(), []
        for token in self._tokens(word):
            if piece := self._spelling(token):
                cases = [case for case in range(GLUED) if rest.startswith(_cased(piece, case))]
                if not cases or token in self.settings["barred"]:
                    return []
                codes.append(token + (GLUED + cases[0]) * FORM)
                rest = rest.removeprefix(_cased(piece, cases[0]))
        return [] if rest else codes

    def _tokens(self, word: str) -> list[int]:
        """A word's as after a space, and a symbol's as after a word."""

        def ids(text: str) -> list[int]:
            return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

        if word[0].isalnum():
            return ids(f" {word}" if self.bytes_of_letter else word)
        before, both = ids("a"), ids(f"a{word}")
        return both[len(before) :] if both[: len(before)] == before else ids(word)

    def _in_bytes(self, text: str) -> list[int]:
        return [self.first_byte + byte + GLUED * FORM for byte in text.encode()]


class Model:
    def __init__(self, folder: Path, threads: int | None) -> None:
        self.settings = json.loads((folder / "settings.json").read_bytes())
        if self.settings["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{folder} is of a newer format. Use the bison.py that came with it.")
        self.codec, options = Codec(folder, self.settings), onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or self.settings["threads"]
        # Packed weights suit many rows at once, and most products here have one.
        options.add_session_config_entry("session.disable_prepacking", "1")
        self.session = onnxruntime.InferenceSession(
            folder / "model.onnx", options, ["CPUExecutionProvider"]
        )

    def generate(self, sources: Iterable[str]) -> list[Generation]:
        if isinstance(sources, str):
            raise TypeError("sources must be a list of texts. Write [text] for a single one.")
        return list(map(self._generation, sources))

    def write(self, source: list[int]) -> tuple[list[int], float, bool]:
        """The codes for one piece, their log-probability, and whether the model ended them."""
        settings, most = self.settings, MANY_SLOTS
        framed = np.array([settings["start"], *source, settings["end"]], np.int64)

        def run(ban: int) -> tuple[list[int], float, bool]:
            limits = {"most": min(most, settings["slots"]), "no_repeat_ngram": ban}
            inputs = {name: np.array(value, np.int64) for name, value in limits.items()}
            codes, log_probs = self.session.run(None, {"source": framed, **inputs})
            finished = bool(codes[-1] == settings["end"])
            return codes[: len(codes) - finished].tolist(), float(log_probs.sum()), finished

        while not (output := run(NO_BAN))[2]:
            if _times(output[0][-TAIL:], output[0]) > max(_times(output[0][-TAIL:], source), 1):
                return second if (second := run(SECOND_TRY_NGRAM))[2] else output  # It loops.
            if most >= settings["slots"]:
                break
            most *= 2
        return output

    def _generation(self, source: str) -> Generation:
        settings, room, parts = self.settings, self.settings["source_tokens"], ["", source, ""]
        if not (source.strip() or settings["reads_blanks"]):
            return Generation("")
        is_long = len(source) > settings["split_above"] or len(self.codec.encode(source)) > room
        if settings["split_above"] and is_long and source.strip():
            parts = list(self._split(source))
        pieces = list(map(self.codec.encode, parts[1::2]))
        if max(map(len, pieces)) > room and not settings["cut"]:
            return Generation(
                "", False, error=f"The source has more than {room} tokens in one piece."
            )
        outputs = [
            self.write(x[-room:] if settings["cut"] == "start" else x[:room]) for x in pieces
        ]
        parts[1::2] = [self.codec.decode(codes) for codes, _, _ in outputs]
        text, finished = "".join(parts), all(output[2] for output in outputs)
        if settings["json_keys"] is not None and (fault := _fault(text, settings["json_keys"])):
            return Generation("", False, error=f"The model wrote no valid JSON: {fault}.")
        if not settings["calibration"]:
            return Generation(text, finished)
        chance = math.prod(_chance(score, *settings["calibration"]) for _, score, _ in outputs)
        return Generation(text, finished, chance * finished)

    def _split(self, text: str) -> Iterator[str]:
        """White space and pieces in turn. A piece is some lines or sentences."""
        start, stop, ends = len(text) - len(text.lstrip()), len(text.rstrip()), []
        abbreviation = re.compile(self.settings["abbreviation"])
        for gap in re.compile(self.settings["break"], re.VERBOSE).finditer(text, start, stop):
            before = (text, max(gap.start() - 5, 0), gap.start())
            if gap.end() < stop and not (gap[0] == " " and abbreviation.search(*before)):
                ends.append(gap.span())
        yield text[:start]
        for (end, after), (next_end, _) in itertools.pairwise([*ends, (stop, stop)]):
            if next_end - start > self.settings["piece_length"]:
                yield from (text[start:end], text[end:after])
                start = after
        yield from (text[start:stop], text[stop:])


def load(folder: str | Path = Path(__file__).parent, threads: int | None = None) -> Model:
    return Model(Path(folder), threads)


def _cased(piece: bytes, case: int) -> bytes:
    text = piece.decode(errors="surrogateescape")  # A piece may hold half a character.
    return (text, text[:1].upper() + text[1:], text.upper())[case].encode(errors="surrogateescape")


def _times(part: list[int], codes: list[int]) -> int:
    wanted, tokens = ([code % FORM for code in each] for each in (part, codes))
    return sum(tokens[start : start + TAIL] == wanted for start in range(len(tokens)))


def _chance(score: float, slope: float, bias: float) -> float:
    score = min(max(score, -30), -1e-4)
    return (1 + math.tanh((slope * (score - math.log(-math.expm1(score))) + bias) / 2)) / 2


def _fault(text: str, known_keys: list[str]) -> str | None:
    def checked(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a key stands twice")
        if unknown := [key for key, _ in pairs if known_keys and key not in known_keys]:
            raise ValueError(f"training never showed the key {unknown[0]!r}")
        return dict(pairs)

    try:  # `int` refuses NaN and Infinity, which are not JSON.
        value = json.loads(text, object_pairs_hook=checked, parse_constant=int)
    except (RecursionError, ValueError) as error:
        return str(error)
    return None if isinstance(value, (dict, list)) else "it is no object or list"


def main() -> int:
    model, status = load(), 0
    sources = io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig", errors="surrogateescape")
    for number, line in enumerate(sources, 1):
        if re.search("[\0\udc80-\udcff]", source := line.removesuffix("\n")):
            print(f"Line {number} is not UTF-8. Save the file in that encoding.", file=sys.stderr)
            return 2
        text, finished, p_correct, error = model.generate([source])[0]
        row = {"source": source, "output": text, "finished": finished, "p_correct": p_correct}
        if error:
            row, status = row | {"output": None, "error": error}, 2
        sys.stdout.buffer.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
        sys.stdout.buffer.flush()
    return status


if __name__ == "__main__":
    sys.exit(main())
