"""An ordinary Lightning project, which knows nothing of steptrain: it tells three spirals apart."""

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split
from torchmetrics.classification import MulticlassAccuracy

CLASSES = 3


class Spirals(L.LightningDataModule):
    def __init__(self, batch_size: int = 32) -> None:
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage: str) -> None:
        generator = torch.Generator().manual_seed(0)
        labels, radii = torch.arange(1500) % CLASSES, torch.rand(1500, generator=generator) + 0.1
        angles = 5 * radii + 2 * torch.pi * labels / CLASSES + 0.3 * torch.randn(1500, generator=generator)
        points = TensorDataset(torch.stack([radii * angles.cos(), radii * angles.sin()], 1), labels)
        self.train, self.validation, self.test = random_split(points, [0.7, 0.15, 0.15], generator)

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.validation, 128)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, 128)

    def predict_dataloader(self) -> DataLoader:
        return DataLoader([point for point, _ in self.test], 128)


class Net(L.LightningModule):
    def __init__(self, width: int = 64, lr: float = 0.03) -> None:
        super().__init__()
        self.save_hyperparameters()
        hidden = [nn.Linear(2, width), nn.ReLU(), nn.Dropout(0.05), nn.Linear(width, width), nn.ReLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, CLASSES))
        self.accuracy = MulticlassAccuracy(CLASSES, average="micro")

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.accuracy.update(self.layers(batch[0]), batch[1])
        self.log("val_acc", self.accuracy)

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.accuracy.update(self.layers(batch[0]), batch[1])
        self.log("test_acc", self.accuracy)

    def predict_step(self, batch: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"point": batch, "spiral": self.layers(batch).argmax(1)}

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters())
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, self.trainer.estimated_stepping_batches)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}

    def configure_callbacks(self) -> list[L.Callback]:
        return [ModelCheckpoint(monitor="val_acc", mode="max"), EarlyStopping("val_acc", mode="max", patience=5)]
