"""Three classes of generated measurements. Each site has its own share of them, and its own bias."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES = 12, 3


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(FEATURES, 32)
        self.norm = nn.BatchNorm1d(32)
        self.dropout = nn.Dropout(0.1)
        self.out = nn.Linear(32, CLASSES)

    def forward(self, x):
        return self.out(self.dropout(self.norm(self.hidden(x)).relu()))


def load(site):
    """The site's training and test loaders."""
    centres = torch.randn(CLASSES, FEATURES, generator=torch.Generator().manual_seed(0))
    generator, size = torch.Generator().manual_seed(1 + site), 150 + 60 * site
    y = torch.randint(CLASSES, (size,), generator=generator)
    x = centres[y] + 0.2 * site + 1.5 * torch.randn(size, FEATURES, generator=generator)
    cut = size // 5
    train, test = TensorDataset(x[cut:], y[cut:]), TensorDataset(x[:cut], y[:cut])
    return DataLoader(train, batch_size=16, shuffle=True), DataLoader(test, batch_size=64)


def fit(model, loader, epochs, lr):
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    model.train()
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()


@torch.no_grad()
def score(model, loader):
    model.eval()
    logits, labels = (torch.cat(part) for part in zip(*((model(x), y) for x, y in loader), strict=True))
    loss = nn.functional.cross_entropy(logits, labels)
    return {"loss": loss.item(), "accuracy": (logits.argmax(1) == labels).float().mean().item()}
