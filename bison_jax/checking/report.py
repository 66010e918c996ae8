"""Runs the checks on every host, and lays out what they found."""

import importlib.metadata
import logging
import math
import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from etils import epath

from bison_jax.checking import agreement, subject, training
from bison_jax.checking.finding import Finding
from bison_jax.errors import first_line
from bison_jax.runtime import LIBRARIES, VERSION, allocator, devices, hosts, log

_log = logging.getLogger(__name__)
_SETTINGS = (
    "JAX_PLATFORMS",
    "XLA_FLAGS",
    "LIBTPU_INIT_ARGS",
    "CUDA_VISIBLE_DEVICES",
    "BISON_HOSTS",
)


def run(size: str) -> dict[str, Any]:
    devices.start()
    with tempfile.TemporaryDirectory(prefix="bison-") as name, log.silenced(hosts.index() > 0):
        subject.write_backbone(folder := epath.Path(name), size)
        params = subject.params(folder)

        def agree(_: Sequence[int]) -> list[list[Finding]]:
            return [_found("agreement", lambda: agreement.findings(folder, params))]

        by_host = hosts.shared_out(agree, range(hosts.count()))
        findings = [
            each._replace(name=f"host {host}: {each.name}") if host else each
            for host, own in enumerate(by_host)
            for each in own
            if host == 0 or each.has_failed
        ]
        findings += _found("training", lambda: training.findings(folder, params))
    return {
        "ok": not any(each.has_failed for each in findings),
        "machine": _machine() | {"size": size},
        "findings": [_as_json(each) for each in findings],
    }


def as_text(report: dict[str, Any]) -> str:
    lines = [f"{key:<18}{value}" for key, value in report["machine"].items()] + [""]
    for each in sorted(
        report["findings"], key=lambda x: x["ok"] and x["limit"] is None
    ):  # speeds last
        verdict = "FAILED" if not each["ok"] else "" if each["limit"] is None else "ok"
        value = "" if each["value"] is None else format(float(f"{each['value']:.3g}"), ",.7g")
        limit = "" if each["limit"] is None else f", at most {each['limit']:g}"
        lines.append(f"{verdict:<7}{each['name']:<40}{value:>9}  {each['note']}{limit}")
    if report["machine"]["platform"] == "cpu":
        lines += ["", "JAX found no accelerator, so the CPU was compared with itself."]
    return "\n".join(lines)


def _found(name: str, work: Callable[[], Iterator[Finding]]) -> list[Finding]:
    """An error is a finding too, so that the report is printed all the same."""
    findings = []
    try:
        for finding in work():
            _log.info("Checked %s.", finding.name)
            findings.append(finding)
            allocator.give_back_free_memory()
    except Exception as error:
        findings.append(Finding(name, None, note=f"{type(error).__name__}: {first_line(error)}"))
    jax.clear_caches()  # A free Colab has 12 GB.
    return findings


def _as_json(finding: Finding) -> dict[str, Any]:
    value = finding.value if math.isfinite(finding.value or 0) else None
    return finding._asdict() | {"value": value, "ok": not finding.has_failed}


def _machine() -> dict[str, Any]:
    device = jax.local_devices()[0]
    return {
        "platform": devices.platform(),
        "devices": f"{devices.all_device_count()} x {device.device_kind}",
        "hosts": hosts.count(),
        "runtime": " ".join(device.client.platform_version.split()),
        "system": f"{platform.platform()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        "bison_jax": VERSION,
        **{name: importlib.metadata.version(name) for name in LIBRARIES},
        **{name: os.environ[name] for name in _SETTINGS if name in os.environ},
    }
