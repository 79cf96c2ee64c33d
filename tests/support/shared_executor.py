"""An executor that shares every loop among three threads, and runs their shares in turn."""

from cumulantnet._support.numba_executor import Executor


class SharedExecutor(Executor):
    """The last share goes first, so that one that undoes or needs another's work shows."""

    def threads_for(self, work):
        return 3 if work else 1

    def share(self, function, threads, pointers):
        for first in reversed(range(threads)):
            function(first, threads, *pointers)
