"""The Colab notebook on a CPU, with a folder for Drive."""

import os
import sys

import nbclient
import nbformat
import pytest
from support import ROOT

# What is written to Drive is only safe once it has been flushed.
FAKE_COLAB = """
import os, shutil, sys, types
import jax, bison_jax.training.run  # before they can take the fake for the real Colab
STEPS, CHECK_SIZE, USE_DRIVE, DRIVE = 12, "tiny", True, os.path.abspath("drive")
drive = types.SimpleNamespace(
    mount=lambda path: os.makedirs(f"{path}/MyDrive"),
    flush_and_unmount=lambda: shutil.move(DRIVE, "uploaded"),
)
sys.modules["google.colab"] = types.SimpleNamespace(drive=drive)
os.path.ismount = lambda path: path == DRIVE and os.path.exists(path)
"""


@pytest.mark.slow
def test_the_notebook_checks_trains_resumes_and_flushes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "launch/colab.ipynb", as_version=4)
    next(cell for cell in notebook.cells if cell.cell_type == "code").source += FAKE_COLAB
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [kind for output in outputs for kind in output.get("data", {})]
    assert (shown.count("image/png"), shown.count("text/html") >= 2) == (4, True)
    printed = "".join(output.get("text", "") for output in outputs)
    assert "share of the peak" in printed and "is finished" in printed
    assert (tmp_path / "uploaded/MyDrive/bison_jax/demo/results.json").exists()
