"""Models and tokenizers from the Hugging Face hub, or from a folder in its layout. The extra `hub` reads them."""

import functools
import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fltest._base.errors import FLTestError
from fltest._base.seeds import stable_hash
from fltest._base.sources import file_digest
from fltest.data.catalog import Padding
from fltest.data.source import Source

_SMALL_FILES = ["*.json", "*.txt", "*.model"]


def hub_library(name: str) -> Any:
    """One of the extra's packages."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    try:
        return importlib.import_module(name)
    except ImportError:
        raise FLTestError(f"hub data and models need {name}: in FLTest's folder, pip install '.[hub]'") from None


def first_line(error: Exception) -> str:
    """The hub's libraries explain at length."""
    return str(error).strip().partition("\n")[0]


def why_not_loaded(error: Exception) -> str:
    """Return the error's first line, unless that would advise running a repository's code."""
    if "trust_remote_code" in str(error):
        return "it needs code from its own repository, which FLTest never runs"
    return first_line(error)


def files_in(folder: Path) -> list[Path]:
    """All but hidden ones."""
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts)]


def folder_digest(folder: Path) -> str:
    """Of those files' names and contents."""
    return stable_hash({str(file.relative_to(folder)): file_digest(file) for file in files_in(folder)})


@functools.cache
def _snapshot(name: str, *patterns: str) -> Path:
    repository, _, revision = name.removeprefix("hf:").partition("@")
    library = hub_library("huggingface_hub")
    hub_library("huggingface_hub.utils").disable_progress_bars()
    try:
        return Path(library.snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))
    except Exception as error:  # it raises many kinds for a missing, gated or unreachable repository
        raise FLTestError(
            f"{name} is no folder beside the config, and cannot be fetched: {first_line(error)}"
        ) from None


def revision_of(name: str, source: Source) -> str:
    """The commit of a model or a tokenizer, or the digest of its folder. No weights are fetched."""
    return folder_digest(source.path(name)) if source.path(name).is_dir() else _snapshot(name, "config.json").name


def folder_of(name: str, source: Source, *, with_weights: bool) -> Path:
    """Where its files are, once they are fetched."""
    if source.path(name).is_dir():
        return source.path(name)
    return _snapshot(name, *_SMALL_FILES, *(["*.safetensors"] if with_weights else []))


def _tokenizer(name: str, source: Source) -> Any:
    """Load a tokenizer. One that has no token for padding pads with its end-of-text token."""
    folder, loader = folder_of(name, source, with_weights=False), hub_library("transformers").AutoTokenizer
    try:
        tokenizer = loader.from_pretrained(folder, padding_side="right", trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise FLTestError(f"{name} has no tokenizer that can be loaded: {why_not_loaded(error)}") from None
    if not (tokenizer.pad_token or tokenizer.eos_token):
        raise FLTestError(f"{name} has no token to pad with; set `pad_token` in its tokenizer_config.json")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def padding_of(source: Source, *, has_text: bool) -> Padding | None:
    """Return the padding that `tokenized` uses. Ids that come ready are taken to be the model's own tokenizer's."""
    if has_text:
        assert source.tokenizer is not None
        return Padding(token=_tokenizer(source.tokenizer, source).pad_token_id, is_at_end=True)
    assert source.hub_model is not None
    if not (folder_of(source.hub_model, source, with_weights=False) / "tokenizer_config.json").exists():
        return None
    return Padding(token=_tokenizer(source.hub_model, source).pad_token_id, is_at_end=False)


def tokenized(texts: Sequence[str], source: Source) -> np.ndarray:
    """Return the ids of each text, cut or padded to `max_tokens`."""
    assert source.tokenizer is not None
    tokenizer = _tokenizer(source.tokenizer, source)
    options = {"padding": "max_length", "truncation": True, "max_length": source.max_tokens, "return_tensors": "np"}
    chunks = (list(texts[start : start + 10_000]) for start in range(0, len(texts), 10_000))
    return np.concatenate([tokenizer(chunk, **options)["input_ids"] for chunk in chunks])
