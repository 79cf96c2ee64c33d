"""Which backend runs a Program."""

from torch import Tensor

from cumulantnet._base.errors import CumulantNetError
from cumulantnet.runtime.kernels.backends import NUMBA, TORCH, Backend
from cumulantnet.runtime.kernels.kernels import activation_kernel
from cumulantnet.runtime.propagation.program.costs import plan_of
from cumulantnet.runtime.propagation.program.program import Program
from cumulantnet.runtime.propagation.schedule import Schedule

# numba is faster on the CPU once compiled. A long kernel takes many seconds to compile, so it needs work to pay.
_QUICK_TO_COMPILE, _WORTH_COMPILING, _OPERATIONS_PER_TORCH_CALL = 400, 2e9, 5e6
_HALF_A_MINUTE_TO_COMPILE = 2000


def chosen_backend(name: str, schedule: Schedule, program: Program, like: Tensor, repeats: int) -> Backend:
    if name == TORCH.name:
        return TORCH
    obstacle = NUMBA.obstacle(like)
    if name == NUMBA.name:
        if obstacle:
            raise CumulantNetError(f"the numba backend {obstacle}")
        for block in schedule.blocks:
            if block.spec and block.vertex.function.torch_only:
                raise CumulantNetError(f'{block.vertex.name} needs backend="torch" or "auto"')
        return NUMBA
    if obstacle:
        return TORCH
    statements = max((activation_kernel(spec).statements for spec in schedule.specs), default=0)
    if statements <= _QUICK_TO_COMPILE and not any(spec.mask for spec in schedule.specs):
        return NUMBA
    work = repeats * (plan_of(program, NUMBA).operations + _OPERATIONS_PER_TORCH_CALL)
    length = max(1.0, statements / _HALF_A_MINUTE_TO_COMPILE)
    return NUMBA if work >= _WORTH_COMPILING * length**2 else TORCH
