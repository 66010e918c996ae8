"""Runs the checks on every host, and lays out their findings."""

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

from bison_jax.checking import agreement, default_recipe, subject, training
from bison_jax.checking.finding import Finding
from bison_jax.errors import first_line
from bison_jax.models.layers import Params
from bison_jax.runtime import LIBRARIES, VERSION, allocator, devices, hosts, log

_log = logging.getLogger(__name__)

_REPORTED_ENVIRONMENT_VARIABLES = (
    "JAX_PLATFORMS",
    "XLA_FLAGS",
    "LIBTPU_INIT_ARGS",
    "CUDA_VISIBLE_DEVICES",
    "BISON_HOSTS",
)


def run_checks(size: str) -> dict[str, Any]:
    """Checks an encoder of this size, and returns the report as `check --json` prints it."""
    devices.start()
    with (
        tempfile.TemporaryDirectory(prefix="bison-") as folder_name,
        log.silenced(hosts.index() > 0),
    ):
        backbone = epath.Path(folder_name)
        subject.write_backbone(backbone, size)
        params = subject.params(backbone)
        findings = _agreement_of_all_hosts(backbone, params)
        findings += _collect_findings("training", lambda: training.findings(backbone, params))
        findings += _collect_findings("default recipe", lambda: default_recipe.findings(backbone))
    return {
        "ok": not any(finding.has_failed for finding in findings),
        "machine": _describe_machine() | {"size": size},
        "findings": [_as_json(finding) for finding in findings],
    }


def format_report(report: dict[str, Any]) -> str:
    """Lays the report out as text: the machine, then the checks, and then the speeds."""
    lines = [f"{key:<18}{value}" for key, value in report["machine"].items()]
    lines.append("")
    checks = [finding for finding in report["findings"] if not _is_measurement(finding)]
    measurements = [finding for finding in report["findings"] if _is_measurement(finding)]
    lines += [_format_finding(finding) for finding in checks + measurements]
    if report["machine"]["platform"] == "cpu":
        lines += ["", "JAX found no accelerator, so the CPU was compared with itself."]
    return "\n".join(lines)


def _is_measurement(finding: dict[str, Any]) -> bool:
    return finding["ok"] and finding["limit"] is None


def _format_finding(finding: dict[str, Any]) -> str:
    if _is_measurement(finding):
        verdict = ""
    elif finding["ok"]:
        verdict = "ok"
    else:
        verdict = "FAILED"
    value = ""
    if finding["value"] is not None:
        # It has three significant digits, but 12345 is written 12,300 and not 1.23e+04.
        rounded = float(f"{finding['value']:.3g}")
        value = f"{rounded:,.7g}"
    line = f"{verdict:<7}{finding['name']:<40}{value:>9}  {finding['note']}"
    if finding["limit"] is not None:
        line += f", at most {finding['limit']:g}"
    return line


def _agreement_of_all_hosts(backbone: epath.Path, params: Params) -> list[Finding]:
    """Returns all findings of the first host, and the failures of the others."""

    def check_this_host(_: Sequence[int]) -> list[list[Finding]]:
        return [_collect_findings("agreement", lambda: agreement.findings(backbone, params))]

    # With as many items as hosts, each host gets exactly one.
    findings_by_host = hosts.distribute(check_this_host, range(hosts.count()))
    findings = list(findings_by_host[0])
    for host in range(1, len(findings_by_host)):
        for finding in findings_by_host[host]:
            if finding.has_failed:
                findings.append(finding._replace(name=f"host {host}: {finding.name}"))
    return findings


def _collect_findings(name: str, checks: Callable[[], Iterator[Finding]]) -> list[Finding]:
    """Runs the checks. An error becomes a finding too, so that the report is printed anyway."""
    findings = []
    try:
        for finding in checks():
            _log.info("Checked %s.", finding.name)
            findings.append(finding)
            allocator.give_back_free_memory()
    except Exception as error:
        findings.append(Finding(name, None, note=f"{type(error).__name__}: {first_line(error)}"))
    jax.clear_caches()  # This frees memory, of which a free Colab has only 12 GB.
    return findings


def _as_json(finding: Finding) -> dict[str, Any]:
    fields = finding._asdict()
    if finding.value is not None and not math.isfinite(finding.value):
        fields["value"] = None  # JSON has no infinity and no NaN.
    fields["ok"] = not finding.has_failed
    return fields


def _describe_machine() -> dict[str, Any]:
    device = jax.local_devices()[0]
    machine = {
        "platform": devices.platform(),
        "devices": f"{devices.all_device_count()} x {device.device_kind}",
        "hosts": hosts.count(),
        "runtime": " ".join(device.client.platform_version.split()),
        "system": f"{platform.platform()}, {os.cpu_count()} cores",
        "python": platform.python_version(),
        "bison_jax": VERSION,
    }
    for library in LIBRARIES:
        machine[library] = importlib.metadata.version(library)
    for variable in _REPORTED_ENVIRONMENT_VARIABLES:
        if variable in os.environ:
            machine[variable] = os.environ[variable]
    return machine
