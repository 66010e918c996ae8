"""The config keys that a model keeps, since generating needs them. They are saved as bison.json."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from bison_jax.config import Config, Cut, DType, values_of


def _from(key: str) -> Any:
    return field(metadata={"key": key})


@dataclass(frozen=True, kw_only=True)
class Settings:
    kind: str = _from("model.kind")
    task: str = _from("data.task")
    source_column: str = _from("data.source")
    target_column: str = _from("data.target")
    # These two are None until training has set them.
    max_source_length: int = _from("data.max_source_length")
    max_target_length: int = _from("data.max_target_length")
    cut: Cut = _from("data.cut")
    keep_source: str = _from("data.keep_source")
    exact_text: bool = _from("data.exact_text")
    marks: bool = _from("data.marks")
    letters: bool | None = _from("data.letters")
    phrases: bool | None = _from("data.phrases")
    slot_layers: int | None = _from("model.slot_layers")
    layout: str = _from("model.layout")
    block_size: int = _from("model.block_size")
    pointer: bool = _from("model.pointer")
    vocabulary: str = _from("model.vocabulary")
    decisions: str | None = _from("model.decisions")
    dtype: DType = _from("model.dtype")
    strategy: str = _from("decode.strategy")
    batch_size: int | None = _from("decode.batch_size")

    @classmethod
    def of(cls, config: Config) -> "Settings":
        values = values_of(config)
        return cls(**{name: values[key] for name, key in CONFIG_KEYS.items()})

    @property
    def cuts_sources(self) -> bool:
        return self.cut in ("sources", "both")

    @property
    def cuts_targets(self) -> bool:
        return self.cut in ("targets", "both")

    @property
    def source_columns(self) -> list[str]:
        return [name.strip() for name in self.source_column.split(",")]


CONFIG_KEYS = {each.name: each.metadata["key"] for each in dataclasses.fields(Settings)}
