"""Recognising tokens and passwords, so that they stay out of all that FLTest prints or stores.

A secret is known by the name of its setting, as in `api-token`, or by its own form, as a password in a URL is.
"""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote

MASK = "***"
SHORTEST = 4  # a shorter secret is masked only beside its name, since it would match ordinary words and numbers
_NAME = re.compile(
    r"(token|secrets?|pass(word|wd|phrase|code)|credentials?|authorization|bearer|cookie|webhook(_?url)?"
    r"|(api|access|secret|private|account|license|signing|encryption)_?key|(^|_)(pass|pw|auth|dsn)|_pwd)_?\d*$"
)
_OF_TOKENIZER = re.compile(r"(^|_)(pad|eos|bos|sep|cls|unk|mask|start|end|stop|special|per|max|min|num)_?token$")
_RANDOM = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+/=-]{16,}")  # any other `…key` is a secret if it looks like this
_VALUE = r"""((?:"[^"]*"|'[^']*'|\\.|[^\s&])+)"""
_NAMED = (
    re.compile(rf"(?<![\w.-])(?=([\w.-]+)={_VALUE})"),
    re.compile(rf"(?<![\w-])--(?=([\w.-]+) +(?!-){_VALUE})"),
    re.compile(r"""["'](?=([\w.-]+)["']: *("[^"]*"|'[^']*'))"""),
)
_FORMS = re.compile(
    r"://[^\s/:@]*:([^\s/]+)@|://([^\s/:@]{16,})@|[?&](?:sig|signature|X-Amz-Signature)=([^\s&'\"]+)"
    r"|\bBearer +([\w.~+/=-]{8,})"
    r"|\b((?:hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)(?=[\w-]*[A-Z\d])[\w-]{20,}|AKIA[A-Z\d]{16})"
    r"|\b(eyJ[\w-]+\.eyJ[\w-]+\.[\w-]+)"
)


def is_secret(name: str, value: object) -> bool:
    """Whether a setting of that name holds a secret as its whole value."""
    words = re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)).lower()
    if str(value).lower() in ("", "true", "false", "none") or _OF_TOKENIZER.search(words):
        return False
    return bool(_NAME.search(words) or (words.endswith("key") and _RANDOM.fullmatch(str(value))))


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for found in _FORMS.finditer(text):
        yield found.span(found.lastindex or 0)
    for found in (found for pattern in _NAMED for found in pattern.finditer(text)):
        if is_secret(found[1], found[2].strip("'\"")):
            yield found.span(2)


def secrets_in(text: str) -> list[str]:
    """Return the secrets that a text shows by their form, or as in `token=…` and `--token …`."""
    return [text[start:end].strip("'\"") for start, end in _spans(text)]


def secrets_among(settings: Mapping[str, object]) -> list[str]:
    """Return the settings' secrets, whether they are a whole value or a part of one."""
    return [
        secret
        for name, value in settings.items()
        for secret in ([str(value)] if is_secret(name, value) else secrets_in(str(value)))
    ]


def masked(text: str, known: Iterable[str] = ()) -> str:
    """Return the text without the secrets that it shows, and without the known ones, however a program quotes them."""
    parts = {part for secret in known for part in (secret, *secret.splitlines()) if len(part) >= SHORTEST}
    spellings = {
        one for part in parts for one in (part, repr(part)[1:-1], json.dumps(part)[1:-1], quote(part, safe=""))
    }
    spans = [*_spans(text), *(found.span() for one in spellings for found in re.finditer(re.escape(one), text))]
    pieces, done = [], 0
    for start, end in sorted(spans):
        pieces += [text[done:start], MASK] if start >= done else []
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def shown_value(name: str, value: object) -> str | None:
    """Return what stands for a setting that holds a secret, or None if it holds none. A tag tells two secrets apart."""
    shown = MASK if is_secret(name, value) else masked(str(value))
    return None if shown == str(value) else f"{shown} (#{_tag(str(value))})"


@functools.cache
def _tag(secret: str) -> str:
    """It is short and slow to compute, so that it does not help to guess a password."""
    return hashlib.pbkdf2_hmac("sha256", secret.encode(errors="replace"), b"fltest", 100_000).hex()[:6]
