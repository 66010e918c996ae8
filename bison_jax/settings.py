"""A model keeps the config keys that generating needs, and saves them as bison.json."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from bison_jax.config import ChatParts, Config, Cut, DType, Lists, values_of


def _from_key(key: str) -> Any:
    """Declares a field that takes its value from this config key."""
    return field(metadata={"key": key})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Holds the settings of one model. The fields' names are the keys of bison.json."""

    kind: str = _from_key("model.kind")
    task: str = _from_key("data.task")
    source_column: str = _from_key("data.source")
    target_column: str = _from_key("data.target")
    fields: str | None = _from_key("data.fields")
    lists: Lists | None = _from_key("data.lists")
    chat: ChatParts | None = _from_key("data.chat")  # None if the model does not know
    # The two lengths are None until training has set them.
    max_source_length: int = _from_key("data.max_source_length")
    max_target_length: int = _from_key("data.max_target_length")
    cut: Cut = _from_key("data.cut")
    keep_source: str = _from_key("data.keep_source")
    exact_text: bool = _from_key("data.exact_text")
    marks: bool = _from_key("data.marks")
    records: bool | None = _from_key("data.records")
    letters: bool | None = _from_key("data.letters")
    phrases: bool | None = _from_key("data.phrases")
    slot_layers: int | None = _from_key("model.slot_layers")
    layout: str = _from_key("model.layout")
    block_size: int = _from_key("model.block_size")
    pointer: bool = _from_key("model.pointer")
    character_pointer: bool | None = _from_key("model.character_pointer")
    vocabulary: str = _from_key("model.vocabulary")
    decisions: str | None = _from_key("model.decisions")
    dtype: DType = _from_key("model.dtype")
    strategy: str = _from_key("decode.strategy")
    batch_size: int | None = _from_key("decode.batch_size")
    about: str | None = _from_key("data.about")
    example: str | None = _from_key("data.example")

    @classmethod
    def from_config(cls, config: Config) -> "Settings":
        values = values_of(config)
        values["decode.strategy"] = config.decode.strategies[0]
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


# Maps each field of `Settings` to the config key that it comes from.
CONFIG_KEYS = {setting.name: setting.metadata["key"] for setting in dataclasses.fields(Settings)}
