import pytest
import torch

from workloads.classification.features import average_pool, centre_pool, global_pool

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
