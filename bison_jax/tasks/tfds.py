"""TensorFlow Datasets, read without TensorFlow."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from bison_jax import formats
from bison_jax.config import DataConfig
from bison_jax.data import pairs
from bison_jax.data.examples import Request
from bison_jax.errors import UserError, first_line
from bison_jax.runtime.imports import needed
from bison_jax.tasks.pairs import TASK as PAIRS
from bison_jax.tasks.splits import Splits

_log = logging.getLogger(__name__)
_USUAL_SPLITS = {"train": "train", "dev": "validation", "test": "test"}


def splits(data: DataConfig, version: int = formats.VERSION) -> Splits:
    """data.train, data.dev and data.test name splits here, such as "train[:90%]".

    A run that began before format 4 keeps its rows, with those that have no label.
    """
    if data.name is None:
        raise UserError("data.name is not set. Name a data set, or the folder of a prepared one.")
    try:
        with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress.
            builder = _prepared(data.name)
        names = {
            split: getattr(data, split) or usual
            for split, usual in _USUAL_SPLITS.items()
            if getattr(data, split) or usual in builder.info.splits or split == "train"
        }
        sources = {split: _examples(builder, name) for split, name in names.items()}
    except UserError:
        raise
    except Exception as error:  # Each builder raises what it likes.
        if "No module named 'tensorflow'" in str(error):
            raise UserError(
                f"Preparing {data.name} needs TensorFlow, as every data set that comes as an "
                "archive does. Install bison_jax with its tensorflow extra."
            ) from error
        raise UserError(
            f"TensorFlow Datasets did not give {data.name}: {first_line(error)[:400]}. Check "
            "data.name and the splits in data.train, data.dev and data.test."
        ) from error
    request = Request(source=data.source, target=data.target)
    classes, found = set(_classes(builder.info.features) if version >= 4 else ()), Splits()
    for split, source in sources.items():
        name = f"{data.name} {names[split]}"
        rows = list(pairs.to_examples(_records(source, classes), name, request))
        if version < 4 or split == "train" or getattr(data, split) or any(x.target for x in rows):
            found[split] = rows
        else:
            _log.info("%s has no targets, so it is left out.", name)
    return found


def _prepared(name: str) -> Any:
    tfds = needed("tensorflow_datasets", "data.task=tfds")
    if os.path.isdir(folder := os.path.expanduser(name)):
        return tfds.builder_from_directory(folder)
    builder = tfds.builder(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    if not builder.is_prepared():
        _log.info("Preparing %s in %s.", name, builder.data_dir)
        # The default format needs TensorFlow, and so do the copies on Google's storage.
        download = tfds.download.DownloadConfig(try_download_gcs=False)
        builder.download_and_prepare(file_format="parquet", download_config=download)
    return builder


def _examples(builder: Any, split: str) -> Iterator[Any]:
    if "tfrecord" in str(builder.info.file_format).lower():
        raise UserError(
            f"{builder.data_dir} was prepared as TFRecord, which cannot be read without "
            "TensorFlow. Set TFDS_DATA_DIR to another folder, and name the set in data.name: it "
            "is then prepared there as Parquet."
        )
    source, info = builder.as_data_source(split=split), builder.info.splits[split]
    if len(source) == info.num_examples:
        return iter(source)
    # From Parquet, TFDS gives the whole files that a slice such as "train[:90%]" touches.
    places, offset = list[int](), 0
    for part in info.file_instructions:
        places += range(offset + part.skip, offset + part.skip + part.take)
        offset += part.examples_in_shard
    return (source[place] for place in places)


def _classes(features: Any, prefix: str = "") -> Iterator[str]:
    """The paths of the features that are a ClassLabel."""
    for name, feature in features.items():
        if hasattr(feature, "items"):
            yield from _classes(feature, f"{prefix}{name}/")
        elif hasattr(feature, "num_classes"):
            yield prefix + name


def _records(source: Any, classes: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The class -1 stands for none."""
    for number, features in enumerate(source, 1):
        fields = dict(_fields(features))
        yield f"example {number}", fields | {x: None for x in classes if fields.get(x) == -1}


def _fields(features: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each feature by its path, as in "answers/text". One with parts is the texts in it."""
    for name, value in features.items():
        if isinstance(value, Mapping):
            yield from _fields(value, f"{prefix}{name}/")
        is_number = isinstance(value, (int, float, np.number, np.bool_))
        yield prefix + name, value if is_number else " ".join(_texts(value))


def _texts(value: Any) -> list[str]:
    if isinstance(value, (str, bytes)):
        return [value.decode(errors="surrogateescape") if isinstance(value, bytes) else value]
    if isinstance(value, Mapping):
        parts = [texts for part in value.values() if (texts := _texts(part))]
        # TFDS keeps a sequence of records as a record of sequences.
        is_table = len({len(texts) for texts in parts}) == 1
        return [text for row in (zip(*parts, strict=True) if is_table else parts) for text in row]
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.kind in "OSU"):
        return [text for part in np.ravel(np.array(value, object)) for text in _texts(part)]
    return []


TASK = dataclasses.replace(PAIRS, title="TFDS", splits=splits)
