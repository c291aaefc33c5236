"""Real servers on loopback, and a browser page that fails its test on any console error."""

import re
import subprocess
import sys
from contextlib import contextmanager

LOADERS = {"fast loader": ["--load_fast=true"], "Python loader": ["--load_fast=false", "--path_prefix=/a/b"]}


@contextmanager
def serving(*command):
    """Run a server that prints its address, and yield that."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            said = []
            for line in process.stdout:
                said.append(line)
                if address := re.search(r"at (http://127\.0\.0\.1:\d+/\S*)", line):
                    yield address[1]
                    return
            raise AssertionError("".join(said))
        finally:
            process.terminate()


def tensorboard(logdir, *flags):
    fixed = ["--host=127.0.0.1", "--port=0", "--reload_interval=1"]
    return serving(sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", *fixed, *flags)


def viewer(path):
    return serving(sys.executable, "-m", "lightning_graphviz", "view", str(path), "--no-browser")


@contextmanager
def opened(browser, url, expected=(), **options):
    """`expected` holds parts of the errors that the test means to cause."""
    context = browser.new_context(viewport={"width": 1440, "height": 900}, **options)
    page, errors = context.new_page(), []
    page.set_default_timeout(20_000)
    page.on("console", lambda message: message.type == "error" and errors.append(f"{message.text} {message.location}"))
    page.on("pageerror", lambda error: errors.append(str(error)))
    home = ("http://127.0.0.1:", "data:", "blob:")
    page.on("request", lambda request: request.url.startswith(home) or errors.append(f"left for {request.url}"))
    try:
        page.goto(url)
        yield page
    finally:
        context.close()
    expected = (*expected, "/font-roboto/")  # TensorBoard asks for its own fonts without --path_prefix
    unexpected = [error for error in errors if not any(part in error for part in expected)]
    assert not unexpected, unexpected
