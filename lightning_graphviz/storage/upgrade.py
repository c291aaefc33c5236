"""Brings a record of an earlier format to today's, as it is loaded. Nothing else knows of earlier formats."""

from typing import Any

Json = dict[str, Any]

# Where each observation of version 1 has gone.
_GROUPS = {
    "forward": ["batch", "calls", "cuts", "dropouts_in_eval"],
    "loop": ["hidden", "distributed", "ddp", "scale", "skipped_steps", "batch_size", "stepped", "foreign"],
    "trouble": ["alarm", "cut_short", "after_nan", "reran_old_graph"],
    "parameters": ["unreached", "only_zeros", "switched_off", "copies", "moved", "twins"],
}
_OLD_NAMES = {"calls": "module_calls", "batch_size": "loader_batch_size"}


def from_version_1(capture: Json) -> Json:
    old = capture.get("observed")
    if old is None:
        # At first, a capture from training was told from a saved graph only by what training adds to it.
        was_judged = capture.get("findings") or capture.get("limits")
        is_from_training = was_judged or capture.get("model", {}).get("optimizers") is not None
        return capture | {"observed": {"final": True}} if is_from_training else capture
    observed = old | {"episodes": _episodes(old, capture.get("step", 0))}
    for group, fields in _GROUPS.items():
        old_names = {field: _OLD_NAMES.get(field, field) for field in fields}
        observed[group] = {field: old[name] for field, name in old_names.items() if name in old}
    return capture | {"observed": observed}


def _episodes(old: Json, step: int) -> list[Json]:
    episodes = []
    if growth := old.get("growth"):
        span = {"step": max(0, step - growth["steps"]), "until": step, "before": 1.0, "after": growth["factor"]}
        episodes.append({"kind": "grew", "names": [growth["module"]], **span})
    for leftover in old.get("leftovers", ()):
        cause = leftover.pop("after", "")
        episodes.append({**leftover, "kind": "reused", "names": leftover["parameters"], "cause": cause})
    for silence in old.get("silences", ()):
        episodes.append({"kind": "silent", "names": [silence["parameter"]], "step": silence["since"]})
    for still in old.get("standstills", ()):
        cause = still.get("dtype") or still["cause"]
        episodes.append({**still, "kind": "still", "names": still["parameters"], "cause": cause})
    return episodes
