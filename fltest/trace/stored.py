"""Opening a stored trace. One of format 1 is read as format 2, and its files are left as they are.

Format 1 has `initial.safetensors`, and in each round `aggregate.safetensors` and folders `client_<anything>/` with
`reply.json`, `received.safetensors` and `sent.safetensors`.
"""

import json
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

import numpy as np
from pydantic import BaseModel

from fltest._base.errors import FLTestError
from fltest.trace.arrays import ORDER_KEY
from fltest.trace.folder import FolderTrace, read_json, round_folder
from fltest.trace.format import EXTRAS, HEADER_FILE, MODEL, TRACE_VERSION, Aggregation, CallEntry, Header, Keys
from fltest.trace.tensors import opened, tensor_in


class _Versioned(BaseModel):
    format_version: int


class _Evaluation(CallEntry):
    model: str


def is_trace(folder: Path) -> bool:
    """Whether the folder holds a trace, or what is left of one."""
    signs = (HEADER_FILE, "initial.safetensors", "round_*/client_*", "round_*/call_*.json")
    return any(any(folder.glob(sign)) for sign in signs)


def open_trace(folder: Path) -> FolderTrace:
    """Open a trace of any format that has been released."""
    file = folder / HEADER_FILE
    if not file.exists():
        raise FLTestError(f"{file} is missing: this is no trace, or `Recorder.initial` was never called")
    if (version := read_json(_Versioned, file).format_version) > TRACE_VERSION:
        raise FLTestError(f"{file} was written by a later FLTest; upgrade to read it")
    return _Format1(folder) if version == 1 else FolderTrace(folder)


class _Format1(FolderTrace):
    """There each model is one safetensors file, so a tensor's key is that file and its name."""

    @cached_property
    def header(self) -> Header:  # type: ignore[override]
        header, initial = read_json(Header, file := self.folder / HEADER_FILE), self._keys_of(self.folder, "initial")
        if initial.keys() != header.dtypes.keys() or not initial.keys() >= set(header.trainable or ()):
            raise FLTestError(f"{file} is malformed: it names other tensors than initial.safetensors holds")
        return header.model_copy(update={"initial": initial, "has_own_clients": header.clients is not None})

    def _keys_of(self, folder: Path, stem: str) -> Keys:
        with opened(file := folder / f"{stem}.safetensors") as content:
            order = (content.metadata() or {}).get(ORDER_KEY)
            names = [*(json.loads(order) if order else []), *content.keys()]
            return {name: json.dumps([str(file), name]) for name in names}

    def tensor(self, key: str) -> np.ndarray:
        file, name = json.loads(key)
        with opened(Path(file)) as content:
            return tensor_in(content, name)

    def entries(self, number: int) -> dict[str, CallEntry]:
        folder, found = round_folder(self.folder, number), []
        for call in folder.glob("client_*"):
            entry = read_json(CallEntry, call / "reply.json")
            entry.given = {MODEL: self._keys_of(call, "received")}
            entry.sent = {} if entry.status == "failed" else {MODEL: self._keys_of(call, "sent")}
            entry.sent |= {EXTRAS: self._keys_of(call, "extras")} if (call / "extras.safetensors").exists() else {}
            found.append(entry)
            if (folder / f"{(seen := 'seen_' + quote(str(entry.client), safe='')[:60])}.safetensors").exists():
                found.append(CallEntry(client=entry.client, kind="seen", sent={MODEL: self._keys_of(folder, seen)}))
        for file in sorted(folder.glob("evaluation_*.json")):
            old = read_json(_Evaluation, file)
            found.append(old.model_copy(update={"kind": "evaluate", "evaluated": old.model}))
        return {f"{number}/{place}": entry for place, entry in enumerate(found)}

    def aggregation(self, number: int) -> Aggregation:
        folder = round_folder(self.folder, number)
        made = read_json(Aggregation, folder / "round.json") if (folder / "round.json").exists() else Aggregation()
        made.after = self._keys_of(folder, "aggregate") if any(folder.glob("client_*")) else None
        return made

    def end(self) -> None:
        return None
