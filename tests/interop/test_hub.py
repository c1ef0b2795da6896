"""One cache for `huggingface_hub` and for us, filled from a stand-in for the hub."""

import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from huggingface_hub import _CACHED_NO_EXIST, scan_cache_dir, try_to_load_from_cache
from support import FIXTURES, binary

MODEL = FIXTURES / "llama/model"
FILES = sorted(file.name for file in MODEL.iterdir())
WEIGHTS = "model.safetensors"
CONTENT = (MODEL / WEIGHTS).read_bytes()
XET_HASH = "0123456789abcdef" * 4
# The weights as one uncompressed chunk.
XORB = 2 * (b"\0" + len(CONTENT).to_bytes(3, "little")) + CONTENT
DOWNLOAD = """
import sys
from huggingface_hub import hf_hub_download
for name in sys.argv[2:]:
    print(hf_hub_download(sys.argv[1], name))
"""
SNAPSHOT = "from huggingface_hub import snapshot_download; snapshot_download('me/tiny')"


class Handler(BaseHTTPRequestHandler):
    """Every repository has the Llama fixture, with its weights in Xet's storage."""

    def do_GET(self):
        if self.server.is_busy:
            self.reply(429, b"", {"Retry-After": 0})
        elif "/revision/" in self.path:
            self.reply(200, json.dumps({"id": "me/tiny", "sha": self.server.commit}).encode())
        elif "/tree/" in self.path:
            files = [{"type": "file", "path": name, "size": 0, "oid": name} for name in FILES]
            self.reply(200, json.dumps(files).encode())
        elif "xet-read-token" in self.path:
            url, expiry = self.server.url, 2**32
            headers = {
                "X-Xet-Cas-Url": url,
                "X-Xet-Access-Token": "xet",
                "X-Xet-Token-Expiration": expiry,
            }
            access = {"casUrl": url, "accessToken": "xet", "exp": expiry}
            self.reply(200, json.dumps(access).encode(), headers)
        elif "/v2/reconstructions/" in self.path:
            self.reconstruction()
        elif self.path == "/xorb":
            self.server.fetched.append(WEIGHTS)
            self.reply(206, XORB)
        else:
            self.resolve(MODEL / Path(self.path).name)

    do_HEAD = do_GET

    def resolve(self, file):
        headers = {"X-Repo-Commit": self.server.commit}
        if not file.is_file():
            self.reply(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        elif file.name == WEIGHTS:
            headers["Location"] = "/only-over-xet"
            headers["X-Linked-Etag"] = f'"{hashlib.sha256(CONTENT).hexdigest()}"'
            headers["X-Linked-Size"] = len(CONTENT)
            headers["X-Xet-Hash"] = XET_HASH
            headers["X-Xet-Refresh-Route"] = f"{self.server.url}/api/xet-read-token/main"
            self.reply(302, b"", headers)
        else:
            if self.command == "GET":
                self.server.fetched.append(file.name)
            body = file.read_bytes()
            etag = hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()
            self.reply(200, body, headers | {"ETag": f'"{etag}"'})

    def reconstruction(self):
        if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return self.reply(416, b"")
        chunks = {"start": 0, "end": 1}
        ranges = [{"chunks": chunks, "bytes": {"start": 0, "end": len(XORB) - 1}}]
        plan = {
            "offset_into_first_range": 0,
            "terms": [{"hash": XET_HASH, "unpacked_length": len(CONTENT), "range": chunks}],
            "xorbs": {XET_HASH: [{"url": f"{self.server.url}/xorb", "ranges": ranges}]},
        }
        self.reply(200, json.dumps(plan).encode())

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


class Hub(ThreadingHTTPServer):
    def __init__(self, home):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.home, self.cache, self.commit, self.fetched = home, home / "hub", "a" * 40, []
        self.is_busy = False
        (home / "data.txt").write_text("the cat sat on the mat")

    def run(self, command, offline):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_HOME": str(self.home), "HF_ENDPOINT": self.url, "NO_PROXY": "127.0.0.1"}
        env |= {"HF_HUB_OFFLINE": str(int(offline)), "HF_HUB_DISABLE_TELEMETRY": "1"}
        done = subprocess.run(command, cwd=self.home, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def ours(self, model, offline=False):
        return self.run([binary(), "eval", "--model", model, "--data", "data.txt"], offline)

    def quantize(self, model, out):
        """Unlike `eval`, this also asks for files that the model does not have."""
        flags = ["--model", model, "--quantize", "int8", "--out", out]
        self.run([binary(), "quantize", *flags], offline=False)
        return (self.home / out / WEIGHTS).read_bytes()

    def pythons(self, repo, names=FILES, offline=False):
        paths = self.run([sys.executable, "-c", DOWNLOAD, repo, *names], offline).splitlines()
        for name, path in zip(names, paths, strict=True):
            assert Path(path).read_bytes() == (MODEL / name).read_bytes()
        return Path(paths[0]).parent


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        yield hub
        hub.shutdown()


def test_python_reads_the_cache_that_we_write(hub):
    hub.quantize("me/tiny", "out")
    names = hub.fetched.copy()
    assert {"config.json", "tokenizer.json", WEIGHTS} <= set(names)
    for offline in [True, False]:
        hub.pythons("me/tiny", names, offline)
    assert hub.fetched == names

    scan = scan_cache_dir(hub.cache)
    (repo,) = scan.repos
    assert not scan.warnings and repo.nb_files == len(names)
    assert repo.refs["main"].commit_hash == hub.commit
    assert try_to_load_from_cache("me/tiny", "chat_template.jinja", hub.cache) is _CACHED_NO_EXIST


def test_we_read_pythons_cache_and_leave_its_shared_store_alone(hub):
    expected = hub.ours(MODEL)
    one, other = hub.pythons("me/tiny"), hub.pythons("me/twin")
    shared = (one / WEIGHTS).resolve()
    assert shared == (other / WEIGHTS).resolve() and shared.name == XET_HASH
    hub.fetched.clear()
    assert hub.ours("me/tiny", offline=True) == hub.ours("me/tiny") == expected
    hub.commit = "b" * 40
    assert hub.ours("me/tiny") == expected and not hub.fetched

    shared.chmod(0o644)
    shared.write_bytes(b"cut")
    assert hub.ours("me/tiny") == expected and hub.fetched == [WEIGHTS]
    assert (other / WEIGHTS).read_bytes() == b"cut"
    hub.pythons("me/tiny", [WEIGHTS], offline=True)
    assert not scan_cache_dir(hub.cache).warnings


def test_pythons_snapshot_serves_unchanged_even_when_the_hub_is_busy(hub):
    def entries():
        return {path: path.lstat().st_ctime_ns for path in hub.cache.rglob("*")}

    expected = hub.quantize(MODEL, "expected")
    hub.run([sys.executable, "-c", SNAPSHOT], offline=False)
    before = entries()
    for hub.is_busy in [True, False]:
        assert hub.quantize("me/tiny", f"busy-{hub.is_busy}") == expected
    assert entries() == before
