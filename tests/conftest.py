import dataclasses
import gc
import os
import runpy
from importlib.metadata import version
from pathlib import Path
from unittest import mock

from packaging.version import Version

_STARTUP = Path(__file__).parent.resolve() / "startup"
runpy.run_path(str(_STARTUP / "sitecustomize.py"))
_python_path = [str(_STARTUP), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _python_path))

# Checkpoints are many small files, which a disk is slow to sync and to delete.
if os.path.isdir("/dev/shm"):
    _memory = os.statvfs("/dev/shm")
    if _memory.f_bavail * _memory.f_frsize > 2**32 and not _memory.f_flag & os.ST_NOEXEC:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")

# Set before JAX is imported. The workers and their subprocesses share the compiled programs.
# They are kept for the next run too, in a folder that git ignores and that can be deleted.
os.environ["JAX_COMPILATION_CACHE_DIR"] = str((Path(__file__).parent / "../.jax_cache").resolve())
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Only a profile or a dump of a program would show which line each operation came from.
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
# The models are tiny, so optimising their machine code takes longer than it saves.
_QUICK_COMPILER = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
]
if Version(version("jaxlib")) < Version("0.11"):  # Later ones have only the slower emitters.
    _QUICK_COMPILER.append("--xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("XLA_FLAGS", " ".join(_QUICK_COMPILER))
# Each worker keeps to its own cores, or else their threads would spin in wait for each other.
if (_worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    _cores, _count = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, _cores[int(_worker.removeprefix("gw")) :: _count] or _cores)

import hypothesis  # noqa: E402
import pytest  # noqa: E402
import sharing  # noqa: E402
from support import as_in_the_paper, make_config, need, write_backbone, write_gpt2, write_pairs  # noqa: E402

import bison_jax  # noqa: E402
from bison_jax import commands  # noqa: E402
from bison_jax.runtime import mappings  # noqa: E402
from bison_jax.scoring import bleu  # noqa: E402
from bison_jax.tasks import (  # noqa: E402
    TASKS,
    dailydialog,
    sharc,
)

mappings.watch()
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # What has been imported stays, so no collection need look through it again.


@pytest.fixture(autouse=True, scope="session")
def shared_steps():
    with sharing.shared_steps():
        yield


@pytest.fixture(autouse=True, scope="session")
def kept_memory():
    """A run gives its freed memory back at its end, which the next test would only page in anew."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bison_jax.training.run.allocator", mock.Mock())
        yield


@pytest.fixture(autouse=True, scope="session")
def no_downloads():
    """No test may reach for the published archives; the download tests serve their own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharc, "ADDRESSES", ())
        patch.setattr(dailydialog, "ADDRESSES", ())
        yield


def _folder_from(variable):
    folder = os.environ.get(variable, "")
    need(os.path.isdir(folder), f"needs real data: set {variable}")
    return Path(folder)


@pytest.fixture
def real_data():
    return _folder_from("BISON_DATA_DIR")


@pytest.fixture
def known_scores():
    return _folder_from("BISON_CHECKS_DIR")


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return write_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture(scope="session")
def small_gpt2(tmp_path_factory):
    return write_gpt2(tmp_path_factory.mktemp("gpt2"))


@pytest.fixture(scope="session")
def pairs(tmp_path_factory):
    return write_pairs(tmp_path_factory.mktemp("pairs"))


@pytest.fixture
def config(backbone, pairs):
    return make_config(backbone, pairs)


@pytest.fixture(scope="session")
def trained(backbone, pairs, tmp_path_factory):
    """The workdir of a finished, unbroken run of `config`."""
    workdir = tmp_path_factory.mktemp("trained")
    bison_jax.train_and_evaluate(make_config(backbone, pairs), workdir)
    return workdir


@pytest.fixture
def paper_config(config):
    return as_in_the_paper(config)


@pytest.fixture(scope="session")
def paper(backbone, pairs, tmp_path_factory):
    """Likewise, of `paper_config`."""
    workdir = tmp_path_factory.mktemp("paper")
    bison_jax.train_and_evaluate(as_in_the_paper(make_config(backbone, pairs)), workdir)
    return workdir


@pytest.fixture
def script_scores(monkeypatch):
    """Makes three scores of pairs these values, in turn, and lists the outputs scored."""

    def script(*values):
        scores, scored = iter(values), []

        def metrics(outputs, references):
            scored.append(outputs)
            return bleu.token_scores(outputs, references) | dict.fromkeys(
                ("chrf", "bleu_4", "exact_match"), next(scores)
            )

        monkeypatch.setitem(TASKS, "pairs", dataclasses.replace(TASKS["pairs"], metrics=metrics))
        monkeypatch.setattr("bison_jax.training.judging.closing.context", lambda *arguments: {})
        return scored

    return script


@pytest.fixture
def command(capsys):
    """Runs `bison-jax` in this process: (status, standard output, standard error)."""

    def run(*words):
        capsys.readouterr()
        status = commands.main([str(word) for word in words])
        return status, *capsys.readouterr()

    return run
