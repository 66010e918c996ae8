"""That an accelerator would not wait for its host: by the programs, and by counts."""

import dataclasses
import re
import threading
import time

import jax
import numpy as np
import pytest
from support import logged

import bison_jax
from bison_jax.errors import RunError
from bison_jax.inference.decoder import Decoder, JobChunk
from bison_jax.inference.jobs import Job
from bison_jax.method.bison import Bison
from bison_jax.models import fused
from bison_jax.runtime import devices
from bison_jax.serving.engine import Engine
from bison_jax.tasks import load_splits
from bison_jax.training.running.preparing import choose_and_prepare
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir import checkpoints


def trainer_of(config, **changes):
    config.train.optimizer, config.train.accumulation = "adam", 1
    run = choose_and_prepare(config, load_splits(config.data))
    network = run.model.network.with_config(**changes)
    return Trainer(run.config, network, run.batches, run.start.initial_params(), run.trainable)


def traced_step(trainer):
    return str(jax.make_jaxpr(trainer._compiled_step)(*trainer._inputs(0, trainer._host_batch(0))))


def test_a_gpus_train_step_has_no_loop_and_the_same_losses(config, monkeypatch):
    monkeypatch.setattr(devices, "length_step", lambda *_, **__: 1)
    found = []
    for platform in ("cpu", "gpu"):
        monkeypatch.setattr(devices, "platform", lambda platform=platform: platform)
        trainer = trainer_of(config)
        text = traced_step(trainer)
        loops = ("= while[" in text, max(map(int, re.findall(r"\blength=(\d+)", text))) > 1)
        found.append((loops, [float(trainer.advance().loss[0]) for _ in range(3)]))
    (cpu_loops, cpu_losses), (gpu_loops, gpu_losses) = found
    assert cpu_loops == (True, True)  # the head's, of unknown length, and one along the slots
    assert gpu_loops == (False, False)
    np.testing.assert_allclose(gpu_losses, cpu_losses, rtol=1e-4)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_training_fuses_attention_unless_it_drops_out(config, monkeypatch, dropout):
    config.model.dropout, tried, works = dropout, [], fused.works
    monkeypatch.setattr(fused, "MIN_QUERIES", 2)
    monkeypatch.setattr(fused, "works", lambda *x: tried.append(works(*x)) or tried[-1])
    traced_step(trainer_of(config, fused_attention="xla"))
    assert set(tried) == (set() if dropout else {True})


def test_a_fused_attention_with_a_wrong_gradient_is_not_used(monkeypatch):
    attend, shapes = fused.attend, ((2, 2, 8, 16), (2, 2, 8, 16), (2, 1, 8))

    def forgetful(name, query, keys, values, mask):
        keys = keys if name == "xla" else jax.lax.stop_gradient(keys)
        return attend("xla", query, keys, values, mask)

    monkeypatch.setattr(fused, "attend", forgetful)
    assert not fused.works("forgetful", "float32", *shapes)


def on_a_gpu(model, **controls):
    return model.decoder(None, 8, **controls).with_plan(platform="gpu")


def test_a_gpu_encodes_sources_in_bulk_and_writes_the_same(trained, monkeypatch):
    model, passes, prefill = bison_jax.load(trained), [], Bison.prefill
    sources = model.codec.encode_sources(["a b c", "b", "c a b a", "a a"] * 6)
    jobs = [Job(source.ids) for source in sources]
    expected = [x.token_ids for (x,) in model.decoder(None, 1).decode(jobs)]

    def counted(network, params, sources):
        jax.debug.callback(lambda ids: passes.append(len(ids)), sources.ids)
        return prefill(network, params, sources)

    monkeypatch.setattr(Bison, "prefill", counted)
    assert [x.token_ids for (x,) in on_a_gpu(model).decode(jobs)] == expected
    jax.effects_barrier()
    assert passes == [2] * 12


def test_a_step_from_a_cache_tests_no_loop_but_its_own_and_turns_no_cache(trained, monkeypatch):
    model = bison_jax.load(trained)
    model = dataclasses.replace(model, network=model.network.with_config(fused_attention="xla"))
    monkeypatch.setattr(fused, "works", lambda *_: True)
    monkeypatch.setattr(fused, "attend", lambda *_: pytest.fail("So few queries were fused."))
    call = on_a_gpu(model, drafts=0).call(JobChunk([], 8, 16), 1)
    jaxpr = str(jax.make_jaxpr(call.program())(call.shared, call.examples))
    assert len(re.findall(r"= while\[", jaxpr)) == 2  # of the turns, and of the steps
    assert len(re.findall(r"= cond\[", jaxpr)) == jaxpr.count("branches_platforms")


def test_a_second_call_traces_nothing(trained, monkeypatch):
    monkeypatch.setattr(devices, "compiles_ahead", lambda: True)
    model, events = bison_jax.load(trained), []
    model.warm_up(2, batch_size=2)
    jax.monitoring.register_event_duration_secs_listener(lambda x, *_, **__: events.append(x))
    model.generate(["a b", "b c"], batch_size=2)
    assert not [event for event in events if "/compile/" in event]


def test_steps_go_on_while_a_checkpoint_is_written(config, tmp_path, monkeypatch):
    save, advance, has_gone_on, saved = checkpoints.save, Trainer.advance, threading.Event(), []

    def slow(folder, step, state, history, keep):
        assert has_gone_on.wait(120)
        saved.append((step, [record["step"] for record in history.records]))
        save(folder, step, state, history, keep)

    def noted(trainer):
        if trainer.step == 5:
            has_gone_on.set()
        return advance(trainer)

    monkeypatch.setattr(checkpoints, "save", slow)
    monkeypatch.setattr(Trainer, "advance", noted)
    config.data.eval_limit, config.train.steps = 0, 6
    bison_jax.train_and_evaluate(config, tmp_path)
    assert saved == [(3, [2]), (6, [2, 4, 6])]  # Each has the history of its own step.


def test_a_write_that_fails_in_the_background_ends_the_run(config, tmp_path, monkeypatch):
    def full(*_):
        raise RunError("The disk is full.")

    monkeypatch.setattr(checkpoints, "save", full)
    config.train.steps = 30
    with pytest.raises(RunError, match="disk is full"):
        bison_jax.train_and_evaluate(config, tmp_path)
    assert logged(tmp_path)[-1]["step"] <= 6
    assert not (tmp_path / "model").exists()


def test_a_step_that_was_compiled_ahead_is_not_traced_again(config):
    trainer, events = trainer_of(config), []
    for step in trainer.coming_shapes():
        trainer.compile_ahead(step)
    trainer.compiler.wait()
    jax.monitoring.register_event_duration_secs_listener(lambda x, *_, **__: events.append(x))
    losses = [float(devices.first_copy(trainer.advance()).loss) for _ in range(3)]
    assert np.isfinite(losses).all()
    assert not [event for event in events if "/compile/" in event]


def test_an_accelerator_has_two_row_counts_for_a_server_and_for_second_tries(trained):
    plan = dataclasses.replace(bison_jax.load(trained).decoder().plan, platform="gpu")
    for purpose in ("is_served", "prefers_few_programs"):
        few = dataclasses.replace(plan, **{purpose: True})
        assert {few.lanes_and_rows(count, 16)[1] for count in range(1, 300)} == {4, 64}


def test_the_servers_warm_up_ends_with_the_server(trained, monkeypatch):
    engine = Engine(bison_jax.load(trained), {"strategy": None, "batch_size": None})
    warmed, has_begun = [], threading.Event()

    def warm_up(decoder, shapes):
        warmed.append(shapes)
        if len(warmed) >= 2:
            has_begun.set()
            time.sleep(0.2)

    monkeypatch.setattr(Decoder, "usual_shapes", lambda _, count: [(x, 16) for x in range(count)])
    monkeypatch.setattr(Decoder, "warm_up", warm_up)
    with engine.warming_up():
        assert has_begun.wait(60)
    assert len(warmed) < 10 and warmed[:2] == [[(0, 16)], [(1, 16)]]
