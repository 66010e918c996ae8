"""What is meant for TPUs and GPUs, as far as it can be checked without one."""

import dataclasses
import functools
import json
import os
import platform
import re
import subprocess
import sys
import threading
import types

import jax
import numpy as np
import pytest
from support import (
    DESCRIPTION,
    ENCODER,
    ROOT,
    as_in_the_paper,
    logged,
    need,
    plain_logits,
    python,
    random_params,
    train_arguments,
)

import bison_jax
from bison_jax.inference.planning import default_rows
from bison_jax.models import backbone, fused, layers, masked_lm, products
from bison_jax.runtime import devices, runner, tpus
from bison_jax.training import tpu_plan
from bison_jax.training.running import arithmetic, memory
from bison_jax.training.running.step import choose_passes
from bison_jax.training.running.trainer import Trainer

SHAPES = (2, 2, 8, 16), (2, 2, 8, 16), (2, 1, 8)  # of attention's queries, keys and mask


def losses(config, workdir):
    config.data.eval_limit = 0
    bison_jax.train_and_evaluate(config, workdir)
    return np.array([row["loss"] for row in logged(workdir)])


def test_bfloat16_follows_the_float32_curve(config, tmp_path):
    config.train.steps, config.train.log_every, config.train.learning_rate = 100, 10, 3e-3
    config.train.checkpoint_every = None
    exact = losses(config, tmp_path / "float32")
    config.model.dtype = "bfloat16"
    rounded = losses(config, tmp_path / "bfloat16")
    assert exact[-1] < exact[0] / 2
    assert 0 < np.abs(rounded - exact).max() < 0.05


def test_padding_rematerialising_and_running_ahead_change_no_loss(
    paper_config, tmp_path, monkeypatch
):
    paper_config.model.dropout = 0.0
    plain = losses(paper_config, tmp_path / "plain")
    monkeypatch.setattr(devices, "length_step", lambda *_, **__: 32)
    monkeypatch.setattr(devices, "steps_ahead", lambda: 2)
    monkeypatch.setattr(devices, "compiles_ahead", lambda: True)
    monkeypatch.setattr(devices, "peak_operations", lambda dtype: 1e6)
    lengths, started, unread = set(), [], []
    advance, work_at = Trainer.advance, arithmetic.work_at

    def noted_advance(trainer):
        lengths.add(trainer.length_at(trainer.step))
        started.append(trainer.step)
        return advance(trainer)

    def noted_work(network, batches, step):  # It is called as a step is read.
        unread.append(started[-1] - step)
        return work_at(network, batches, step)

    monkeypatch.setattr(Trainer, "advance", noted_advance)
    monkeypatch.setattr(arithmetic, "work_at", noted_work)
    paper_config.train.rematerialize, paper_config.train.profile_steps = True, 2
    np.testing.assert_allclose(losses(paper_config, tmp_path / "other"), plain, rtol=1e-4)
    assert (lengths, max(unread)) == ({32}, 2)
    assert list((tmp_path / "other/plugins/profile").glob("*/*.xplane.pb"))
    last = json.loads((tmp_path / "other/metrics.jsonl").read_text().splitlines()[-1])
    # Sources have 5 or 7 tokens, and there are 5 slots. A token meets 15,008 weights in the layers.
    assert 10 < last["tokens_per_second"] / last["examples_per_second"] < 12
    assert 1 < last["utilisation"] * 1e6 / (6 * 15_008 * last["tokens_per_second"]) < 1.02


def test_programs_that_were_compiled_side_by_side_are_not_compiled_again(trained, monkeypatch):
    model, threads = bison_jax.load(trained), []
    runner._program.cache_clear()
    monkeypatch.setattr(devices, "compiles_ahead", lambda: True)

    def listen(event, *_, **__):
        if event.endswith("backend_compile_duration"):
            threads.append(threading.current_thread())

    jax.monitoring.register_event_duration_secs_listener(listen)
    model.warm_up(2, batch_size=2)
    assert len(threads) == 2  # for one row and for two
    assert threading.current_thread() not in threads


def test_layers_that_are_alike_are_traced_once(monkeypatch):
    config, calls, gelu = dataclasses.replace(ENCODER, layers=6), [], layers.gelu
    params = jax.eval_shape(functools.partial(masked_lm.init_params, config), jax.random.key(0))
    ids = np.zeros((1, 3), np.int32)
    monkeypatch.setattr(layers, "gelu", lambda x: calls.append(x) or gelu(x))
    tokens = layers.Tokens(ids, ids, ids, mask=ids[:, None] == 0)
    jax.eval_shape(functools.partial(masked_lm.encode, config), params, tokens)
    assert len(calls) == 1


@pytest.mark.parametrize("rematerialize", [False, True])
def test_rematerialising_reaches_each_layer_of_the_step(config, rematerialize):
    config.train.rematerialize = rematerialize
    step, shapes = tpu_plan.training(*tpu_plan.resolved(config), 2, 1, jax.devices()[:1])
    jaxpr = jax.make_jaxpr(step)(*shapes)
    assert len(re.findall(r"= (?:remat2|checkpoint)\[", str(jaxpr))) == 2 * rematerialize


@pytest.mark.parametrize(("implementation", "is_used"), [("xla", True), ("cudnn", False)])
def test_fused_attention_is_used_where_it_agrees_with_the_plain_kind(
    implementation, is_used, monkeypatch
):
    """XLA's stands in for one that works. cuDNN takes no float32, so it fails on a GPU too."""
    monkeypatch.setattr(fused, "MIN_QUERIES", 8)
    ids = np.random.default_rng(0).integers(0, 12, (2, 8))
    inputs = (ids, 0 * ids, (np.arange(8) < np.array([[5], [8]]))[:, None])
    assert fused.works(implementation, "float32", *SHAPES) == is_used
    calls, attend = [], fused.attend
    monkeypatch.setattr(fused, "attend", lambda *x: calls.append(x[0]) or attend(*x))
    plain, found = (
        jax.jit(functools.partial(plain_logits, encoder=encoder))(random_params(0.3), *inputs)
        for encoder in (ENCODER, dataclasses.replace(ENCODER, fused_attention=implementation))
    )
    assert bool(calls) == is_used
    np.testing.assert_allclose(found, plain, atol=1e-4)


def test_a_fused_attention_that_runs_and_is_wrong_is_not_used(monkeypatch):
    attend = fused.attend

    def without_the_mask(name, query, keys, values, mask):
        return attend("xla", query, keys, values, mask if name == "xla" else mask | True)

    monkeypatch.setattr(fused, "attend", without_the_mask)
    assert not fused.works("wrong", "float32", *SHAPES)


@pytest.mark.parametrize(("target", "is_paper"), [("cuda", False), ("tpu", False), ("tpu", True)])
def test_both_programs_lower_with_bfloat16_products(config, is_paper, target):
    config.model.dtype, config.train.optimizer, one = "auto", "adam", jax.devices()[:1]
    config, model = tpu_plan.resolved(as_in_the_paper(config) if is_paper else config)
    for function, shapes in (
        tpu_plan.training(config, model, 2, 2, one),
        tpu_plan.decoding(model, 16, one),
    ):
        text = jax.jit(function).trace(*shapes).lower(lowering_platforms=(target,)).as_text()
        operands = re.findall(r"dot_general.*: \(tensor<\S*x(\w+)>, tensor<\S*x(\w+)>\)", text)
        # The pointer sums its probabilities over equal tokens in float32.
        assert operands.count(("bf16", "bf16")) >= len(operands) - (0 if is_paper else 1) > 5


def test_running_out_of_memory_gives_advice_and_no_dump(config, tmp_path, command, monkeypatch):
    def exhausted(trainer):
        raise jax.errors.JaxRuntimeError(
            "RESOURCE_EXHAUSTED: Ran out of memory\nLargest allocations:"
        )

    monkeypatch.setattr(Trainer, "advance", exhausted)
    status, _, errors = command("train", *train_arguments(config, tmp_path))
    assert (status, "Largest" in errors) == (1, False)
    assert "Resume with --config.train.accumulation=3." in errors
    assert list(memory.lower_memory_options(8, 1, False)) == [
        (2, False),
        (4, False),
        (8, False),
        (8, True),
    ]


def test_plan_says_how_to_get_the_compiler(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr(
        os, "environ", dict(os.environ)
    )  # The command sets the compiler's variables.
    status, _, errors = command("plan", "--config", "dd", "--accelerator", "v4-8")
    assert status != 0
    assert 'pip install "jax[tpu]"' in errors


def test_plan_advises_what_fits_with_the_cpu_in_place_of_a_tpu(paper_config, monkeypatch):
    monkeypatch.setattr(tpu_plan, "_devices", lambda accelerator: jax.devices()[:1])
    monkeypatch.setitem(tpus.TPUS, "small", tpus.Tpu("", 0.25))
    paper_config.train.batch_size, paper_config.train.accumulation = 1024, 1
    report = "\n".join(tpu_plan.report(paper_config, "small"))
    assert "does not fit" in report
    paper_config.train.accumulation = int(
        re.search(r"fits with \S+accumulation=(\d+)\.", report)[1]
    )
    report = "\n".join(tpu_plan.report(paper_config, "small"))
    assert (report.count("a device: fits"), "does not fit" in report) == (2, False)


def plan(*words):
    """The compiler knows Google's metadata addresses, so it runs where there is only loopback."""
    if os.environ.get("BISON_TESTS_LACK_LIBTPU"):
        pytest.skip("needs the TPU compiler, which pip is not offered")
    need((ROOT / ".libtpu").exists(), "needs the TPU compiler: run `make libtpu`")
    isolated = ["unshare", "--net", "--map-root-user"]
    need(subprocess.run([*isolated, "true"]).returncode == 0, "needs a network namespace")
    settings = [f"{key}={value}" for key, value in tpus.OFFLINE.items()]
    settings.append(f"PYTHONPATH={ROOT}:{ROOT / '.libtpu'}")
    command = [
        *isolated,
        "env",
        *settings,
        sys.executable,
        "-m",
        "bison_jax.plan",
        *map(str, words),
    ]
    run = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert run.returncode == 0, run.stderr
    return run.stdout


@pytest.mark.parametrize("accelerator", tpus.TPUS)
def test_plan_compiles_for_each_tpu(paper_config, tmp_path, accelerator):
    paper_config.model.dtype, paper_config.train.accumulation = "auto", 2
    report = plan(
        *train_arguments(paper_config, tmp_path)[4:],
        "--config",
        "pairs",
        "--accelerator",
        accelerator,
    )
    assert f"{8 if accelerator in ('v5e-8', 'v6e-8') else 4} devices" in report
    assert report.count("a device: fits") == 2
    assert len(re.findall(r"products +([1-9]\d*), of which \1 in bfloat16", report)) == 2
    assert re.findall(r"reduction +of (.*)", report) == ["1.00 times the weights, in 1 part(s)"]


def test_plan_finds_the_accumulation_that_fits(backbone, tmp_path):
    (tmp_path / "vocab.txt").write_text((backbone / "vocab.txt").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(DESCRIPTION | {"max_position_embeddings": 512})
    )
    changes = (f"model.name={tmp_path}", "train.batch_size=32000", "train.accumulation=1")
    report = plan("--config", "dd", "--accelerator", "v5e-4", *(f"--config.{c}" for c in changes))
    assert "does not fit" in report
    assert re.search(r"It fits with --config.train.accumulation=[248]\.", report)


def test_a_device_with_more_memory_gets_larger_passes_and_more_rows(trained, monkeypatch):
    network, found = bison_jax.load(trained).network, []
    for gigabytes in (11, 12, 30, 60):
        device = types.SimpleNamespace(
            memory_stats=lambda size=gigabytes: {"bytes_limit": size * 10**9}
        )
        monkeypatch.setattr(jax, "local_devices", lambda device=device: [device])
        passes = choose_passes(32, 512, backbone.encoder_config({}), "gpu")
        found.append((passes, default_rows(network, 2**20, "gpu")))
    assert found == [(4, 64), (4, 64), (2, 128), (1, 256)]


def test_an_accelerators_host_runs_no_trial_of_the_cpus_products(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(products, "_cpu_has_product", lambda *_: pytest.fail("It was tried."))
    x = np.ones((3, 7), np.float32)
    assert jax.eval_shape(functools.partial(products.linear, "bfloat16"), x, x).shape == (3, 3)


def test_check_keeps_the_cpu_beside_a_named_platform():
    script = "import jax; from bison_jax.runtime import devices; devices.start()"
    done = python("-c", f"{script}; print(jax.config.jax_platforms)", env={"JAX_PLATFORMS": "cuda"})
    assert done.stdout == "cuda,cpu\n"


_PAGING = """
import resource, sys, jax, numpy as np
from bison_jax.runtime import allocator, devices

devices.start()
ceiling = allocator.FreeMemoryCeiling(int(sys.argv[1]))
step = devices.map_all_devices(  # It needs 70 MB on the way.
    lambda x: jax.lax.while_loop(lambda y: y[0, 0] < 4, lambda y: y + 1, x[:, None] + x)[9, 9]
)
for _ in range(12):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step(np.ones((1, 4200), np.float32)).block_until_ready()
    ceiling.enforce()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc is told.")
def test_a_cpu_keeps_a_large_steps_memory_up_to_a_ceiling():
    """So it is not paged in for every step."""
    as_for_a_user = {"XLA_FLAGS": "", "GLIBC_TUNABLES": ""}
    kept, given_back = (
        min(map(int, python("-c", _PAGING, most, env=as_for_a_user).stdout.split()))
        for most in (2**31, 2**24)
    )
    assert kept < given_back / 10
