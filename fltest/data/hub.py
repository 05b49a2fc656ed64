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


def tokenized(texts: Sequence[str], source: Source) -> np.ndarray:
    """The ids of each text, cut or padded to `max_tokens`."""
    assert source.tokenizer is not None
    folder = folder_of(source.tokenizer, source, with_weights=False)
    try:
        tokenizer = hub_library("transformers").AutoTokenizer.from_pretrained(folder, padding_side="right")
    except (OSError, ValueError) as error:
        raise FLTestError(f"{source.tokenizer} has no tokenizer: {first_line(error)}") from None
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length", "truncation": True, "max_length": source.max_tokens, "return_tensors": "np"}
    chunks = (list(texts[start : start + 10_000]) for start in range(0, len(texts), 10_000))
    return np.concatenate([tokenizer(chunk, **options)["input_ids"] for chunk in chunks])
