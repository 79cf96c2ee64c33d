import weakref

import pytest
import torch

from cumulantnet.runtime.base.parts import cat_rows


@pytest.mark.parametrize("size", [1, 3, 10])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_parts_give_the_whole_and_their_source_ends(size, requires_grad):
    whole, ended = torch.arange(20.0).view(10, 2).requires_grad_(requires_grad), []

    def parts():
        yield from (2 * whole).split(size)
        ended.append(True)

    found = cat_rows(parts(), 10)
    assert torch.equal(found, 2 * whole)
    assert found.requires_grad == requires_grad
    assert ended


def test_earlier_parts_are_not_kept():
    made, alive = [], []

    def part(_):
        alive.append(sum(earlier() is not None for earlier in made))
        made.append(weakref.ref(new := torch.ones(2)))
        return new

    assert cat_rows(map(part, range(20)), 40).sum() == 40
    assert max(alive) == 1
