import contextlib
import functools
import importlib.util
import os
import shutil

import pytest

# Not every environment has these, and the other tests must still be collected there.
collect_ignore_glob = [] if all(map(importlib.util.find_spec, ["playwright", "jupyterlab"])) else ["test_*.py"]
PATIENCE = int(os.environ.get("CUDADOC_BROWSER_SECONDS", "120")) * 1000  # only a failing test waits that long
# Refusing other hosts by a route would turn off the cache, which makes each reload slow.
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium")
    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[ONLY_LOOPBACK])


@pytest.fixture(scope="session")
def start_server(tmp_path_factory):
    """Starts each front end's server once."""
    from tests.browser.lab import Server

    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda app: stack.enter_context(Server(tmp_path_factory.mktemp(app), app=app)))


@pytest.fixture
def app():
    """A test that is to run in Notebook 7 too has the mark `lab.in_both_front_ends`."""
    return "jupyterlab"


@pytest.fixture
def server(browser, start_server, app):
    if not importlib.util.find_spec(app):
        pytest.skip(f"needs {app}")
    running = start_server(app)
    (running.folder / "hold").unlink(missing_ok=True)
    return running


@pytest.fixture
def open_tab(browser, server, tmp_path):
    """Opens a notebook in place of the one before. The page may ask no other host, and show no dialog of a script's."""
    from tests.browser.lab import Tab

    context = browser.new_context(viewport={"width": 1200, "height": 1000})
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE)
    surprises = []
    context.on("request", lambda it: it.url.startswith((server.url, "blob:", "data:")) or surprises.append(it.url))

    def answer(dialog):
        if dialog.type == "beforeunload":  # JupyterLab asks before it leaves unsaved outputs
            dialog.accept()
        else:
            surprises.append(dialog.message)
            dialog.dismiss()

    context.on("dialog", answer)
    context.on("weberror", lambda event: "cudadoc" in (event.error.stack or "") and surprises.append(event.error.stack))

    def opened(name):
        for page in context.pages:
            page.close()
        return Tab(context.new_page(), server, name)

    yield opened
    for page in context.pages:
        page.screenshot(path=tmp_path / "last.png")  # for whoever looks into a failure
    context.close()
    server.stop_kernels()
    assert not surprises
