"""The data sets that a spec can name, such as MNIST: finding, downloading and reading them."""
