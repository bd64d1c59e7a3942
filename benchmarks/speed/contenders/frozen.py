"""The plain loop for a new head on a frozen timm model, with the preprocessing of its weights.

python -m benchmarks.speed.contenders.frozen FOLDER MODEL EPOCHS BATCH_SIZE LEARNING_RATE
"""

import json
import sys
from pathlib import Path

import timm
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchvision import datasets


def main(folder: Path, name: str, epochs: int, batch_size: int, learning_rate: float) -> None:
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=True, num_classes=len(list((folder / "train").iterdir())))
    model.eval().requires_grad_(False)
    head = model.get_classifier().requires_grad_(True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    train, test = (datasets.ImageFolder(folder / split, transform) for split in ("train", "test"))
    optimizer = torch.optim.Adam(head.parameters(), learning_rate)
    for _ in range(epochs):
        for images, labels in DataLoader(train, batch_size, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
    with torch.no_grad():
        hits = torch.cat([model(images).argmax(1) == labels for images, labels in DataLoader(test, batch_size)])
    print(json.dumps({"accuracy": hits.double().mean().item()}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4]), float(sys.argv[5]))
