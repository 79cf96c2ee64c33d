from cumulantnet.runtime.propagation.program import Builder as Builder
