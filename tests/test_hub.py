"""A model's name is told from a path, and a hub that stalls is not waited for."""

import http.server
import re
import socket
import threading

import pytest
from huggingface_hub import constants, hf_api
from support import ROOT, TINY

from bison_jax import UserError
from bison_jax.models import hub

COMMIT = "a" * 40
NAMED_MODEL = re.compile(
    r'(?:name"?\s*[=:]|example=|backbone =|^[A-Z_]+ =) ?"([\w-]+/[\w.-]+)"', re.M
)


def test_a_local_folder_hides_no_model_that_the_package_names(tmp_path, monkeypatch):
    files = [*(ROOT / "configs").glob("*.py"), *(ROOT / "bison_jax").rglob("*.py")]
    names = {name for file in files for name in NAMED_MODEL.findall(file.read_text())}
    assert {TINY, "openai-community/gpt2", "almanach/camembert-base"} < names
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_fetch", lambda *_: tmp_path / COMMIT)
    for name in names:
        (tmp_path / name).mkdir(parents=True)
        assert hub.commit_of(name, hub.local_folder(name, False, revision="main")) == COMMIT


def test_a_model_that_lies_in_such_a_folder_is_still_found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hub, "_fetch", None)
    (tmp_path / "google/run").mkdir(parents=True)
    (tmp_path / "google/run/config.json").touch()
    assert str(hub.local_folder("google/run", True)) == "google/run"
    with pytest.raises(UserError, match="There is no folder google/run/modl"):
        hub.local_folder("google/run/modl", True)


@pytest.fixture(params=["/api/", "/tree/"])
def stalled_requests(request, tmp_path, monkeypatch):
    """Stands in for a hub that stalls at once, or at the list of files. One model is cached."""
    stalled, is_over = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = f'{{"id": "someone/model", "sha": "{COMMIT}"}}'.encode()
            status = 200
            if request.param in self.path:
                stalled.append(self.path)
                is_over.wait(30)
                status = 404
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    cached = tmp_path / "models--someone--cached"
    (cached / "snapshots" / COMMIT).mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        (cached / "snapshots" / COMMIT / name).touch()
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hub, "_WAIT_SECONDS", 0.3)
        monkeypatch.setattr(hub, "_WAIT_SECONDS_IF_CACHED", 0.3)
        monkeypatch.setattr(hub, "_answers", {})
        yield stalled
        is_over.set()
        server.shutdown()


def test_a_hub_that_stalls_gives_way_to_the_cache_or_to_an_error(stalled_requests):
    folders = [hub.local_folder("someone/cached", with_weights) for with_weights in (False, True)]
    assert [folder.name for folder in folders] == [COMMIT, COMMIT]
    assert len(stalled_requests) <= 1  # It is waited for only once.
    with pytest.raises(UserError, match="does not answer, and the cache has no whole copy"):
        hub.local_folder("someone/other", with_weights=False)


@pytest.mark.parametrize("is_offline", [True, False])
def test_a_cached_commit_needs_no_network(stalled_requests, monkeypatch, caplog, is_offline):
    """A run keeps to a commit. A cache that was copied has no list of that commit's files."""
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{refusing.getsockname()[1]}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(hf_api.api, "endpoint", address)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert hub.local_folder("someone/cached", True, revision=COMMIT).name == COMMIT
    assert ("does not answer" in caplog.text) != is_offline
