import pytest
import torch

from orchestrator.discovery import clustering
from orchestrator.discovery.clustering import cluster

WIDTH, STRAY_DISTANCE = 200, 0.4


def blobs(*sizes, spread=0.4):
    torch.manual_seed(0)
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return torch.randn(len(sizes), WIDTH)[labels] + spread * torch.randn(len(labels), WIDTH), labels


def members(clusters, labels):
    return [labels[rows].tolist() for rows in clusters]


def test_classes_are_found_largest_first_and_strays_are_left_out():
    features, labels = blobs(8, 40, 20, *[1] * 12)
    found = cluster(features, torch.ones(len(labels)), STRAY_DISTANCE)
    assert members(found, labels) == [[1] * 40, [2] * 20, [0] * 8]


def test_inputs_that_are_each_a_little_odd_are_novel_together():
    features, labels = blobs(300, 40)
    novelty = torch.rand(len(labels))
    novelty[labels == 1] = 0.8 + 0.15 * torch.rand(40)  # none would be unknown
    assert members(cluster(features, novelty, STRAY_DISTANCE), labels) == [[1] * 40]


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_number_of_clusters_can_be_asked_for(count):
    features, _ = blobs(30, 30, 30, 30)
    assert len(cluster(features, torch.ones(120), 10, count)) == count


@pytest.mark.parametrize(("size", "found"), [(0, 0), (4, 0), (5, 1), (30, 1)])
def test_few_inputs_and_copies_of_one(size, found):
    assert len(cluster(torch.ones(size, WIDTH), torch.ones(size), STRAY_DISTANCE)) == found


def test_inputs_beyond_the_sample_join_the_nearest_cluster(monkeypatch):
    monkeypatch.setattr(clustering, "MAX_CLUSTERED", 50)
    features, labels = blobs(300, 200)
    found = cluster(features, torch.ones(500), STRAY_DISTANCE)
    assert members(found, labels) == [[0] * 300, [1] * 200]


def test_near_copies_are_not_split_by_a_slight_difference():
    features, _ = blobs(20, 20, 1, spread=0.01)
    [found] = cluster(1 + features / 20, torch.ones(41), STRAY_DISTANCE)
    assert len(found) == 41
