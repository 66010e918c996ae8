"""`check` passes a sound machine, and catches planted faults."""

import json

import jax
import pytest
from test_hosts import finish, start_two

from bison_jax.models import products
from bison_jax.training.running import arithmetic
from bison_jax.training.workdir import checkpoints


@pytest.mark.slow
def test_two_hosts_of_two_devices_pass_and_one_reports():
    words = ["-m", "bison_jax.check", "--size", "tiny", "--json"]
    statuses, ((first, _), (second, _)) = ended = finish(start_two(words, words))
    assert (statuses, "{" in second) == ([0, 0], False), ended
    report = json.loads(first[first.index("{") :])
    assert (report["ok"], report["machine"]["hosts"]) == (True, 2)
    assert sum(each["limit"] is not None for each in report["findings"]) == 13


def test_planted_faults_are_caught_each_by_its_own_check(command, monkeypatch):
    restore, product = checkpoints.restore, products.product

    def without_moments(*arguments):
        state, history = restore(*arguments)
        return state._replace(optimizer=jax.tree.map(lambda x: x // 2, state.optimizer)), history

    def with_a_wrong_product(dtype, subscripts, a, b):
        is_wrong = (dtype, subscripts) == ("bfloat16", "bhqk,bhkd->bhqd")
        return product(dtype, subscripts, a, b) * (9 if is_wrong else 1)

    monkeypatch.setattr(checkpoints, "restore", without_moments)
    monkeypatch.setattr(products, "product", with_a_wrong_product)
    monkeypatch.setattr(arithmetic, "work_at", lambda *_: 1 / 0)
    status, output, errors = command("check", "--size", "tiny")
    failed = [line[7:47].strip() for line in output.splitlines() if line.startswith("FAILED")]
    assert status == 1 and "This machine failed" in errors
    assert {"bfloat16 logits", "bfloat16 gradients", "resuming", "training"} <= set(failed), output
    assert not any(name.startswith(("float32", "learning", "agreement")) for name in failed)
    assert "ok     default recipe, learning" in output
    assert "ZeroDivisionError" in output and "jaxlib" in output
