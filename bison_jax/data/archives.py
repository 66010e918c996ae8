"""A data set's file, wherever it lies: by itself, in a folder, in a zip, or in a zip in a zip."""

import contextlib
import io
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from bison_jax.data import files
from bison_jax.errors import UserError

_Place = Path | zipfile.Path


def holds(folder: Path, name: str) -> bool:
    """Whether there is a file `name` anywhere below `folder`."""
    with contextlib.ExitStack() as archives:
        return folder.is_dir() and any(_walk(folder, {name}, archives))


def read_text(
    path: str, name: str, encoding: str | None = None, siblings: Collection[str] = ()
) -> tuple[str, str]:
    """The text of `path`, or of the file `name` within it, and what to call it in an error.

    A folder or archive that holds just one of `siblings` stands for that file, as each of
    DailyDialog's does for its split.
    """
    place = Path(os.path.expanduser(path))
    if not place.is_dir() and place.suffix.lower() != ".zip":
        return files.read_text(path, encoding), path
    if not place.exists():
        raise UserError(f"There is no file {path}. Check the path.")
    with contextlib.ExitStack() as archives:
        others = {}
        for file in _walk(place, {name, *siblings}, archives):
            if _plain_name(file) == name:
                return _text_of(file, path, encoding)
            others[_plain_name(file)] = file
        if len(others) == 1:
            return _text_of(others.popitem()[1], path, encoding)
    raise UserError(f"{path} holds no {name}. Give that file, or the published archive.")


def _walk(
    place: _Place, names: Collection[str], archives: contextlib.ExitStack
) -> Iterator[_Place]:
    if place.is_dir():
        # Extracted files come first: they are quicker to read, and the user may have edited them.
        children: list[_Place] = list(place.iterdir())
        for child in sorted(children, key=lambda child: (_is_zip(child), child.name)):
            if not child.name.startswith((".", "__MACOSX")):
                yield from _walk(child, names, archives)
    elif _is_zip(place):
        with _reading(place):
            content = place if isinstance(place, Path) else _unpacked(place)
            archive = archives.enter_context(zipfile.ZipFile(content))
        yield from _walk(zipfile.Path(archive), names, archives)
    elif _plain_name(place) in names:
        yield place


def _plain_name(place: _Place) -> str:
    return place.name.lower().removesuffix(".gz")


def _is_zip(place: _Place) -> bool:
    return place.name.lower().endswith(".zip")


def _text_of(file: _Place, container: str, encoding: str | None) -> tuple[str, str]:
    if isinstance(file, Path):
        return files.read_text(str(file), encoding), str(file)
    label = f"{file.name} in {container}"
    with _reading(label):
        content = _unpacked(file)
    with files.as_text(content, label, encoding) as text:
        return files.whole(text, label), label


def _unpacked(member: zipfile.Path) -> io.BytesIO:
    info = member.root.getinfo(member.at)
    files.check_unpacked(info.file_size, info.compress_size, files.WHOLE_FILE_LIMIT, member.name)
    return io.BytesIO(member.read_bytes())


@contextlib.contextmanager
def _reading(place: _Place | str) -> Iterator[None]:
    try:
        yield
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        name = place.name if isinstance(place, zipfile.Path) else place
        raise UserError(f"Cannot read {name}: {error}. Delete it and fetch it again.") from error
