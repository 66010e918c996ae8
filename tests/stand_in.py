"""A stand-in on loopback for a server with OpenAI's chat route."""

import contextlib
import http.server
import json
import threading
from typing import NamedTuple


class Raw(NamedTuple):
    status: int
    body: object = None
    headers: tuple = (("retry-after-ms", "1"),)


@contextlib.contextmanager
def chat_server(reply):
    """`reply` maps the last message to a text, a choice or a `Raw` response."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            source = body["messages"][-1]["content"]
            server.requests.append(body | {"headers": str(self.headers), "source": source})
            answer = reply(source)
            if isinstance(answer, str):
                answer = {"message": {"role": "assistant", "content": answer}}
            if not isinstance(answer, Raw):
                answer = Raw(200, {"choices": [{"finish_reason": "stop"} | answer]})
            content = json.dumps(answer.body).encode()
            with contextlib.suppress(OSError):  # The client may have given up.
                self.send_response(answer.status)
                self.send_header("content-type", "application/json")
                self.send_header("content-length", str(len(content)))
                for name, value in answer.headers:
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler, False) as server:
        server.request_queue_size = 128
        server.server_bind()
        server.server_activate()
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
