"""What SOURCE names: a built-in task or a user's file. Commands import this only once they run."""

import dataclasses
import math
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import typer
from numpy.typing import NDArray

from cumulantnet._base.errors import CumulantNetError
from cumulantnet._base.text import printable
from cumulantnet.cli.options import NO_DATA_OPTIONS, TASKS, DataOptions, DecimalMark, refuse_options
from cumulantnet.runtime.base.class_names import positions_among
from cumulantnet.runtime.base.memory import require_memory
from cumulantnet.runtime.io.data_files import read_dataset
from cumulantnet.runtime.io.dataset import SEPARATORS, Dataset, Reading, listing

if TYPE_CHECKING:
    from torch import Tensor, nn

    from cumulantnet.runtime.statistics.statistics import Statistics
    from cumulantnet.tasks import MixtureTask

# The thesis tests on 10,000 samples too, which leaves an accuracy uncertain by a quarter of a point.
_TRAINING_SAMPLES, _TEST_SAMPLES = 10_000, 100_000


@dataclasses.dataclass(frozen=True)
class Source:
    """SOURCE with the options that say how to read it. A task's name wins over a file of that name."""

    name: str
    options: DataOptions = NO_DATA_OPTIONS

    def __post_init__(self) -> None:
        if self.name != "mnist":
            refuse_options({"--data-dir": self.options.data_dir}, f"is for the source mnist, not {self.name}")
        if self.is_task:
            self.refuse_file_options(f"is for data files, and {self.name} is a built-in task")
        elif os.path.isdir(self.name):
            raise CumulantNetError(f"{self.name} is a folder; for IDX files use: mnist --data-dir {self.name}")
        elif not os.path.exists(self.name):
            raise CumulantNetError(f"{self.name} is neither a file nor one of the tasks {', '.join(TASKS)}")

    @property
    def is_task(self) -> bool:
        return self.name in TASKS

    def refuse_file_options(self, reason: str) -> None:
        given = {f"--{name}": value or None for name, value in vars(self.options).items() if name != "data_dir"}
        refuse_options(given, reason)

    def mixture(self) -> "MixtureTask | None":
        from cumulantnet import tasks

        return tasks.xor() if self.name == "xor" else tasks.hills() if self.name == "hills" else None

    def read_task(self) -> tuple[Dataset, Dataset]:
        """The training set and the test set."""
        from cumulantnet import tasks

        if mixture := self.mixture():
            train, test = mixture.sample(_TRAINING_SAMPLES, seed=0), mixture.sample(_TEST_SAMPLES, seed=1)
        else:
            task = tasks.digits() if self.name == "digits" else tasks.mnist(self.options.data_dir)
            train, test = task.train, task.test
        classes = np.unique(train[1])
        if unseen := np.setdiff1d(test[1], classes).tolist():
            raise CumulantNetError(f"the test set has the classes {listing(unseen)}, and the training set not")
        names = tuple(map(str, classes))
        return (
            Dataset(train[0], classes.searchsorted(train[1]), names),
            Dataset(test[0], classes.searchsorted(test[1]), names),
        )

    def read_file(self, inputs: Sequence[str] | None = None, classes_are_known: bool = False) -> Dataset:
        given = self.options
        reading = Reading(
            label=given.label,
            targets=given.target or (),
            ignore=given.ignore or (),
            keep=given.keep or (),
            inputs=inputs,
            decimal={None: None, DecimalMark.POINT: ".", DecimalMark.COMMA: ","}[given.decimal],
            separator=None if given.separator is None else _separator(given.separator),
            header=None if given.header is None else _header(given.header),
            encoding=given.encoding,
            classes_are_known=classes_are_known,
        )
        dataset = read_dataset(self.name, reading)
        for text in dataset.notes:
            note(text)
        return dataset


def _separator(text: str) -> str:
    mark = SEPARATORS.get(text.lower(), text.replace("\\t", "\t"))
    if mark and (len(mark) > 1 or mark.isalnum() or mark in '"\r\n'):
        raise CumulantNetError(f"--separator takes one punctuation mark or one of {listing(list(SEPARATORS))}")
    return mark


def _header(text: str) -> int:
    if text.lower() == "none":
        return 0
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise CumulantNetError(f"--header takes a line of the file, counted from 1, or none; not {text!r}")
    return int(text)


def note(text: str) -> None:
    typer.echo(f"Note: {printable(text)}", err=True)


def labels_of(dataset: Dataset) -> NDArray[np.int64]:
    if dataset.labels is None:
        columns = f" (one of {listing(dataset.input_names)})" if dataset.input_names else ", such as --label -1"
        raise CumulantNetError(f"found no labels; name their column with --label{columns}")
    return dataset.labels


def hold_out(dataset: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset | None]:
    """Set aside a share of each class for testing. Every class keeps a sample for training. Targets are one class."""
    labels = labels_of(dataset) if dataset.targets is None else np.zeros(len(dataset.targets), dtype=np.int64)
    held_out = np.zeros(len(labels), dtype=bool)
    generator = np.random.default_rng(seed)
    for members in np.split(labels.argsort(kind="stable"), np.bincount(labels).cumsum()[:-1]):
        rows = generator.permutation(members)
        held_out[rows[: min(round(share * len(rows)), len(rows) - 1)]] = True
    if not held_out.any():
        return dataset, None
    require_memory(
        dataset.samples.nbytes,
        "splitting off the test share",
        "Pass --test-share 0, or run `estimate` and train on the statistics file.",
    )
    return dataset.rows(~held_out), dataset.rows(held_out)


def statistics_of(
    dataset: Dataset,
    order: int,
    rank: int | None,
    components: int,
    seed: int,
    unit: "Tensor | None" = None,
    min_group_size: int | None = 1,
) -> "Statistics":
    """Statistics that stay in this process may have groups of any size."""
    from cumulantnet.runtime.statistics.estimation.estimation import estimate

    return estimate(
        dataset.samples,
        dataset.labels,
        targets=dataset.targets,
        units=unit,
        order=order,
        rank=rank,
        components=components,
        seed=seed,
        class_names=dataset.class_names or None,
        input_names=dataset.input_names,
        target_names=dataset.target_names,
        min_group_size=min_group_size,
    )


def dataset_for(model: "nn.Module", source: Source) -> Dataset:
    """A task's test set or a whole file, in the model's column order. It may have labels, targets or neither."""
    from torch import nn

    from cumulantnet.runtime.base.parts import require_same_axes

    input_names = getattr(model, "input_names", None)
    dataset = source.read_task()[1] if source.is_task else source.read_file(input_names, classes_are_known=True)
    width = dataset.samples.shape[1]
    first, shape = next(model.children(), None), getattr(model, "input_shape", None)
    require_same_axes(dataset.sample_shape, shape)
    needed = math.prod(shape) if shape else first.in_features if isinstance(first, nn.Linear) else width
    if needed != width:
        advice = "; name the others with --label, --target or --ignore" if needed < width and not source.is_task else ""
        raise CumulantNetError(f"the model takes {needed} inputs, but {source.name} has {width}{advice}")
    if input_names and not dataset.input_names:
        note(f"the columns have no names, and are taken to be {listing(input_names)}")
    return dataset


def samples_for(model: "nn.Module", source: Source) -> tuple[NDArray[Any], NDArray[Any], tuple[str, ...]]:
    """The samples of `dataset_for`, their labels, and the model's classes. Labels are indices if it names none."""
    from cumulantnet.runtime.analysis.scores import output_count

    refuse_options({"--target": source.options.target or None}, "is for regression, and this needs classes")
    dataset = dataset_for(model, source)
    labels = labels_of(dataset)
    own_names = getattr(model, "class_names", None)
    class_names = tuple(own_names or _unnamed_classes(dataset, output_count(model, dataset.samples)))
    indices = positions_among(dataset.class_names, class_names)
    if None in indices:
        unknown = dataset.class_names[indices.index(None)]
        raise CumulantNetError(f"the model does not know the class {unknown!r}; it knows {listing(class_names)}")
    return (
        dataset.samples,
        np.array([class_names[i] if own_names else i for i in indices if i is not None])[labels],
        class_names,
    )


def _unnamed_classes(dataset: Dataset, outputs: int) -> Sequence[str]:
    """A model that was saved without class names knows the data's sorted classes, or else 0, 1, ..."""
    count = max(2, outputs)
    return dataset.class_names if len(dataset.class_names) == count else [str(index) for index in range(count)]
