"""The `dlg` attack: search for the images whose gradient matches the one observed."""

import io
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import cross_entropy

from fltest._base.arrays import Examples, Weights
from fltest._base.files import write_atomically
from fltest.attacks import GradientInversion
from fltest.tasks.learner import Learner


def invert(
    attack: GradientInversion,
    learner: Learner,
    shard: Examples,
    received: Weights,
    step: Weights,
    rng: np.random.Generator,
    picture: Path,
) -> dict[str, float]:
    """`step` is the mean gradient that the client's sent update implies."""
    learner.load(received)
    learner.model.eval()
    if attack.source == "gradient":
        shard = Examples(shard.x[: attack.num_images], shard.y[: attack.num_images])
        observed = _gradient(learner, *learner.tensors(shard))
    else:
        names = [name for name, parameter in learner.model.named_parameters() if parameter.requires_grad]
        observed = [torch.as_tensor(step[name], dtype=torch.float32, device=learner.device) for name in names]
    count = min(attack.num_images, len(shard.y))
    images, labels = _search(attack, learner, observed, (count, *shard.x.shape[1:]), rng)
    # A gradient has no order, so each reconstruction is scored against the true image nearest to it.
    errors = np.stack([((shard.x - image) ** 2).mean(axis=(1, 2, 3)) / 4 for image in images])
    nearest = errors.argmin(axis=1)
    _save_side_by_side(shard.x[nearest], images, picture)
    mse = float(errors.min(axis=1).mean())
    return {
        "reconstruction_mse": mse,
        "reconstruction_psnr": -10 * math.log10(max(mse, 1e-10)),
        "label_recovery": float(np.mean(labels == shard.y[nearest])),
    }


def _gradient(learner: Learner, x: torch.Tensor, y: torch.Tensor) -> list[torch.Tensor]:
    loss = cross_entropy(learner.logits(x), y)
    return list(torch.autograd.grad(loss, learner.parameters, create_graph=x.requires_grad, materialize_grads=True))


def _search(
    attack: GradientInversion,
    learner: Learner,
    observed: list[torch.Tensor],
    shape: tuple[int, ...],
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    # The last layer's gradient is most negative at the true classes (Zhao et al. 2020).
    by_class = observed[-1].reshape(len(observed[-1]), -1).sum(dim=1)
    present = by_class.argsort()[: max(1, int((by_class < 0).sum()))]
    labels = present[torch.arange(shape[0]) % len(present)]
    images = torch.tensor(rng.normal(0, 0.3, shape), dtype=torch.float32, device=learner.device)
    images.requires_grad_()
    size = sum(float(part.square().sum()) for part in observed) or 1.0
    optimizer = torch.optim.LBFGS(
        [images],
        lr=attack.lr,
        max_iter=attack.iters,
        tolerance_grad=1e-12,
        tolerance_change=1e-14,
        line_search_fn="strong_wolfe",
    )

    def mismatch() -> torch.Tensor:
        pairs = zip(_gradient(learner, images, labels), observed, strict=True)
        distance = torch.stack([(ours - theirs).square().sum() for ours, theirs in pairs]).sum() / size
        (images.grad,) = torch.autograd.grad(distance, images)
        return distance.detach()

    optimizer.step(mismatch)
    return images.detach().clamp(-1, 1).cpu().numpy(), labels.cpu().numpy()


def _save_side_by_side(true: np.ndarray, rebuilt: np.ndarray, picture: Path) -> None:
    rows = np.concatenate(list(np.concatenate([true, rebuilt], axis=3)), axis=1)
    pixels = np.rint((np.nan_to_num(rows).clip(-1, 1) + 1) * 127.5).astype(np.uint8)
    image = Image.fromarray(pixels.transpose(1, 2, 0) if len(pixels) == 3 else pixels[0])
    content = io.BytesIO()
    image.resize((4 * image.width, 4 * image.height), Image.Resampling.NEAREST).save(content, "PNG")
    write_atomically(picture, content.getvalue())
