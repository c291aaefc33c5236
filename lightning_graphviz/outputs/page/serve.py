"""`lightning-graphviz view`: the page on loopback, for saved files."""

import logging
import socket
import threading
import webbrowser
from typing import Any

from werkzeug import Response
from werkzeug.serving import make_server

from ...storage.files import Place
from ...storage.load import load
from ...values.errors import GraphError
from .app import App
from .source import FileSource

_HOST = "127.0.0.1"


def serve(path: str, port: int, *, browse: bool) -> None:
    source = FileSource(path)
    if not Place(path).is_folder() or not source.captures({}):
        load(path)  # to refuse now, with the cause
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
