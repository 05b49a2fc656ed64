"""Reading a trace, a round at a time. Whatever is wrong with it is an error that names the file."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from fltest._base.arrays import Weights, named_like
from fltest._base.errors import FLTestError
from fltest._base.rounds import ClientId, Delivery, Layout, Reply, Round, usual_layout
from fltest.trace.format import (
    AGGREGATE_FILE,
    EVALUATION_PREFIX,
    EXTRAS_FILE,
    HEADER_FILE,
    INITIAL_FILE,
    ORDER_KEY,
    RECEIVED_FILE,
    REPLY_FILE,
    REPLY_PREFIX,
    ROUND_FILE,
    ROUND_PREFIX,
    SEEN_PREFIX,
    SENT_FILE,
    TRACE_VERSION,
    EvaluationEntry,
    Header,
    ReplyEntry,
    RoundEntry,
    round_folder,
)

Content = TypeVar("Content", bound=BaseModel)


class _Versioned(BaseModel):
    format_version: int


class Trace:
    """A trace folder. Only its header and initial model are read at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        file = folder / HEADER_FILE
        if not file.exists():
            raise FLTestError(f"{file} is missing: this is no trace, or `Recorder.initial` was never called")
        if _read_json(_Versioned, file).format_version > TRACE_VERSION:
            raise FLTestError(f"{file} was written by a later FLTest; upgrade to read it")
        self.header = header = _read_json(Header, file)
        initial = _read_arrays(folder / INITIAL_FILE)
        if initial.keys() != header.dtypes.keys() or not initial.keys() >= set(header.trainable or ()):
            raise FLTestError(f"{file} is malformed: it names other tensors than {INITIAL_FILE} holds")
        self.initial = {name: initial[name] for name in header.dtypes}
        self.layout = (
            usual_layout(header.dtypes) if header.trainable is None else Layout(header.dtypes, header.trainable)
        )

    def rounds(self) -> Iterator[Round]:
        """Every round in order, counted from 0 or from 1 as the writer did."""
        names = (path.name.removeprefix(ROUND_PREFIX) for path in self.folder.glob(f"{ROUND_PREFIX}*"))
        numbers = [int(name) for name in names if name.isdecimal()] or [1]
        model = self.initial
        for number in range(min(*numbers, 1), max(*numbers, self.header.rounds or 0) + 1):
            folder = round_folder(self.folder, number)
            if not any(folder.glob(f"{REPLY_PREFIX}*")):
                raise FLTestError(
                    f"{folder} {'holds no reply' if folder.exists() else 'is missing'}: the trace is cut short"
                )
            round = self.round(number, model)
            yield round
            model = round.result

    def entries(self, number: int) -> list[tuple[Path, ReplyEntry]]:
        """Each reply's folder and entry, by client."""
        folders = round_folder(self.folder, number).glob(f"{REPLY_PREFIX}*")
        found = [(folder, _read_json(ReplyEntry, folder / REPLY_FILE)) for folder in folders]
        return sorted(found, key=lambda pair: (isinstance(pair[1].client, str), pair[1].client, pair[1].node or ""))

    def deliveries(self, entries: list[tuple[Path, ReplyEntry]]) -> list[Delivery]:
        """What reached the clients of these entries. No array is read yet."""
        return [
            Delivery(
                client=entry.client,
                node=entry.node or repr(entry.client),
                told=entry.told,
                received=partial(self._model, folder / RECEIVED_FILE),
                state=entry.state,
                training=entry.training,
            )
            for folder, entry in entries
        ]

    def round_entry(self, number: int) -> RoundEntry:
        """What the server has noted of a round."""
        file = round_folder(self.folder, number) / ROUND_FILE
        return _read_json(RoundEntry, file) if file.exists() else RoundEntry()

    def drawn(self, number: int) -> list[ClientId] | None:
        """Who was to train in a round, if that is known."""
        drawn = self.round_entry(number).drawn
        return self.header.clients if drawn is None else drawn

    def round(self, number: int, model: Weights) -> Round:
        """One round, given the global model before it."""
        folder, entries, noted = round_folder(self.folder, number), self.entries(number), self.round_entry(number)
        evaluations = sorted(folder.glob(f"{EVALUATION_PREFIX}*.json"))
        return Round(
            number=number,
            model=model,
            layout=self.layout,
            drawn=self.drawn(number),
            deliveries=self.deliveries(entries),
            replies=[self._reply(folder, entry, noted) for folder, entry in entries],
            result=self._model(folder / AGGREGATE_FILE),
            population=len(self.header.clients) if self.header.clients else None,
            sampled=noted.sampled,
            evaluations=[_read_json(EvaluationEntry, file).evaluation() for file in evaluations],
            reported=noted.reported,
        )

    def replies(self, number: int) -> list[Reply]:
        """One round's, also if it never got an aggregate."""
        noted = self.round_entry(number)
        return [self._reply(folder, entry, noted) for folder, entry in self.entries(number)]

    def _reply(self, folder: Path, entry: ReplyEntry, noted: RoundEntry) -> Reply:
        arrays = {} if entry.status == "failed" else self._model(folder / SENT_FILE)
        extras = _read_arrays(folder / EXTRAS_FILE) if (folder / EXTRAS_FILE).exists() else {}
        status = "excluded" if entry.client in noted.excluded and entry.status == "ok" else entry.status
        file = folder.with_name(f"{SEEN_PREFIX}{quote(str(entry.client), safe='')[:60]}.safetensors")
        seen = _read_arrays(file) if file.exists() else None
        return Reply(entry.client, arrays, entry.weight, extras, entry.metrics, status, seen)

    def _model(self, file: Path) -> Weights:
        return named_like(_read_arrays(file), self.initial)


def _require(file: Path) -> None:
    if not file.is_file():
        raise FLTestError(f"{file} is missing: the trace is cut short")


def _read_json(model: type[Content], file: Path) -> Content:
    _require(file)
    try:
        return model.model_validate_json(file.read_text("utf-8-sig", "replace"))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{key}: " for key in first["loc"][:1])
        raise FLTestError(f"{file} is malformed: {place}{first['msg']}") from None


def _read_arrays(file: Path) -> Weights:
    _require(file)
    try:
        with safe_open(file, "np") as content:
            order = (content.metadata() or {}).get(ORDER_KEY)
            names = dict.fromkeys([*(json.loads(order) if order else []), *content.keys()])
            arrays = {name: content.get_tensor(name) for name in names}
    except (SafetensorError, ValueError, TypeError, AttributeError) as error:
        raise FLTestError(f"{file} is cut short or malformed: {error}") from None
    if odd := [name for name, array in arrays.items() if array.dtype.kind not in "biuf"]:
        raise FLTestError(f"{file} is malformed: {odd[0]} has the type {arrays[odd[0]].dtype}")
    return arrays
