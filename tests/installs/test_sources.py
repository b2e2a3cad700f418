"""A release's source files, from an index on loopback."""

import io
import os
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vmend.cli import main
from vmend.errors import UsageError
from vmend.patching.target import find_sources

WHEEL = "vllm-0.30.0-py3-none-any.whl"
LIBRARY = 3 << 20


def wheel():
    info = "vllm-0.30.0.dist-info"
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("vllm/__init__.py", "A = 1\n")
        archive.writestr("vllm/_C.abi3.so", bytes(LIBRARY))
        archive.writestr("vllm/configs/table.json", "{}\n")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: vllm\nVersion: 0.30.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")
    return data.getvalue()


class Index(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        is_wheel = self.path.endswith(WHEEL)
        body = server.wheel if is_wheel else f'<a href="../../f/{WHEEL}">{WHEEL}</a>'.encode()
        span = server.serves_ranges and self.headers["Range"]
        self.send_response(206 if span else 200)
        if span:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            self.send_header("Content-Range", f"bytes {first}-{last}/{len(body)}")
            body = body[first : last + 1]
        self.send_header("Content-Type", "application/zip" if is_wheel else "text/html")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            server.sent += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def index(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("UV_")]:
        monkeypatch.delenv(name)
    with ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.wheel, server.sent, server.serves_ranges = wheel(), 0, True
        server.handle_error = lambda *args: None  # a client hangs up on a reply that is no range
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}/simple")
        monkeypatch.setenv("UV_NO_CONFIG", "1")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("VMEND_CACHE_DIR", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_only_the_source_files_are_kept(index, tmp_path, serves_ranges):
    index.serves_ranges = serves_ranges
    package = find_sources("0.30").package
    files = {str(p.relative_to(package)): p.read_text() for p in package.rglob("*.*")}
    assert files == {"__init__.py": "A = 1\n", "configs/table.json": "{}\n"}
    assert (index.sent < LIBRARY / 10) == serves_ranges

    index.sent = 0
    assert main(["patch", "status", "--vllm", "0.30.0"]) == 0
    assert not index.sent and not (tmp_path / "engines/0.30.0").exists()
    assert main(["engines", "remove", "0.30.0"]) == 0
    assert not package.exists()


def test_a_release_that_does_not_exist(index, tmp_path):
    with pytest.raises(UsageError, match=r"has no vLLM 0\.99\.0"):
        find_sources("0.99.0")
    assert not (tmp_path / "sources/0.99.0").exists()
