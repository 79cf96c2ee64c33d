"""Find the four files of a data set in MNIST's layout, or download MNIST itself."""

import hashlib
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.files import cache_folder, replacing
from cumulantnet.runtime.io.content import decompressed
from cumulantnet.runtime.io.data_files import read_dataset

Labelled = tuple[NDArray[Any], NDArray[np.int64]]

_MIRRORS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "https://storage.googleapis.com/cvdf-datasets/mnist/",
)
# Of the unpacked content, so that they hold however a mirror compressed the files.
_SHA256 = {
    "train-labels-idx1-ubyte.gz": "65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    "train-images-idx3-ubyte.gz": "ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    "t10k-labels-idx1-ubyte.gz": "ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
    "t10k-images-idx3-ubyte.gz": "0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
}
_PART_NAMES = {"train": ("train",), "test": ("t10k", "test")}


def read_parts(folder: Path) -> tuple[Labelled, Labelled]:
    """The training set and the test set."""
    if not folder.is_dir():
        raise CumulantNetError(f"{folder} is not a folder; it should hold the IDX files of MNIST")
    train, test = _read_part(_find_images(folder, "train")), _read_part(_find_images(folder, "test"))
    if train[0].shape[1] != test[0].shape[1]:
        raise CumulantNetError(
            f"in {folder} the training images have {train[0].shape[1]} pixels, "
            f"but the test images have {test[0].shape[1]}"
        )
    return train, test


def _read_part(images: Path) -> Labelled:
    dataset = read_dataset(images)
    if dataset.labels is None:
        raise CumulantNetError(f"{images} has no file beside it with 'labels' in place of 'images'")
    if not all(map(str.isdecimal, dataset.class_names)):
        raise CumulantNetError(f"the labels of {images} must be whole numbers from 0 up")
    return dataset.samples, np.array(list(map(int, dataset.class_names)), dtype=np.int64)[dataset.labels]


def _find_images(folder: Path, part: str) -> Path:
    # Other loaders leave the files in a folder `raw`, or each in a folder of its own name.
    for pattern in ("*", "*/*", "*/raw/*"):
        found = {
            path.name.lower().removesuffix(".gz").replace(".", "-").replace("_", "-"): path
            for path in sorted(folder.glob(pattern), reverse=True)
            if path.is_file() and _is_images(path.name.lower(), part)
        }
        if len(found) > 1:
            names = ", ".join(sorted(path.name for path in found.values()))
            raise CumulantNetError(f"{folder} holds several sets of {part} images ({names}); keep one a folder")
        if found:
            return next(iter(found.values()))
    raise CumulantNetError(f"{folder} holds no {part} images, such as {_PART_NAMES[part][0]}-images-idx3-ubyte.gz")


def _is_images(name: str, part: str) -> bool:
    return "images" in name and not name.startswith(".") and any(word in name for word in _PART_NAMES[part])


def downloaded_folder() -> Path:
    """The cache's copy of MNIST. Files that are missing or damaged are fetched."""
    folder = cache_folder() / "mnist"
    for name, digest in _SHA256.items():
        if not _is_intact(folder / name, digest):
            _download(folder / name, digest)
    return folder


def _is_intact(path: Path, digest: str) -> bool:
    try:
        return hashlib.sha256(decompressed(path.read_bytes())).hexdigest() == digest
    except (OSError, CumulantNetError):
        return False


def _download(path: Path, digest: str) -> None:
    import pooch

    failures = []
    with replacing(path) as scratch:
        scratch.touch()  # an unwritable cache is not a mirror's fault
        for url in (mirror + path.name for mirror in _MIRRORS):
            print(f"Downloading {url}", file=sys.stderr)
            try:
                pooch.HTTPDownloader(timeout=30)(url, str(scratch), None)
            except OSError as error:
                failures.append(f"{url}: {type(error).__name__}")
                continue
            if _is_intact(scratch, digest):
                return
            failures.append(f"{url}: wrong checksum")
        raise CumulantNetError(
            f"cannot download MNIST ({'; '.join(failures)}); put its four files in a folder and pass --data-dir"
        )
