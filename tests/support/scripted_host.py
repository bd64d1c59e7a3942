"""Stands in for what a real host cannot be made to do: outages, redirects, other programs' answers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG_UP = "hang up"
SILENCE = "say nothing until the caller hangs up"


def run_object(**changes):
    progress = {"epoch": 2, "batches_done": 50, "batches_total": 100, "step": 1, "loss": 0.25}
    return {
        "id": "r1",
        "name": "cnn-mnist",
        "status": "running",
        "spec": {"epochs": 5, "model": {"name": "cnn"}, "data": {"source": "mnist"}},
        "error": None,
        "warnings": [],
        "progress": progress | {"seconds_left": 75, "compute_seconds": 3},
        "steps": [],
        "created_at": "2026-12-25T04:00:00.000000Z",
        "owner": None,
        "parent": None,
        "result": None,
    } | changes


class ScriptedHost:
    """Gives its answers in turn, the last for ever. Each is HANG_UP, SILENCE, (status, body) or that with headers."""

    def __init__(self, *answers):
        self.requests = requests = []

        class Handler(BaseHTTPRequestHandler):
            def respond(self):
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                requests.append(self)
                answer = answers[min(len(requests), len(answers)) - 1]
                if answer == SILENCE:
                    self.rfile.read()
                if answer in (HANG_UP, SILENCE):
                    return
                status, body, *headers = answer
                self.send_response(status)
                for header in headers:
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

            do_GET = do_POST = respond

            def log_message(self, *_arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_exception):
        self._server.shutdown()
        self._server.server_close()
