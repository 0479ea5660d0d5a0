"""The built page, in headless Chromium."""

import os
import shlex
import shutil
import subprocess
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from playwright.sync_api import expect, sync_playwright

ROOT = Path(__file__).parents[2]
OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
SOFTWARE_WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"]
PATIENCE_MS = 600_000
# The usual 5 s would fail a right page on a busy machine.
expect.set_options(timeout=60_000)


@pytest.fixture(scope="session")
def address():
    files = partial(SimpleHTTPRequestHandler, directory=os.environ["SAMEBITS_PAGE"])
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    program = os.environ.get("SAMEBITS_CHROMIUM") or shutil.which("chromium")
    assert program, "chromium is not on PATH; name it in SAMEBITS_CHROMIUM"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE + SOFTWARE_WEBGPU)


@pytest.fixture
def visit(browser, address):
    """Opens the page. `driver` is a script that its workers run first."""
    contexts, complaints = [], []

    def visit(query="", driver="", **options):
        context = browser.new_context(base_url=address, **options)
        contexts.append(context)
        context.set_default_timeout(PATIENCE_MS)
        if driver:
            worker = (ROOT / "demos/web/page/worker.js").read_text()
            context.route(
                "**/worker.js",
                lambda route: route.fulfill(body=driver + worker, content_type="text/javascript"),
            )
        page = context.new_page()
        page.on("pageerror", complaints.append)
        page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
        page.on("request", lambda it: it.url.startswith(address) or complaints.append(it.url))
        page.goto(f"/?{query}")
        ready = page.locator("#run-suite:enabled, #error:visible")
        expect(ready.first).to_be_visible(timeout=PATIENCE_MS)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert complaints == []


@pytest.fixture(scope="session")
def native():
    """What a command line prints when the native binary runs it on `cpu`."""

    def native(command):
        name, *arguments = shlex.split(command)
        assert name == "samebits"
        line = [os.environ["SAMEBITS_COMMAND"], *arguments, "--backend", "cpu"]
        return subprocess.run(line, check=True, capture_output=True, text=True).stdout

    return native
