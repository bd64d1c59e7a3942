"""A recipe's model, data and optimizers once they are built, and what a batch does with them."""
