from cumulantnet.runtime.backends.ops import KernelStage as KernelStage
from cumulantnet.runtime.propagation.program import CacheKey, Value

Recipe, Slot = CacheKey, Value
