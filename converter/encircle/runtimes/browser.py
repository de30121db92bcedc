"""Runs a file on LiteRT.js in headless Chromium, which gets it from a server on the loopback interface."""

import json
import os
import queue
import secrets
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

from encircle.errors import StageError
from encircle.runtimes.litert import LiteRT
from encircle.runtimes.litert_gpu import Accelerator, NoAdapterError, Slot, edges_of
from encircle.runtimes.process import running
from encircle.runtimes.runner import Array, LoadError, RunError, Runner, Runs

Message = tuple[str, bytes]
"""The page posts a kind, such as "output" or "error", and its bytes."""
_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = (
    *("--headless", "--no-first-run", "--enable-logging=stderr", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
)
_FLAGS_BY_ACCELERATOR = {
    "wasm": ("--disable-gpu",),
    "webgpu": ("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"),
}


class NoBrowserError(StageError):
    """This machine lacks Chromium or LiteRT.js."""


class Browser(Runner):
    title = "LiteRT.js in Chromium"

    def __init__(self, accelerator: str = "wasm") -> None:
        self.accelerator = accelerator
        self.remark = "on WebGPU" if accelerator == "webgpu" else "on WebAssembly"
        self.tolerance = Accelerator.tolerance if accelerator == "webgpu" else 0.0
        self.seconds: list[float] = []
        """The page has measured these for its runs."""

    def for_inner_tensors(self) -> Runner:
        """Inner tensors may have types that LiteRT.js cannot hand out."""
        return LiteRT(xnnpack=True)

    def execute(self, model: Path, runs: Runs) -> Iterator[Array]:
        """The browser is a process of its own already."""
        return self.run(str(model), runs)

    def run(self, model: str, runs: Runs) -> Iterator[Array]:
        with tempfile.TemporaryDirectory(prefix="encircle-") as folder:
            site = Path(folder, "site")
            site.mkdir()
            shutil.copy(Path(__file__).with_name("browser.html"), site / "index.html")
            (site / "model").symlink_to(Path(model).absolute())
            (site / "litertjs").symlink_to(litert_js())
            chromium, (inputs, outputs) = find_chromium(), edges_of(model)
            given = [_saved(site, number, inputs, arrays) for number, arrays in enumerate(runs)]
            job = {"accelerator": self.accelerator, "runs": given, "outputs": [key for key, _ in outputs]}
            (site / "job.json").write_text(json.dumps(job), encoding="utf-8")
            with opened(chromium, site, *_FLAGS_BY_ACCELERATOR[self.accelerator]) as messages:
                results = self._outputs(messages)
        for data, (_, slot) in zip(results, outputs * len(given), strict=True):
            yield np.frombuffer(data, slot["dtype"]).reshape(slot["shape"])

    def _outputs(self, messages: queue.Queue[Message]) -> list[bytes]:
        results, is_loaded = [], False
        while (message := messages.get())[0] != "done":
            kind, body = message
            if kind == "no-adapter":
                raise NoAdapterError("Chromium found no adapter for WebGPU")
            if kind == "error":
                cause = " ".join(body.decode(errors="replace").split())[:300]
                if is_loaded:
                    raise RunError(f"{self.title} cannot run it {self.remark}: {cause}")
                raise LoadError(f"{self.title} cannot load it {self.remark}: {cause}")
            is_loaded = True
            results += [body] if kind == "output" else []
            self.seconds += [float(body)] if kind == "seconds" else []
        return results


def _saved(site: Path, run: int, inputs: list[tuple[str, Slot]], arrays: Any) -> list[dict[str, object]]:
    """Write the inputs of one run into `site`, and return what the page needs to know of them."""
    described: list[dict[str, object]] = []
    for index, ((name, _), array) in enumerate(zip(inputs, arrays, strict=True)):
        file = f"input-{run}-{index}"
        array.tofile(site / file)
        described.append({"name": name, "file": file, "type": array.dtype.name, "shape": array.shape})
    return described


def find_chromium() -> str:
    if program := next(filter(None, map(shutil.which, _PROGRAMS)), None):
        return program
    raise NoBrowserError("Chromium is not on the PATH")


def litert_js() -> Path:
    """Return npm's folder @litertjs, in the folder that LITERT_JS names or else where Node.js would look for it."""
    named = os.environ.get("LITERT_JS")
    for folder in [Path(named)] if named else [Path.cwd(), *Path.cwd().parents]:
        if (packages := folder.absolute() / "node_modules/@litertjs").joinpath("core").is_dir():
            return packages
    raise NoBrowserError("LiteRT.js was not found: npm install @litertjs/core, here or in the folder LITERT_JS names")


@contextmanager
def opened(chromium: str, site: Path, *flags: str) -> Iterator[queue.Queue[Message]]:
    """Open the index.html of `site`, and yield what it posts. The address is secret, as others share loopback."""
    messages: queue.Queue[Message] = queue.Queue()
    prefix = f"/{secrets.token_hex()}/"
    handler = partial(_Handler, prefix=prefix, messages=messages, directory=str(site))
    # Chromium's sandbox does not start for root.
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        tempfile.TemporaryDirectory(prefix="encircle-", ignore_cleanup_errors=True) as profile,
    ):
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}{prefix}"
        command = [chromium, *_FLAGS, *flags, *as_root, f"--user-data-dir={profile}", address]
        try:
            with running(command, Path(profile), lambda ending: messages.put(("error", f"Chromium {ending}".encode()))):
                yield messages
        finally:
            server.shutdown()


class _Handler(SimpleHTTPRequestHandler):
    extensions_map = {".js": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

    def __init__(self, *arguments: Any, prefix: str, messages: queue.Queue[Message], directory: str) -> None:
        self.prefix, self.messages = prefix, messages
        super().__init__(*arguments, directory=directory)

    def parse_request(self) -> bool:
        if not super().parse_request():
            return False
        if not self.path.startswith(self.prefix):
            self.send_error(HTTPStatus.NOT_FOUND)
            return False
        self.path = self.path.removeprefix(self.prefix[:-1])
        return True

    def do_POST(self) -> None:
        if self.path == "/alive":
            self.rfile.read(1)
            self.messages.put(("error", b"the page crashed"))
            return
        self.messages.put((self.path[1:], self.rfile.read(int(self.headers.get("Content-Length", 0)))))
        self.send_response(HTTPStatus.NO_CONTENT)
        self.end_headers()

    def log_message(self, format: str, *arguments: Any) -> None:
        """Requests are not worth a line on the user's terminal."""
