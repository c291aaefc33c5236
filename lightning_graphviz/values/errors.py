"""The one error and the one warning that this package gives."""


class GraphError(ValueError):
    """A graph could not be traced, read or drawn; or, under `strict`, it has a fault."""


class GraphWarning(UserWarning):
    """A finding, or a failure of the callback that training has outlived."""


def explain(error: BaseException) -> str:
    """An exception as one line, with its type unless the message is ours."""
    text = " ".join(str(error).splitlines())
    return text if isinstance(error, GraphError) else f"{type(error).__name__}: {text}"


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse an option that is neither None nor a whole number from `least` up."""
    if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < least):
        raise GraphError(f"{name} must be a whole number of at least {least}, not {value!r}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise GraphError(f"{name} must be True or False, not {value!r}")
