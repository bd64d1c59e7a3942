# A LoRA adapter teaches DistilGPT2 to repeat made-up café orders in a fixed form. A stream's length is in batches.
recipe: {name: train.py:Lora, args: {model: distilbert/distilgpt2, rank: 8}}
files: {train: train.jsonl, validation: validation.jsonl, test: test.jsonl}
requirements: [transformers, peft]
batches: 40
batch_size: 8
micro_batch_size: 4
optimizer: {name: adamw, lr: 0.005}
clip_norm: 1
