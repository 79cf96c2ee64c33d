"""The kernels in generated/. `make kernels` runs this module to write them."""

from pathlib import Path

from cumulantnet import generated
from cumulantnet._base.family import QUADRATIC
from cumulantnet._base.files import write_atomically
from cumulantnet._base.spec import SHARED_LINEAR, Fourth, KernelSpec, Third, general_spec
from cumulantnet.codegen.compiler import runtime_source

SHIPPED = (
    SHARED_LINEAR,
    # Samples; Gaussian, alone and after input of orders 3 and 4; orders 3 and 4 in full.
    *(KernelSpec(QUADRATIC, *orders) for orders in ((1, 1), (2, 2), (3, 2), (4, 2), (2, 3), (3, 3), (2, 4), (4, 4))),
    # Eq. 97: its first layer, its inner layers, and its last one before a loss.
    *(KernelSpec(QUADRATIC, *orders, alpha_order=1) for orders in ((2, 3), (3, 3), (3, 2))),
    general_spec(2, 2),
    # Order 3 in factors, which `predict` must not wait for: its first layer, its inner layers, and its last one.
    *(general_spec(held, 3, third=Third.FACTORS, fourth=Fourth.TRACE) for held in (2, 4)),
    general_spec(4, 2),
)


def shipped_sources() -> dict[str, str]:
    return {
        f"{spec.name}_{backend}.py": runtime_source(spec, backend) for spec in SHIPPED for backend in ("torch", "numba")
    }


if __name__ == "__main__":
    for name, source in shipped_sources().items():
        path = Path(generated.__file__).with_name(name)
        # An untouched file keeps its compiled loops in numba's cache.
        if not path.exists() or path.read_text(encoding="utf-8") != source:
            write_atomically(path, source)
