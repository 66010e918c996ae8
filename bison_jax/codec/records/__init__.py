"""This codec writes a JSON object or list as a run of fields: a token each, and then its text."""

import contextlib
import functools
import hashlib
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from etils import epath

from bison_jax.codec.formed import FormedCodec
from bison_jax.codec.records import token_classes
from bison_jax.codec.records.copying import Copying, Location, learn_copying, locate
from bison_jax.codec.records.grammar import Grammar
from bison_jax.data.examples import Example
from bison_jax.errors import UserError
from bison_jax.records import assembling, taking_apart
from bison_jax.records.learning import PLAIN_FIELD, Row, learn_schema
from bison_jax.records.schema import ANY_KEY, ITEM, KINDS_WITH_TEXT, TEXT, Entry, Field, Schema
from bison_jax.records.values import parse_record
from bison_jax.runtime import storage
from bison_jax.settings import Settings
from bison_jax.text import privacy
from bison_jax.text.words import Word

_FILE = "records.json"
_ROWS_FOR_A_PROFILE = 2000
_ROWS_FOR_COPYING = 20_000
_WORD = re.compile(r"[^\W_]+")
_SHOWN_STEPS: dict[str | int, str] = {ITEM: "[]", ANY_KEY: "*"}


@dataclass(frozen=True)
class RecordCodec(FormedCodec):
    """The fields' tokens stand where phrases would, and start from their words as those do."""

    schema: Schema = field(default_factory=Schema)
    copying: tuple[Copying, ...] = ()  # for each field

    @staticmethod
    def suits(settings: Settings) -> bool:
        return bool(settings.records)

    # Encoding and decoding.

    def encode_target(self, source: str, target: str) -> list[int]:
        parts = self._parts_of(target)
        entries = list(taking_apart.entries_in(parts))
        if self.schema.has_key_order and len(entries) > 1:
            entries = taking_apart.in_order(parts, iter(self._places(source, entries)))
        codes = []
        for entry in entries:
            codes.append(self.tokenizer.first_phrase + self._index_of[entry.field])
            codes += self.forms.encode(entry.text)
        return codes

    def text_of(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word]) -> str:
        first_token = self.tokenizer.first_phrase
        entries = assembling.entries_of(token_ids, first_token, self.schema, self.forms.decode)
        return assembling.record_text(entries, self.schema)

    def clipped(self, text: str, is_target: bool = False) -> str:
        return text if is_target else super().clipped(text)  # A part of a record does not parse.

    @property
    def json_keys(self) -> tuple[str, ...]:
        return tuple(key for key in self.schema.shape(()).keys if isinstance(key, str))

    @property
    def field_tokens(self) -> range:
        return range(self.tokenizer.first_phrase, self.size)

    @functools.cached_property
    def grammar(self) -> Grammar:
        described = json.dumps(self._as_json()).encode()
        identity = hashlib.sha256(described + self._classes.tobytes()).digest()
        first_token = self.tokenizer.first_phrase
        return Grammar(
            first_token, self.special.sep, identity, self.schema, self.copying, self._classes
        )

    def _parts_of(self, target: str) -> list[taking_apart.Part]:
        """Takes a target apart. One that the schema has no fields for counts as plain text."""
        record = parse_record(target)
        if record is not None:
            parts = taking_apart.take_apart(record, self.schema, self._index_of.__contains__)
            if all(entry.field in self._index_of for entry in taking_apart.entries_in(parts)):
                return parts
        return [Entry(PLAIN_FIELD, target)]

    def _places(self, source: str, entries: list[Entry]) -> list[int]:
        """Returns the places that sort copied values as in the source, so the cursor moves on."""
        is_tagged = [self.copying[self._index_of[entry.field]].is_tagged for entry in entries]
        texts = [
            entry.text if tagged else "" for entry, tagged in zip(entries, is_tagged, strict=True)
        ]
        places = []
        latest = 0
        for index, (_, location) in enumerate(self._located(source, texts)):
            if is_tagged[index]:
                # A value that is not there follows the one that it follows in the record.
                latest = latest if location.start is None else location.start
                places.append(latest)
            elif entries[index].field.kind in KINDS_WITH_TEXT:
                places.append(taking_apart.LAST)
            else:
                places.append(taking_apart.FIRST)
        return places

    def _located(self, source: str, texts: list[str]) -> list[tuple[list[int], Location]]:
        values = [self.forms.encode(text) for text in texts]
        locations = locate(self.forms.encode(self.clipped(source)), values, self._classes)
        return list(zip(values, locations, strict=True))

    @functools.cached_property
    def _index_of(self) -> dict[Field, int]:
        return {each: index for index, each in enumerate(self.schema.fields)}

    @functools.cached_property
    def _classes(self) -> np.ndarray:
        return token_classes.classes_of(self.tokenizer)

    # Learning, saving and restoring.

    def fit(self, rows: Sequence[Example]) -> Self:
        sample = _spread(rows, _ROWS_FOR_A_PROFILE)
        return self.fit_to_all(sample, np.arange(len(sample)))

    def fit_to_all(self, rows: Sequence[Example], source_numbers: np.ndarray) -> Self:
        numbered = zip(rows, source_numbers.tolist(), strict=True)
        to_learn = [Row(row.source, row.target or "", number) for row, number in numbered]
        schema = learn_schema(to_learn, privacy.MIN_SOURCES_TO_SAVE, parent=self.schema)
        codec = self._with_schema(schema, copying=())

        found: dict[Field, list[tuple[list[int], Location]]] = {each: [] for each in schema.fields}
        for row in _spread(rows, _ROWS_FOR_COPYING):
            entries = list(taking_apart.entries_in(codec._parts_of(row.target or "")))
            located = codec._located(row.source, [entry.text for entry in entries])
            for entry, value in zip(entries, located, strict=True):
                found[entry.field].append(value)
        copying = []
        for index, each in enumerate(schema.fields):
            if each == PLAIN_FIELD:  # Tags do plain text harm.
                copying.append(Copying())
            elif not found[each] and index < len(self.copying):
                copying.append(self.copying[index])
            else:
                copying.append(learn_copying(found[each], codec._classes))
        return replace(codec, copying=tuple(copying))

    def save(self, folder: epath.Path) -> None:
        storage.write_text(folder / _FILE, json.dumps(self._as_json()))

    def restored(self, folder: epath.Path) -> Self:
        saved = storage.read_json(folder / _FILE)
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
            copying = tuple(Copying(**members) for members in saved["copying"])
            codec = self._with_schema(Schema.from_json(saved["schema"]), copying)
            if codec.size == self.size and len(copying) == len(codec.schema.fields):
                return codec
        raise UserError(f"{folder / _FILE} is damaged. Restore the file.")

    def _as_json(self) -> dict[str, Any]:
        return {"schema": self.schema.as_json(), "copying": [x._asdict() for x in self.copying]}

    def _with_schema(self, schema: Schema, copying: tuple[Copying, ...]) -> Self:
        labels = [_label(each).encode() for each in schema.fields]
        tokenizer = self.tokenizer.with_marks(self.tokenizer.first_mark, labels)
        return replace(
            self,
            schema=schema,
            copying=copying,
            tokenizer=tokenizer,
            size=tokenizer.first_phrase + len(labels),
            phrases=tuple(tuple(self.forms.encode(_words(each))) for each in schema.fields),
        )


def _spread(rows: Sequence[Example], max_rows: int) -> Sequence[Example]:
    return rows[:: math.ceil(len(rows) / max_rows)]


def _label(each: Field) -> str:
    """Returns a field's token for a person to read, such as <stops.[].city> or <paid=true>."""
    name = ".".join(_SHOWN_STEPS.get(step, str(step)) for step in each.path)
    if each.constant is not None:
        return f"<{name}={each.constant}>"
    return f"<{name}>" if each.kind == TEXT else f"<{name}:{each.kind}>"


def _words(each: Field) -> str:
    """Returns the words from which a field's embedding starts: its key's, and its label's."""
    keys = [step for step in each.path if isinstance(step, str)]
    words = _WORD.findall(" ".join([*keys[-1:], each.constant or ""]))
    if each.kind != TEXT and each.constant is None:
        words.append(each.kind)
    return " ".join(words) or each.kind
