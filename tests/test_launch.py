"""launch/: the scripts, against a fake gcloud and a fake Slurm."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from support import ROOT, need

SCRIPT, SLURM = ROOT / "launch/tpu.sh", ROOT / "launch/slurm.sh"
AWKWARD = '--config.data.source=it\'s a "$(touch hacked)" `x` \\ & ;\n*'
PLACE = ["--name", "mine", "--zone", "somewhere"]
# The script follows a log by looking at it once a second, and waits a second at its end.
QUICKER_PROGRAMS = {"tail": '--sleep-interval=0.05 "$@"', "sleep": '"$1"e-1'}


@pytest.fixture
def launch(tmp_path):
    """Runs the script: (the process, the calls that the fakes have had so far)."""
    (tmp_path / "bin").mkdir()
    for name in ("gcloud", "python3", "ssh-add"):
        (tmp_path / "bin" / name).write_text(
            f"#!{sys.executable} -S\n{(ROOT / 'tests/fake_cloud.py').read_text()}"
        )
        (tmp_path / "bin" / name).chmod(0o755)
    for name, arguments in QUICKER_PROGRAMS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nexec {shutil.which(name)} {arguments}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "bison_jax-1.whl").touch()
    (calls := tmp_path / "calls.jsonl").touch()
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/google_compute_engine.pub").write_text("ssh-rsa KEY me")
    env = {
        "HOME": str(tmp_path),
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

    run.env = env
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


def test_after_maintenance_the_run_goes_on_on_the_same_machine(launch, tmp_path):
    (tmp_path / "maintain").touch()
    process, calls = launch("run", "--source", "bison_jax-1.whl", "--", "train")
    assert (process.returncode, "maintenance" in process.stderr) == (0, True), process.stderr
    life = [call[0] for call in calls if call[0] in ("create", "bison-jax", "delete")]
    assert life == ["create", "bison-jax", "bison-jax", "delete"]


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


RUN = ["--source", "bison_jax-1.whl"]
HOW_TO_DELETE = "tpu.sh delete --name mine --zone somewhere"


def test_a_pods_results_are_fetched_from_whichever_worker_has_them(launch, tmp_path):
    for name in ("capacity", "drop_uv", "drop_tail"):
        (tmp_path / name).touch()
    process, calls = launch("run", *RUN, "--type", "v5litepod-16", "--", "train")
    assert (process.returncode, "no capacity" in process.stderr) == (0, True), process.stderr
    assert (tmp_path / "mine/results/results.json").exists()
    assert [len(of(calls, kind)) for kind in ("create", "check", "bison-jax")] == [2, 2, 2]
    assert not [*tmp_path.glob("drop*"), *tmp_path.glob("request"), *tmp_path.glob("machine")]
    assert HOW_TO_DELETE not in process.stderr


@pytest.mark.parametrize(
    ("fault", "message", "is_left"),
    [
        ("quota", "lacks quota", False),
        ("no_agent", "ssh-add", False),
        ("mismatch", "ended with: 1", True),
        ("crash_elsewhere", "ended with: 1", True),
    ],
)
def test_a_failure_says_its_cause_and_what_is_left(launch, tmp_path, fault, message, is_left):
    (tmp_path / fault).touch()
    process, calls = launch("run", *RUN, "--type", "v5litepod-16", "--", "train")
    assert (process.returncode > 0, message in process.stderr) == (True, True), process.stderr
    assert (HOW_TO_DELETE in process.stderr, (tmp_path / "request").exists()) == (is_left, is_left)
    assert len(of(calls, "bison-jax")) == {"mismatch": 1, "crash_elsewhere": 2}.get(fault, 0)


def test_a_kept_machine_gets_the_new_code(launch, tmp_path):
    for code in ("old", "new"):
        (tmp_path / "bison_jax-1.whl").write_text(code)
        process, calls = launch("run", *RUN, "--keep", "--no-check", "--", "train")
        assert (process.returncode, HOW_TO_DELETE in process.stderr) == (0, True), process.stderr
        assert (tmp_path / "machine/worker0/bison/env/code").read_text() == code
    assert (len(of(calls, "create")), of(calls, "check")) == (1, [])


def test_a_request_that_is_given_up_is_named_and_can_be_deleted(launch, tmp_path):
    (tmp_path / "wait").touch()
    command = [SCRIPT, "run", *PLACE, *RUN, "--", "train"]
    options = {"cwd": tmp_path, "env": launch.env, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as process:
        assert "in the queue" in process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        assert HOW_TO_DELETE in process.stderr.read()
    assert (launch("delete")[0].returncode, (tmp_path / "request").exists()) == (0, False)


SLURM_PROGRAMS = {
    "scontrol": "printf 'node1\\nnode2\\n'",
    "srun": """shift; each=$((SLURM_NTASKS / 2))
for id in $(seq 0 $((SLURM_NTASKS - 1)))
do SLURM_PROCID=$id SLURM_LOCALID=$((id % each)) "$@"; done""",
    "bison-jax": """printf '%s\\0' \\
"$JAX_PROCESS_ID/$JAX_NUM_PROCESSES ${JAX_LOCAL_DEVICE_IDS-all}" \\
"$JAX_COORDINATOR_ADDRESS" "${2-$1}"
""",
}


@pytest.mark.parametrize(
    ("visible", "tasks"),
    [
        ("0,1", ["0/2 all", "1/2 all"]),
        ("0,1", ["0/4 0", "1/4 1", "2/4 0", "3/4 1"]),
        ("0", ["0/4 all", "1/4 all", "2/4 all", "3/4 all"]),  # with --gpus-per-task=1
    ],
)
def test_slurm_tasks_get_their_place_and_their_gpus(tmp_path, visible, tasks):
    for name, script in SLURM_PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_JOB_NUM_NODES": "2"}
    env |= {"SLURM_NTASKS": str(len(tasks)), "CUDA_VISIBLE_DEVICES": visible}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    output = subprocess.check_output([SLURM, "train", AWKWARD], cwd=tmp_path, env=env, text=True)
    expected = [(task, "node1:20007", word) for word in ("check", AWKWARD) for task in tasks]
    assert output.split("\0")[:-1] == [part for call in expected for part in call]


def test_a_dry_run_prints_the_commands_and_runs_none(launch, tmp_path):
    process, calls = launch(
        "run", "--dry-run", "--source", "bison_jax-1.whl", "--", "train", AWKWARD
    )
    words = shlex.split(process.stdout)
    actions = [words[place + 4] for place, word in enumerate(words) if word == "gcloud"]
    assert (process.returncode, calls, (tmp_path / "mine").exists()) == (0, [], False)
    assert (actions[2], actions[-2:]) == ("create", ["scp", "delete"])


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
        ["shellcheck", SCRIPT, SLURM, ROOT / ".ci/run"], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout
