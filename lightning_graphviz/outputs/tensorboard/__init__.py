"""TensorBoard: what we write to event files, and the plugin that reads it back.

Every TensorBoard launch imports this package, so it imports nothing.
"""

PLUGIN_NAME = "lightning_graphviz"
HISTORY_PLUGIN_NAME = "lightning_graphviz_history"
HISTORY_TAG = "autograd/history"
HISTORY_TAIL_TAG = "autograd/history/tail"  # its latest spans
