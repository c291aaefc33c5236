"""The Autograd tab. Every TensorBoard launch imports this file, so all else waits for the first request."""

import threading
from typing import Any

from tensorboard.plugins.base_plugin import FrontendMetadata, TBPlugin

from . import PLUGIN_NAME


class AutogradPlugin(TBPlugin):  # type: ignore[misc]
    plugin_name = PLUGIN_NAME

    def __init__(self, context: Any) -> None:
        self._context = context
        self._app: Any = None
        self._lock = threading.Lock()

    def is_active(self) -> bool:
        return False  # TensorBoard itself shows the tab once there is data under our name

    def frontend_metadata(self) -> Any:
        return FrontendMetadata(es_module_path="/index.js", tab_name="Autograd")

    def get_plugin_apps(self) -> dict[str, Any]:
        return {"/*": self._serve}

    def _serve(self, environ: dict[str, Any], start_response: Any) -> Any:
        with self._lock:
            if self._app is None:
                from ..page.app import App
                from .source import EventSource

                self._app = App(EventSource(self._context.data_provider))
        return self._app(environ, start_response)
