"""Sparing an app the download of a file that its server still offers as it did in an earlier audit.

The request is really made. If the answer's headers name a version that was kept from that same URL, the connection is
closed, and the app reads the body from the kept file. So the app does all that it would do on a first run.
"""

import hashlib
import http.client
import io
import os
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

from fltest._base.files import write_atomically
from fltest._base.seeds import stable_hash

# Both are in the scratch folder. A note is named after a body's length and digest, and holds its place among the kept.
NOTES, KEPT = "responses", "kept-responses"


class _Noted(io.RawIOBase):
    """A response's body, which leaves a note once all of it has been read."""

    def __init__(self, body: io.BufferedReader, length: int, notes: Path, place: str) -> None:
        self._body, self._length, self._notes, self._place = body, length, notes, place
        self._hash, self._left = hashlib.sha256(), length

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._body.fileno()

    def readinto(self, buffer: Any) -> int:
        chunk = self._body.read1(min(len(buffer), self._left)) if self._left else b""
        buffer[: len(chunk)] = chunk
        self._hash.update(chunk)
        self._left -= len(chunk)
        if chunk and not self._left:
            with suppress(OSError):
                write_atomically(self._notes / f"{self._length}-{self._hash.hexdigest()}", self._place)
        return len(chunk)

    def close(self) -> None:
        self._body.close()
        super().close()


def _place_of(url: str, response: http.client.HTTPResponse) -> str:
    """It is empty if the server does not say which version it sends."""
    version = [response.getheader(name) for name in ("ETag", "Last-Modified")]
    return f"{stable_hash(url)}/{stable_hash([*version, response.length])}" if any(version) else ""


def note_responses(scratch: Path) -> None:
    """Make this process note each file that it fetches through `urllib` or `requests`, and use those that are kept."""
    kind: Any = http.client.HTTPConnection
    put_request, get_response = kind.putrequest, kind.getresponse
    first_asked: dict[str, str] = {}  # a redirect often leads to a URL that is signed for one use

    def asking(connection: Any, method: str, url: str, *arguments: Any, **options: Any) -> None:
        host, port = connection._tunnel_host or connection.host, connection._tunnel_port or connection.port
        start = ("https://" if connection.default_port == http.client.HTTPS_PORT else "http://") + host
        start += "" if port == connection.default_port else f":{port}"
        connection._fltest_url = (start + url if url.startswith("/") else url) if method == "GET" else None
        put_request(connection, method, url, *arguments, **options)

    def answering(connection: Any) -> http.client.HTTPResponse:
        response: http.client.HTTPResponse = get_response(connection)
        if not (asked := getattr(connection, "_fltest_url", None)):
            return response
        url = first_asked.pop(asked, asked)
        if location := response.getheader("Location"):
            with suppress(ValueError):
                first_asked[urljoin(asked, location)] = url
        if response.status == http.client.OK and response.length:
            place = _place_of(url, response)
            with suppress(OSError):  # none is kept
                kept = (scratch / KEPT / place).open("rb")
                response.fp.close()
                response.fp = kept
                if connection.sock:
                    connection.sock.close()
                    connection.sock = None
            response.fp = io.BufferedReader(_Noted(response.fp, response.length, scratch / NOTES, place), 2**16)
        return response

    if put_request.__module__ != __name__:
        kind.putrequest, kind.getresponse = asking, answering


class Bodies:
    """The responses that a cell has read to their end."""

    def __init__(self, scratch: Path) -> None:
        self._places = {note.name: note.read_text() for note in scratch.glob(f"{NOTES}/[!.]*")}
        self._lengths = {int(name.partition("-")[0]) for name in self._places}

    def place_of(self, file: Path) -> str | None:
        """Return where the response that a file holds is to be kept. It is None if the file is no download."""
        if not self._lengths or not file.is_file() or (length := os.lstat(file).st_size) not in self._lengths:
            return None
        with file.open("rb") as content:
            return self._places.get(f"{length}-{hashlib.file_digest(content, 'sha256').hexdigest()}")
