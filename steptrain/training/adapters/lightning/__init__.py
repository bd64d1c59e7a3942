"""Running a LightningModule as a Recipe, with the user's own Lightning. docs/lightning.md is its manual."""
