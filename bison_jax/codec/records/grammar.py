"""A grammar holds, as arrays, all that the network needs to know of a model's records."""

import functools
from dataclasses import dataclass, field

import numpy as np

from bison_jax.codec.records.copying import Copying
from bison_jax.codec.records.token_classes import NO_NUMBER
from bison_jax.records.schema import NUMBER, Field, Schema
from bison_jax.records.structure import Structure, is_within, structure_of


@dataclass(frozen=True)
class Grammar:
    """There are F fields. An array of F + 1 has a last entry for the start, before any field."""

    first_token: int  # that of the first field
    end_token: int
    identity: bytes  # Compiled programs are looked up by this, in place of the rest.
    schema: Schema = field(compare=False)
    copying: tuple[Copying, ...] = field(compare=False)  # for each field
    classes: np.ndarray = field(compare=False)  # as token_classes.py gives them

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.schema.fields

    @functools.cached_property
    def structure(self) -> Structure:
        return structure_of(self.schema)

    def has_kind(self, *kinds: str) -> np.ndarray:
        """Returns [F + 1] booleans that mark the fields of these kinds."""
        return np.array([*(each.kind in kinds for each in self.fields), False])

    @functools.cached_property
    def copying_arrays(self) -> Copying:
        """Each member of this is an array [F + 1]."""
        columns = zip(*self.copying, Copying(), strict=True)
        return Copying._make(np.array(column) for column in columns)

    @functools.cached_property
    def may_leave_number(self) -> np.ndarray:
        """Returns [F + 1, states], true where a text may leave the source within a number."""
        states = np.arange(NO_NUMBER + 1)
        bits = np.asarray(self.copying_arrays.number_breaks)
        is_shown = (bits[:, None] >> states) & 1 == 1
        return is_shown | ~self.has_kind(NUMBER)[:, None]

    @functools.cached_property
    def tagged(self) -> np.ndarray:
        """Lists the fields that have a tag. The tag 0 is none, so that of the first is 1."""
        return np.flatnonzero(self.copying_arrays.is_tagged)

    @functools.cached_property
    def tag_of_field(self) -> np.ndarray:
        tags = np.zeros(len(self.fields) + 1, np.int32)
        tags[self.tagged] = range(1, len(self.tagged) + 1)
        return tags

    @functools.cached_property
    def announced_tags(self) -> np.ndarray:
        """Returns [tags, F], true where a text with that tag comes after that field's token."""
        announces = np.zeros((len(self.tagged), len(self.fields)), bool)
        for tag, index in enumerate(self.tagged):
            tagged = self.fields[index]
            announces[tag] = [each == tagged or is_within(tagged, each) for each in self.fields]
        return announces
