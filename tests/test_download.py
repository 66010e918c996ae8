"""The downloader, against a server on loopback."""

import functools
import hashlib
import http.server
import json
import threading
import zipfile

import pytest
from support import python

from bison_jax import UserError
from bison_jax.data import archives, download


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves good.zip and wrong.zip. Gives a function from names to addresses, and the requests."""
    served, requests = tmp_path / "served", []
    served.mkdir()
    with zipfile.ZipFile(served / "good.zip", "w") as archive:
        archive.writestr("set/data.txt", "content")
    (served / "wrong.zip").write_text("something else")
    checksum = hashlib.sha256((served / "good.zip").read_bytes()).hexdigest()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    monkeypatch.setenv("BISON_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    handler = functools.partial(Handler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{httpd.server_port}"
        yield lambda *names: [download.Address(f"{root}/{n}", checksum) for n in names], requests
        httpd.shutdown()


def test_it_falls_back_to_a_later_address_and_downloads_once(server):
    addresses, requests = server
    for _ in range(2):
        folder = download.locate("set", "data.txt", addresses("gone.zip", "wrong.zip", "good.zip"))
        assert archives.read_text(folder, "data.txt")[0] == "content"
    assert requests == ["/gone.zip", "/wrong.zip", "/good.zip"]


def test_a_failure_says_where_to_put_the_file_and_leaves_nothing(server, tmp_path):
    addresses, _ = server
    with pytest.raises(
        UserError, match=r"(?s)gone.zip: .*404.*wrong.zip: its SHA256.*by hand"
    ) as error:
        download.locate("set", "data.txt", addresses("gone.zip", "wrong.zip"))
    assert str(error.value).endswith(f"{tmp_path / 'data/set'}.")
    assert not list(tmp_path.glob("data/set/*"))


def test_a_gated_model_names_the_token(tmp_path):
    class Gate(http.server.BaseHTTPRequestHandler):
        """As the hub: it describes a gated model to anyone, and refuses its files."""

        def do_GET(self):
            files = [{"rfilename": "config.json"}]
            described = {"id": "a/b", "sha": 40 * "0", "siblings": files}
            listed = [{"type": "file", "path": "config.json", "size": 1, "oid": 40 * "1"}]
            is_open = self.path.startswith("/api/")
            content = json.dumps(listed if "/tree/" in self.path else described).encode() * is_open
            self.send_response(200 if is_open else 401)
            if not is_open:
                self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", len(content))
            self.end_headers()
            self.wfile.write(content)

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gate) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{httpd.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_XET": "1"}
        run = python("-m", "bison_jax.generate", "--model", "a/b", "--text", "a", env=env)
        httpd.shutdown()
    assert (run.returncode, "a/b is gated" in run.stderr, "HF_TOKEN" in run.stderr) == (
        2,
        True,
        True,
    )
