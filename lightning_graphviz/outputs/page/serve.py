"""`lightning-graphviz view`: the page on loopback, for saved files."""

import logging
import shlex
import socket
import threading
import webbrowser
from typing import Any

from werkzeug import Response
from werkzeug.serving import make_server

from ...storage.files import Place
from ...storage.folders import holds_event_files
from ...storage.load import load
from ...values.errors import GraphError
from .app import App
from .source import FileSource

_HOST = "127.0.0.1"


def _advice_for_no_graphs(path: str) -> str:
    if holds_event_files(Place(path)):
        return (
            f"{path} holds event files, but no capture.json. To see the graphs in them, run "
            f"`tensorboard --logdir {shlex.quote(path)}` and open its Autograd tab"
        )
    return (
        f"there is no capture.json in {path} or below it, and no torchviz file. Train with "
        "`Trainer(callbacks=[GraphCallback()])`, then view the folder of its logs, such as lightning_logs"
    )


def serve(path: str, port: int, *, browse: bool) -> None:
    source = FileSource(path)
    if not Place(path).is_folder():
        load(path)  # to refuse now, with the cause
    elif not source.captures({}):
        raise GraphError(_advice_for_no_graphs(path))
    app = App(source)

    def guarded(environ: dict[str, Any], start_response: Any) -> Any:
        """Another site may point its own name at loopback."""
        local = environ.get("HTTP_HOST", "").partition(":")[0] in (_HOST, "localhost")
        return (app if local else Response("Only for localhost.", 403))(environ, start_response)

    try:
        listener = socket.create_server((_HOST, port))
    except (OSError, OverflowError) as error:
        raise GraphError(f"cannot listen on port {port}: {error}") from None
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    with listener:
        url = f"http://{_HOST}:{listener.getsockname()[1]}/"
        server = make_server(_HOST, port, guarded, threaded=True, fd=listener.fileno())
        print(f"Serving at {url} (Ctrl-C stops it)", flush=True)
        if browse:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()
        server.serve_forever()
