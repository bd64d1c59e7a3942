# MiniLM sorts made-up support tickets into three classes. The best checkpoint is the one with the highest macro F1.
recipe: {name: train.py:Tickets, args: {model: sentence-transformers/all-MiniLM-L6-v2}}
files: {train: train.csv, validation: validation.csv, test: test.csv}
requirements: [transformers]
epochs: 4
batch_size: 8
optimizer: {name: adamw, lr: 0.0001}
monitor: f1
