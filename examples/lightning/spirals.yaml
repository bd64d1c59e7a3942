# A LightningModule and its data module, unedited. Trainer's arguments are the spec's keys.
recipe:
  name: lit.py:Net
  args: {width: 64}
  datamodule: {name: lit.py:Spirals, args: {batch_size: 32}}
requirements: [lightning]
epochs: 10
