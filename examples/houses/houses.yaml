# Prices of 300 made-up houses, from a table with two columns of categories and some empty cells.
recipe: train.py:Houses
files: {houses: houses.csv}
requirements: [pandas, scikit-learn]
epochs: 20
batch_size: 16
optimizer: {lr: 0.01}
schedule: cosine
monitor: mae
step: {epochs: 10}
