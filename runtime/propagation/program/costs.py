from cumulantnet.runtime.propagation.costs import Plan as Plan
from cumulantnet.runtime.propagation.costs import plan_of as plan_of
