"""A hub model as a plain module, and LoRA adapters on any model. Their libraries are imported only when asked for."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from fltest._base.errors import FLTestError
from fltest.config.knobs import Lora
from fltest.config.spec import RunSpec
from fltest.data.catalog import MODEL_FOLDER


class HubModel(nn.Module):
    """A pretrained model with a new head, from token ids or images to logits."""

    def __init__(self, spec: RunSpec, folder: Path, input_shape: tuple[int, ...]) -> None:
        import transformers

        super().__init__()
        transformers.logging.disable_progress_bar()
        self._is_text = len(input_shape) == 1
        kind = "AutoModelForSequenceClassification" if self._is_text else "AutoModelForImageClassification"
        self.hub = getattr(transformers, kind).from_pretrained(
            folder / MODEL_FOLDER,
            num_labels=spec.num_classes,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            use_safetensors=True,  # a pickle could run code
        )
        config = self.hub.config
        if self._is_text and config.pad_token_id is None:
            config.pad_token_id = config.eos_token_id

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Padding that the whole batch shares is cut off."""
        if not self._is_text:
            return self.hub(pixel_values=x.expand(-1, self.hub.config.num_channels, -1, -1)).logits
        mask = x != self.hub.config.pad_token_id
        length = max(1, int(mask.any(dim=0).cumsum(0).argmax()) + 1)
        return self.hub(input_ids=x[:, :length], attention_mask=mask[:, :length]).logits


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
