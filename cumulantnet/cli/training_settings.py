"""The options of `train`, and the combinations of them that make no sense. Loads no torch."""

import enum
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.cli.options import refuse_options


class Coding(enum.StrEnum):
    SAMPLES = "samples"
    CLASSES = "classes"
    COMPONENTS = "components"


class ObjectiveOption(enum.StrEnum):
    SQUARED_ERROR = "squared-error"
    CROSS_ENTROPY = "cross-entropy"

    @property
    def keyword(self) -> str:
        """As Python spells it."""
        return self.name.lower()


class Method(enum.StrEnum):
    AUTO = "auto"
    DIAGRAMS = "diagrams"
    DRAWS = "draws"


class RateSchedule(enum.StrEnum):
    CONSTANT = "constant"
    COSINE = "cosine"
    ONE_CYCLE = "one-cycle"


class BackendOption(enum.StrEnum):
    AUTO = "auto"
    TORCH = "torch"
    NUMBA = "numba"


class Scale(enum.StrEnum):
    COLUMNS = "columns"
    COMMON = "common"
    NONE = "none"


class TaskDefaults(NamedTuple):
    depth: int = 1
    width: int = 100
    steps: int = 2000
    batch_size: int = 10


# Sections 3.2, 7.2 and 6.2 of the thesis.
_TASK_DEFAULTS = {
    "xor": TaskDefaults(width=10),
    "hills": TaskDefaults(depth=2, width=10),
    "mnist": TaskDefaults(steps=1200, batch_size=100),
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None stands for an option that was not given."""

    on: Coding | None
    objective: ObjectiveOption
    method: Method
    spread: float | None
    shrinkage: float | None
    input_order: int | None
    rank: int | None
    components: int | None
    truncation: str | None
    alpha_order: int | None
    wide: bool
    allow_invalid: bool
    activation: str
    depth: int | None
    width: int | None
    bias_std: float | None
    steps: int | None
    lr: float
    weight_decay: float
    schedule: RateSchedule
    batch_size: int | None
    seed: int
    backend: BackendOption
    test_share: float | None
    scale: Scale | None

    def __post_init__(self) -> None:
        if not 0 < self.lr < math.inf:
            raise CumulantNetError(f"--lr must be a positive number, not {self.lr}")
        sizes = {"--bias-std": self.bias_std, "--weight-decay": self.weight_decay, "--spread": self.spread}
        for option, size in sizes.items():
            if size is not None and not 0 <= size < math.inf:
                raise CumulantNetError(f"{option} must be a number that is not negative, not {size}")
        if self.shrinkage is not None and not 0 <= self.shrinkage <= 1:
            raise CumulantNetError(f"--shrinkage must be a share from 0 to 1, not {self.shrinkage}")
        if self.test_share is not None and not 0 <= self.test_share < 1:
            raise CumulantNetError(f"--test-share must be at least 0 and below 1, not {self.test_share}")
        if self.truncation is not None and not re.fullmatch("exact|[1-9][0-9]{0,3}", self.truncation):
            raise CumulantNetError(f"--truncation must be an order, such as 2, or 'exact', not {self.truncation!r}")
        cuts = {"--alpha-order": self.alpha_order, "--wide": self.wide}
        of_diagrams = {"--truncation": self.truncation, "--allow-invalid": self.allow_invalid, **cuts}
        if self.on is Coding.SAMPLES:
            statistical = {
                "--input-order": self.input_order,
                "--rank": self.rank,
                "--components": self.components,
                "--method": self.method is not Method.AUTO,
                "--spread": self.spread,
                "--shrinkage": self.shrinkage,
            }
            refuse_options(statistical | of_diagrams, "has no effect with --on samples")
        elif self.method is Method.DRAWS:
            refuse_options(of_diagrams, "has no effect with --method draws")
        else:
            refuse_options({"--batch-size": self.batch_size}, "needs --on samples or --method draws")
            refuse_options({"--spread": self.spread}, "needs --method draws")
        if self.on is Coding.CLASSES and self.components != 1:
            refuse_options({"--components": self.components}, "contradicts --on classes; use --on components")
        if self.is_exact:
            refuse_options(cuts, "drops terms, which contradicts --truncation exact")
        if self.depth == 0:
            refuse_options({"--width": self.width}, "has no effect with --depth 0")

    @property
    def is_exact(self) -> bool:
        return self.truncation == "exact"

    @property
    def asks_for_diagrams(self) -> bool:
        return self.truncation is not None or self.alpha_order is not None or self.wide or self.allow_invalid

    def budget(self, task: str) -> TaskDefaults:
        given = {name: value for name in TaskDefaults._fields if (value := getattr(self, name)) is not None}
        return _TASK_DEFAULTS.get(task, TaskDefaults())._replace(**given)

    def coding(self, has_components: bool) -> Coding:
        """`--on`, or what the other options imply. A known mixture is the exact description of its data."""
        if self.on is not None:
            return self.on
        if self.components is not None:
            return Coding.COMPONENTS if self.components > 1 else Coding.CLASSES
        is_untouched = self.input_order is None and self.rank is None
        return Coding.COMPONENTS if has_components and is_untouched else Coding.CLASSES
