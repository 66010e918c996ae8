"""Finds a data set's file, whether it is by itself, in a folder, in a zip, or in a zip in a zip."""

import contextlib
import io
import os
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from bison_jax.data import files
from bison_jax.errors import UserError

_AnyPath = Path | zipfile.Path  # on the disk, or inside an archive
_SKIPPED_PREFIXES = (".", "__MACOSX")


def contains_file(folder: Path, name: str) -> bool:
    """Returns whether there is a file called `name` anywhere below `folder`, zipped or not."""
    if not folder.is_dir():
        return False
    with contextlib.ExitStack() as open_archives:
        return any(_find_files(folder, {name}, open_archives))


def read_text(
    path: str, name: str, encoding: str | None = None, siblings: Collection[str] = ()
) -> tuple[str, str]:
    """Returns the text of `path`, or of the file `name` within it, and a label for errors.

    A folder or archive that lacks `name` and holds just one of `siblings` stands for that file, as
    each of DailyDialog's archives does for its split.
    """
    root = Path(os.path.expanduser(path))
    if not root.is_dir() and root.suffix.lower() != ".zip":
        return files.read_text(path, encoding), path
    if not root.exists():
        raise UserError(f"There is no file {path}. Check the path.")

    with contextlib.ExitStack() as open_archives:
        sibling_files: dict[str, _AnyPath] = {}
        for file in _find_files(root, {name, *siblings}, open_archives):
            if _normalized_name(file) == name:
                return _read_with_label(file, path, encoding)
            sibling_files[_normalized_name(file)] = file
        if len(sibling_files) == 1:
            (only_file,) = sibling_files.values()
            return _read_with_label(only_file, path, encoding)
    raise UserError(f"{path} holds no {name}. Give that file, or the published archive.")


def _find_files(
    path: _AnyPath, names: Collection[str], open_archives: contextlib.ExitStack
) -> Iterator[_AnyPath]:
    """Yields the files at or below `path` that have one of the names.

    The archives that it enters stay open until `open_archives` is closed.
    """
    if path.is_dir():
        children: list[_AnyPath] = list(path.iterdir())
        # Extracted files come first: they are quicker to read, and the user may have edited them.
        children.sort(key=lambda child: (_is_zip(child), child.name))
        for child in children:
            if not child.name.startswith(_SKIPPED_PREFIXES):
                yield from _find_files(child, names, open_archives)
    elif _is_zip(path):
        with _explaining_read_errors(path):
            content = path if isinstance(path, Path) else _unpack(path)
            archive = open_archives.enter_context(zipfile.ZipFile(content))
        yield from _find_files(zipfile.Path(archive), names, open_archives)
    elif _normalized_name(path) in names:
        yield path


def _normalized_name(path: _AnyPath) -> str:
    return path.name.lower().removesuffix(".gz")


def _is_zip(path: _AnyPath) -> bool:
    return path.name.lower().endswith(".zip")


def _read_with_label(file: _AnyPath, container: str, encoding: str | None) -> tuple[str, str]:
    if isinstance(file, Path):
        return files.read_text(str(file), encoding), str(file)
    label = f"{file.name} in {container}"
    with _explaining_read_errors(label):
        content = _unpack(file)
    with files.as_text(content, label, encoding) as stream:
        return files.read_all(stream, label), label


def _unpack(member: zipfile.Path) -> io.BytesIO:
    info = member.root.getinfo(member.at)
    files.check_unpacked_size(
        info.file_size, info.compress_size, files.WHOLE_FILE_LIMIT, member.name
    )
    return io.BytesIO(member.read_bytes())


@contextlib.contextmanager
def _explaining_read_errors(path: _AnyPath | str) -> Iterator[None]:
    try:
        yield
    except (OSError, zipfile.BadZipFile, zlib.error) as error:
        name = path.name if isinstance(path, zipfile.Path) else path
        raise UserError(f"Cannot read {name}: {error}. Delete it and fetch it again.") from error
