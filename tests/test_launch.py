"""launch/: the script against a fake gcloud, and the notebook on a CPU."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import nbclient
import nbformat
import pytest
from support import ROOT, need

SCRIPT = ROOT / "launch/tpu.sh"
AWKWARD = '--config.data.source=it\'s a "$(touch hacked)" `x` \\ & ;\n*'
PLACE = ["--name", "mine", "--zone", "somewhere"]


@pytest.fixture
def launch(tmp_path):
    """Runs the script: (the process, the calls that the fakes have had so far)."""
    (tmp_path / "bin").mkdir()
    for name in ("gcloud", "python3"):
        (tmp_path / "bin" / name).write_text(
            f"#!{sys.executable} -S\n{(ROOT / 'tests/fake_cloud.py').read_text()}"
        )
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "bison_jax-1.whl").touch()
    (calls := tmp_path / "calls.jsonl").touch()
    env = {
        "PATH": f"{tmp_path}/bin:{os.environ['PATH']}",
        "FAKE_CLOUD": str(tmp_path),
        "BISON_LAUNCH_PAUSE": "0",
    }

    def run(action, *words):
        process = subprocess.run(
            [SCRIPT, action, *PLACE, *words],
            cwd=tmp_path,
            env=env,
            capture_output=True,
            text=True,
            timeout=120,
        )
        return process, list(map(json.loads, calls.read_text().splitlines()))

    need(shutil.which("flock") and shutil.which("setsid"), "the fake machine needs Linux")
    return run


def of(calls, kind):
    return [call[1:] for call in calls if call[0] == kind]


def test_a_pod_is_set_up_on_every_worker_and_arguments_arrive_unchanged(launch, tmp_path):
    (tmp_path / "my pairs.csv").touch()
    options = ["--source=bison_jax-1.whl", "--type", "v5litepod-16", "--upload", "my pairs.csv"]
    process, calls = launch("run", *options, "--workdir", "gs://b/a run", "--", "train", AWKWARD)
    assert (process.returncode, "training" in process.stderr) == (0, True), process.stderr
    settings = ["BISON_EXPECT_PLATFORM=tpu", "BISON_HOSTS=auto", "BISON_LAUNCH_PAUSE=0"]
    assert of(calls, "bison-jax") == 2 * [
        [["train", AWKWARD, "--workdir=gs://b/a run"], settings, ["my pairs.csv"]]
    ]
    assert sum(call[-1] == "./bison_jax-1.whl[tpu]" for call in of(calls, "python3")) == 2
    assert (calls[-1][0], list(tmp_path.rglob("hacked"))) == ("delete", [])


def test_a_preempted_machine_is_made_again_and_the_run_resumed(launch, tmp_path):
    (tmp_path / "preempt").touch()
    options = ["--source", "git+https://example.invalid/r", "--spot", "--workdir", "gs://b/r"]
    process, calls = launch("run", *options, "--", "reproduce")
    assert process.returncode == 0, process.stderr
    life = [call[0] for call in calls if call[0] in ("create", "bison-jax", "delete")]
    assert life == 2 * ["create", "bison-jax", "delete"]


def test_the_only_copy_of_the_results_is_never_deleted(launch, tmp_path):
    for name in ("crash", "damage_copy"):
        (tmp_path / name).touch()
    for message in ("ended with: 1", "differs from the results"):
        process, calls = launch("run", "--source", "bison_jax-1.whl", "--", "train")
        assert (process.returncode, message in process.stderr, of(calls, "delete")) == (1, True, [])
    assert len(of(calls, "create")) == 1
    (tmp_path / "machine/state").write_text("STOPPED")
    process, calls = launch("delete", "--copy-to", "again")
    assert (process.returncode, of(calls, "delete")) == (1, [])
    (tmp_path / "machine/state").write_text("READY")
    process, calls = launch("delete", "--copy-to", "again")
    assert (process.returncode, calls[-1][0]) == (0, "delete")
    assert (tmp_path / "again/results/results.json").read_text() == "{}"


def test_a_dry_run_prints_the_commands_and_runs_none(launch, tmp_path):
    process, calls = launch(
        "run", "--dry-run", "--source", "bison_jax-1.whl", "--", "train", AWKWARD
    )
    words = shlex.split(process.stdout)
    actions = [words[place + 4] for place, word in enumerate(words) if word == "gcloud"]
    assert (process.returncode, calls, (tmp_path / "mine").exists()) == (0, [], False)
    assert (actions[1], actions[-2:]) == ("create", ["scp", "delete"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--spot -- train", "--spot needs --workdir"),
        ("-- chat", "End with -- train"),
        ("--zon x", "Unknown"),
    ],
)
def test_a_mistake_is_refused_before_any_machine_is_made(launch, words, message):
    process, calls = launch("run", "--source", "bison_jax-1.whl", *words.split())
    assert (process.returncode, message in process.stderr, calls) == (2, True, [])


def test_the_script_passes_shellcheck():
    need(shutil.which("shellcheck"), "needs shellcheck")
    checked = subprocess.run(
        ["shellcheck", SCRIPT, ROOT / ".ci/run"], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout


def test_the_notebook_runs_and_then_resumes(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}")
    notebook = nbformat.read(ROOT / "launch/colab.ipynb", as_version=4)
    settings = next(cell for cell in notebook.cells if cell.cell_type == "code")
    settings.source += "\nSTEPS = 12"
    nbclient.NotebookClient(
        notebook, timeout=600, resources={"metadata": {"path": tmp_path}}
    ).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = [kind for output in outputs for kind in output.get("data", {})]
    assert (shown.count("image/png"), shown.count("text/html") >= 2) == (4, True)
    assert any("is finished" in output.get("text", "") for output in outputs)
