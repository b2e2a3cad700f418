"""A Hub on loopback that serves one folder as `org/model`, and can be told to misbehave."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

REPO = "org/model"
COMMIT = "c0ffee" * 6 + "c0ff"


class Hub(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []  # (path, headers)
        self.failures = []  # (status, headers), one for each of the next requests
        self.cut_replies = 0  # how many of the next ranges break off half way
        self.shift = 0  # moves each range away from the one that was asked for
        self.drips, self.dripping = None, threading.Event()  # the suffix of files that never end
        self.has_api = self.tells_sizes = self.serves_ranges = True


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append((path, self.headers))
        if hub.failures:
            return self.reply(*hub.failures.pop(0))
        if path.startswith(f"/api/models/{REPO}/revision/") and hub.has_api:
            return self.reply(200, {}, self.listing())
        file = hub.folder.joinpath(*path.split("/")[5:])
        if not path.startswith(f"/{REPO}/resolve/") or not file.is_file():
            return self.reply(404, {})
        if hub.drips and path.endswith(hub.drips):
            return self.drip()
        data, headers = file.read_bytes(), {"X-Repo-Commit": COMMIT}
        if "Range" not in self.headers or not hub.serves_ranges:
            return self.reply(200, headers, data)
        span = self.headers["Range"].removeprefix("bytes=").split("-")
        first, last = (int(number) + hub.shift for number in span)
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        cut, hub.cut_replies = hub.cut_replies > 0, max(0, hub.cut_replies - 1)
        return self.reply(206, headers, data[first : last + 1], cut)

    def drip(self):
        self.server.dripping.set()
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        for _ in range(600):
            self.wfile.write(b" ")
            time.sleep(0.05)

    def listing(self):
        folder = self.server.folder
        files = [
            {"rfilename": str(path.relative_to(folder))}
            | ({"size": path.stat().st_size} if self.server.tells_sizes else {})
            for path in folder.rglob("*")
            if path.is_file()
        ]
        return json.dumps({"sha": COMMIT, "siblings": files}).encode()

    def reply(self, status, headers, body=b"", cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        body = body[: len(body) // 2] if cut else body
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving(folder):
    with Hub(folder) as hub:
        hub.handle_error = lambda *args: None  # a client may hang up once it has enough
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
