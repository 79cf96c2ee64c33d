"""A machine that shares every loop among three threads, and runs their shares in turn."""

from unittest import mock

from cumulantnet._support import numba_machine


class SharedMachine(numba_machine.Machine):
    """The last share goes first, so that one that undoes or needs another's work shows."""

    least_shared_work = 1

    def __init__(self, dtype):
        super().__init__(dtype, threads=3)

    def launch(self, *launch):
        with mock.patch.object(numba_machine, "thread_limit", lambda: 3):
            super().launch(*launch)

    def share(self, function, threads, pointers):
        for first in reversed(range(threads)):
            function(first, threads, *pointers)
