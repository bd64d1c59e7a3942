"""What the built-in data sets are made of, and where they are published."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

DIGITS = tuple("0123456789")
_CLOTHES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
FILE_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
# The largest of those files, unpacked, is 47,040,016 bytes.
MAX_FILE_BYTES = 48_000_000
CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
# The archive, which is larger than any batch in it, is 170,052,171 bytes.
MAX_CIFAR_BYTES = 171_000_000
# For the unpacked batches, the published checksums are SHA-1: these are those of Apache MXNet's CIFAR10 class.
CIFAR_BATCH_SHA1 = {
    "data_batch_1.bin": "aadd24acce27caa71bf4b10992e9e7b2d74c2540",
    "data_batch_2.bin": "c0ba65cce70568cd57b4e03e9ac8d2a5367c1795",
    "data_batch_3.bin": "1dd00a74ab1d17a6e7d73e185b69dbf31242f295",
    "data_batch_4.bin": "aab85764eb3584312d3c7f65fd2fd016e36a258e",
    "data_batch_5.bin": "26e2849e66a845b7f1e4614ae70f4889ae604628",
    "test_batch.bin": "67eb016db431130d61cd03c7ad570b013799c88c",
}


@dataclass(frozen=True)
class Split:
    """The samples of one split. Both arrays are writable, because torch warns when it wraps one that is not."""

    inputs: NDArray[np.uint8]
    """Shaped [N, C, H, W]."""
    labels: NDArray[np.int64]
    """Shaped [N]: indices into the data set's classes."""


@dataclass(frozen=True)
class Dataset:
    train: Split
    test: Split
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Published:
    name: str
    classes: tuple[str, ...]
    torchvision_folder: str
    mirrors: tuple[str, ...]
    sha256: tuple[str, ...]
    """One for each of FILE_NAMES, taken of the unpacked bytes because copies are often recompressed.

    CIFAR-10 has one, of its archive as published.
    """
    shape: tuple[int, int, int] = (1, 28, 28)


PUBLISHED = {
    "mnist": Published(
        name="mnist",
        classes=DIGITS,
        torchvision_folder="MNIST",
        mirrors=("https://ossci-datasets.s3.amazonaws.com/mnist", "https://storage.googleapis.com/cvdf-datasets/mnist"),
        sha256=(
            "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
            "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
            "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
            "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
        ),
    ),
    "fashion-mnist": Published(
        name="fashion-mnist",
        classes=_CLOTHES,
        torchvision_folder="FashionMNIST",
        mirrors=(
            "https://storage.googleapis.com/tensorflow/tf-keras-datasets",
            # An S3 website has no https. The checksums make that harmless.
            "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        ),
        sha256=(
            "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
            "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
            "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
            "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
        ),
    ),
    "cifar10": Published(
        name="cifar10",
        classes=("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
        torchvision_folder="cifar-10",
        mirrors=("https://www.cs.toronto.edu/~kriz",),
        sha256=("c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",),
        shape=(3, 32, 32),
    ),
}
