"""Opens the served page and the exported page in Chromium, at the width of a phone."""

import contextlib
import functools
import http.server
import shutil
import socket
import threading
from dataclasses import replace

import uvicorn
from playwright.sync_api import expect, sync_playwright
from support import QUIET_BROWSER, ROOT, need

import bison_jax
from bison_jax.config import with_values
from bison_jax.inference.calibration import Calibration
from bison_jax.inference.chances import Confidence
from bison_jax.serving.access import Access
from bison_jax.serving.app import make_app
from bison_jax.serving.engine import Engine
from bison_jax.training.running.preparing import starting_point

PHONE = {"width": 360, "height": 700}
MARKUP = "<img src=x onerror=alert(1)> & <b>bold</b>"


def with_settings(model, **settings):
    return model.with_codec(replace(model.codec, settings=replace(model.settings, **settings)))


def released(name, **settings):
    return with_settings(bison_jax.load(ROOT / "tests/released" / name / "model"), **settings)


def untrained_editor(backbone):
    """This model copies most of its source, as a pointer does before it is trained."""
    values = {
        "model.name": backbone,
        "data.max_source_length": 32,
        "data.max_target_length": 32,
        "data.cut": "nothing",
    }
    start = starting_point(with_values(bison_jax.Config(), values))
    codec = start.model.codec
    statistics = replace(codec.statistics, split_above=10, passes_markers=True, passes_symbols=True)
    codec = replace(codec.with_vocabulary(codec.always_in_head), statistics=statistics)
    start = start._replace(model=start.model.with_codec(codec))
    model = start.model.with_params(start.initial_params())
    return replace(model, confidence=Confidence(Calibration(0.5, 1.0)))


@contextlib.contextmanager
def chromium():
    program = shutil.which("chromium")
    need(program, "needs Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET_BROWSER)


@contextlib.contextmanager
def page_at(browser, address):
    """Yields a page, which must raise no error and must ask no other host for anything."""
    page = browser.new_page(viewport=PHONE, reduced_motion="reduce")
    page.context.grant_permissions(["clipboard-read"])
    page.requests = []
    errors = []
    page.on("request", lambda request: page.requests.append(request))
    page.on("pageerror", lambda error: errors.append(error))
    try:
        page.goto(address)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    finally:
        page.close()
    assert not errors
    assert all(request.url.startswith(address) for request in page.requests)


@contextlib.contextmanager
def served_page(browser, model, key=""):
    app = make_app(Engine(model, {"strategy": None, "batch_size": 1}), "model", Access(key))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with page_at(browser, f"http://127.0.0.1:{listener.getsockname()[1]}/") as page:
                yield page
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def folder_page(browser, folder):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            with page_at(browser, f"http://127.0.0.1:{server.server_port}/") as page:
                yield page
        finally:
            server.shutdown()


def explained(page):
    """Returns the bodies with which the served page has asked for outputs."""
    return [request.post_data_json for request in page.requests if request.url.endswith("explain")]


def settle(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator("#status")).to_be_empty()


def say(page, *texts):
    for text in texts:
        page.fill("#reply", text)
        page.press("#reply", "Enter")
        settle(page)


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")
