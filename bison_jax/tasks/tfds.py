"""This task reads sets from TensorFlow Datasets, without TensorFlow."""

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
from bison_jax.data.examples import ReadRequest
from bison_jax.errors import UserError, first_line
from bison_jax.runtime.imports import import_required
from bison_jax.tasks.pairs import TASK as PAIRS
from bison_jax.tasks.splits import Splits

_log = logging.getLogger(__name__)
_USUAL_SPLITS = {"train": "train", "dev": "validation", "test": "test"}


def splits(data: DataConfig, rules: formats.RowRules = formats.ROW_RULES) -> Splits:
    """Reads the set. Here data.train, data.dev and data.test name splits, such as "train[:90%]"."""
    if data.name is None:
        raise UserError("data.name is not set. Name a data set, or the folder of a prepared one.")
    with _errors_explained(data.name):
        with contextlib.redirect_stdout(sys.stderr):  # TFDS prints its progress.
            builder = _prepared(data.name)
        names = _split_names(data, builder)
        sources = {split: _examples(builder, name) for split, name in names.items()}

    request = ReadRequest(source=data.source, rules=rules)
    request = request.with_targets(data.target, data.fields, data.lists)
    class_paths = set(_class_paths(builder.info.features)) if rules.skips_unlabelled else set()
    examples: Splits = {}
    for split, source in sources.items():
        name = f"{data.name} {names[split]}"
        rows = list(pairs.to_examples(_records(source, class_paths), name, request))
        is_wanted = split == "train" or getattr(data, split)
        is_unlabelled = not any(row.target for row in rows)
        if rules.skips_unlabelled and is_unlabelled and not is_wanted:
            _log.info("%s has no targets, so it is left out.", name)
        else:
            examples[split] = rows
    return examples


@contextlib.contextmanager
def _errors_explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each builder raises what it likes.
        if "No module named 'tensorflow'" in str(error):
            raise UserError(
                f"Preparing {name} needs TensorFlow, as every data set that comes as an "
                "archive does. Install bison_jax with its tensorflow extra."
            ) from error
        raise UserError(
            f"TensorFlow Datasets did not give {name}: {first_line(error)[:400]}. Check "
            "data.name and the splits in data.train, data.dev and data.test."
        ) from error


def _split_names(data: DataConfig, builder: Any) -> dict[str, str]:
    """Returns TFDS's name for each of our splits that the config names or the set has."""
    names = {}
    for split, usual_name in _USUAL_SPLITS.items():
        given_name = getattr(data, split)
        if given_name:
            names[split] = given_name
        elif split == "train" or usual_name in builder.info.splits:
            names[split] = usual_name
    return names


def _prepared(name: str) -> Any:
    tfds = import_required("tensorflow_datasets", "data.task=tfds")
    folder = os.path.expanduser(name)
    if os.path.isdir(folder):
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
    source = builder.as_data_source(split=split)
    info = builder.info.splits[split]
    if len(source) == info.num_examples:
        return iter(source)
    # From Parquet, TFDS gives the whole files that a slice such as "train[:90%]" touches.
    places: list[int] = []
    offset = 0
    for part in info.file_instructions:
        places += range(offset + part.skip, offset + part.skip + part.take)
        offset += part.examples_in_shard
    return (source[place] for place in places)


def _class_paths(features: Any, prefix: str = "") -> Iterator[str]:
    """Yields the paths of the features that are a ClassLabel."""
    for name, feature in features.items():
        if hasattr(feature, "items"):
            yield from _class_paths(feature, f"{prefix}{name}/")
        elif hasattr(feature, "num_classes"):
            yield prefix + name


def _records(source: Any, class_paths: set[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    for number, features in enumerate(source, 1):
        fields = dict(_fields(features))
        for path in class_paths:
            if fields.get(path) == -1:  # TFDS gives this class to an example without a label.
                fields[path] = None
        yield f"example {number}", fields


def _fields(features: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each feature by its path, as in "answers/text". One with parts joins their texts."""
    for name, value in features.items():
        if isinstance(value, Mapping):
            yield from _fields(value, f"{prefix}{name}/")
        if isinstance(value, (int, float, np.number, np.bool_)):
            yield prefix + name, value
        else:
            yield prefix + name, " ".join(_texts(value))


def _texts(value: Any) -> list[str]:
    """Returns the texts within a feature, at any depth."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, bytes):
        return [value.decode(errors="surrogateescape")]
    if isinstance(value, Mapping):
        columns = [_texts(part) for part in value.values()]
        columns = [texts for texts in columns if texts]
        # TFDS keeps a sequence of records as a record of sequences, so those are read by rows.
        is_table = len({len(texts) for texts in columns}) == 1
        groups = zip(*columns, strict=True) if is_table else columns
        return [text for group in groups for text in group]
    is_array_of_texts = isinstance(value, np.ndarray) and value.dtype.kind in "OSU"
    if isinstance(value, list) or is_array_of_texts:
        parts = np.ravel(np.array(value, object))
        return [text for part in parts for text in _texts(part)]
    return []


TASK = dataclasses.replace(PAIRS, title="TFDS", splits=splits)
