import pytest
import torch

from workloads.classification.features import (
    average_pool,
    centre_contrasts,
    centre_pool,
    global_pool,
)

GRID = torch.zeros(2, 4, 4, 3)
GRID[:, 1:3, 1:3] = 8
TOKENS = torch.cat([torch.full((2, 1, 3), -1.0), GRID.flatten(1, 2)], 1)


@pytest.mark.parametrize(
    ("activation", "prefix_tokens", "expected"),
    [
        (TOKENS, 1, [-1, 2, 8]),
        (TOKENS[:, 1:], 0, [2, 2, 8]),
        (GRID, 0, [2, 2, 8]),
        (GRID.permute(0, 3, 1, 2), 0, [2, 2, 8]),
        (torch.ones(2, 3), 0, [1, 1, 1]),
    ],
)
def test_pooling_handles_every_layout(activation, prefix_tokens, expected):
    for pool, value in zip((global_pool, average_pool, centre_pool), expected, strict=True):
        assert pool(activation, prefix_tokens).tolist() == [[value] * 3] * 2


def test_contrasts_tell_where_in_the_centre_a_thing_is():
    grid = torch.zeros(3, 8, 8, 4)
    grid[..., 0] = 1
    grid[0, 2:4, 2:6, 1] = grid[1, 4:6, 2:6, 1] = grid[2, 2:6, 2:4, 1] = 5  # top, bottom, left
    vertical, horizontal = (part[:, 1].sign().tolist() for part in centre_contrasts(grid, 0))
    assert (vertical, horizontal) == ([1, -1, 0], [0, 0, 1])
    assert not torch.cat(centre_contrasts(torch.arange(8.0).view(2, 4), 0)).any()
