"""A hub model as a plain module, and LoRA adapters on any model. Their libraries are imported only when asked for."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fltest._base.errors import FLTestError
from fltest.config.choices import as_list
from fltest.config.knobs import Lora
from fltest.config.spec import RunSpec
from fltest.data.catalog import MODEL_FOLDER, PADDING_FILE, Padding
from fltest.data.hub import why_not_loaded


class HubModel(nn.Module):
    """A pretrained model with a new head, from token ids or images to logits."""

    def __init__(self, spec: RunSpec, folder: Path, input_shape: tuple[int, ...]) -> None:
        import transformers

        super().__init__()
        transformers.logging.disable_progress_bar()
        self._is_text = len(input_shape) == 1
        kind = "AutoModelForSequenceClassification" if self._is_text else "AutoModelForImageClassification"
        try:
            self.hub = getattr(transformers, kind).from_pretrained(
                folder / MODEL_FOLDER,
                num_labels=spec.num_classes,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                use_safetensors=True,  # a pickle could run code
                trust_remote_code=False,
            )
        except (OSError, ValueError) as error:
            raise FLTestError(f"{spec.model_name} cannot be loaded: {why_not_loaded(error)}") from None
        if self._is_text:
            config = self.hub.config.get_text_config()
            self._padding = _padding(folder / MODEL_FOLDER / PADDING_FILE, config, spec.model_name)
            # A decoder's head reads the last token that is not this one.
            self.hub.config.pad_token_id = config.pad_token_id = self._padding.token

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return the logits. Padding is masked, and what the whole batch shares of it is cut off."""
        if not self._is_text:
            return self.hub(pixel_values=x.expand(-1, self.hub.config.num_channels, -1, -1)).logits
        mask = x != self._padding.token
        if self._padding.is_at_end:
            mask = mask.flip(1).cumsum(1).flip(1) > 0
        mask[:, 0] |= ~mask.any(dim=1)  # an empty text needs one token to attend to
        length = int(mask.any(dim=0).cumsum(0).argmax()) + 1
        x, mask = x[:, :length], mask[:, :length]
        if getattr(self.hub.config, "summary_type", None) == "last":  # XLNet reads the last place, so pad on the left
            order = mask.int().argsort(dim=1, stable=True)
            x, mask = x.gather(1, order), mask.gather(1, order)
        return self.hub(input_ids=x, attention_mask=mask.long()).logits


def _padding(file: Path, config: Any, name: str) -> Padding:
    """Return the tokenizer's padding. Only where there is no tokenizer is the model's config asked."""
    if file.exists():
        padding = Padding.model_validate_json(file.read_bytes())
    elif tokens := [one for key in ("pad_token_id", "eos_token_id") for one in as_list(getattr(config, key, None))]:
        padding = Padding(token=tokens[0], is_at_end=False)
    else:
        raise FLTestError(f"{name} names no token for padding; set `pad_token_id` in its config.json")
    if padding.token >= getattr(config, "vocab_size", math.inf):
        raise FLTestError(
            f"{name} knows {config.vocab_size:,} tokens, and the padding is token {padding.token:,}; "
            "name a `tokenizer` that fits the model"
        )
    return padding


def with_adapters(model: nn.Module, lora: Lora) -> nn.Module:
    """The model with all but the adapters frozen. A hub model's new head trains too."""
    import peft

    inner: Any = model.hub if isinstance(model, HubModel) else model
    body = set((inner if inner is model else inner.base_model).modules())
    kinds = ("Linear", "Conv1D")  # the second is GPT-2's linear layer
    linear = [name for name, module in inner.named_modules() if module in body and type(module).__name__ in kinds]
    modules = list(lora.modules) or linear
    try:
        peft.inject_adapter_in_model(peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=modules), inner)
    except ValueError as error:
        raise FLTestError(f"lora: {error} The model has modules such as {', '.join(linear[:3])}") from None
    if inner is not model:
        pretrained = set(map(id, inner.base_model.parameters()))
        for parameter in inner.parameters():
            parameter.requires_grad |= id(parameter) not in pretrained
    return model
