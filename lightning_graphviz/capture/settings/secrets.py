"""What looks like a secret, by its name or by its text. Such a one is left out even where texts are kept.

It gets no digest either, which would confirm a guess at a weak password.
"""

import re
from functools import lru_cache

_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
_ALWAYS = re.compile(
    r"passw|passphrase|secret|credential|authoriz|webhook|cookie|bearer|connection_?str"
    r"|(api|access|private|license|auth)_?(key|token)(?!s?_?(dim|size|len))"
    r"|(^|_)(pwd|pw|creds?|o?auth|dsn|jwt|pin_?code|otp)(_|$)"
)
# `pad_token_id`, `num_tokens` and `key_dim` are numbers, and so no secrets.
_IF_TEXT = re.compile(r"(token|key)s?(_|$)|(^|_)(pass|pat|sas|salt|signature|session)(_|$)")
_SPECIAL_TOKEN = re.compile(r"(^|_)(pad|bos|eos|unk|sep|cls|mask)_token$")
_SECRET_TEXT = re.compile(
    r"""
    ://[^/\s]*@ | \w:[^\s:@/]+@\w | ://\S*:\S*@               # a URL with credentials
    | ://\S*[?#]\S*= | ://hooks\. | /webhooks?/               # a signed URL, or a webhook
    | (?i:(passw(or)?d|pwd|secret|token|key|credentials?)["']?\s*[=:]\s*\S)
    | (?i:--[\w-]*(passw(or)?d|secret|token|key)\b)           # on a command line
    | (?i:\b(bearer|basic)\s+[\w.~+/=-]{12}) | -----BEGIN
    | \b(hf_|sk-|[sr]k_live_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|AKIA|ASIA|AIza|eyJ)[\w-]{8}
    """,
    re.VERBOSE,
)
# A URL, or a path from a root, a home folder, a drive or a server, also in the middle of a text.
_LOCATION = re.compile(r"""://|(^|[\s=,;:"'(\[])(/[^\s/]|~[\w.-]*[/\\]|[A-Za-z]:[/\\]|\\\\|//)|\bwww\.""")
_LONG_WORD = re.compile(r"[A-Za-z0-9+]{24,}|[A-Za-z0-9+/]{40,}")


@lru_cache(maxsize=4096)
def snake_case(name: str) -> str:
    return _WORD_START.sub("_", name).lower()


def names_a_secret(name: str) -> bool:
    """Whatever its value is."""
    return bool(_ALWAYS.search(snake_case(name))) or is_secret_text(name)


def names_secret_text(name: str) -> bool:
    """Is a text under this name a secret, though a number is none?"""
    words = snake_case(name)
    return bool(_IF_TEXT.search(words)) and not _SPECIAL_TOKEN.search(words)


def is_location(text: str) -> bool:
    return bool(_LOCATION.search(text))


def is_secret_text(text: str) -> bool:
    return bool(_SECRET_TEXT.search(text)) or any(map(_looks_random, _LONG_WORD.findall(text)))


def _looks_random(word: str) -> bool:
    """`Wav2Vec2ForSequenceClassification` has digits too, but few."""
    return sum(map(str.isdigit, word)) >= 4 or sum(map(str.isupper, word)) > len(word) / 3
