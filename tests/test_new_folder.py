"""A folder that the user names is made whole or not at all, and nothing else is touched."""

import os

import pytest
from etils import epath

from bison_jax.errors import UserError
from bison_jax.runtime import new_folder


def make(folder, meanwhile=lambda: None):
    with new_folder.making(epath.Path(folder)) as partial:
        partial.mkdir()
        (partial / "file").write_text("new")
        meanwhile()


def names(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def fail():
    raise KeyboardInterrupt


def test_a_neighbour_named_partial_is_kept(tmp_path):
    (tmp_path / "out.partial").mkdir()
    (tmp_path / "out.partial/mine").touch()
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path / "out", fail)
    assert names(tmp_path) == ["out.partial", "out.partial/mine"]
    make(tmp_path / "out")
    assert names(tmp_path) == ["out", "out.partial", "out.partial/mine", "out/file"]


def test_an_empty_folder_is_filled_and_stays_the_same_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path, fail)
    assert os.listdir() == []
    make(tmp_path)
    assert os.listdir() == ["file"]


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_followed(exists, tmp_path):
    if exists:
        (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    make(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert names(tmp_path / "real") == ["file"]


def test_what_appears_meanwhile_is_not_overwritten(tmp_path):
    with pytest.raises(UserError, match="Another program"):
        make(tmp_path, lambda: (tmp_path / "file").write_text("theirs"))
    assert (tmp_path / "file").read_text() == "theirs"


def test_a_place_that_cannot_hold_a_folder_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot make"):
        make(tmp_path / "file/out", fail)


def test_a_checkpoint_is_exported_in_the_same_way(trained, tmp_path, command):
    (tmp_path / "out").mkdir()
    (tmp_path / "out.partial").mkdir()
    inode = (tmp_path / "out").stat().st_ino
    status, _, _ = command("export", "--workdir", trained, "--output", tmp_path / "out")
    assert status == 0
    assert {"out/model.safetensors", "out/README.md", "out.partial"} <= set(names(tmp_path))
    assert (tmp_path / "out").stat().st_ino == inode
