"""Clusters the novel inputs in a stream, at about the grain of a class.

One odd input proves little, since a familiar input's novelty is uniform from 0 to 1. So an input
counts as novel if its neighbours are novel on average. Those are clustered by Ward's method.
"""

import numpy as np
import torch
from scipy.cluster.hierarchy import ward
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from torch import Tensor

from workloads.rows import Rows

MIN_SIZE = 5
NOVEL_NEIGHBOURHOODS = {MIN_SIZE: 0.93, 15: 0.75}
"""An input is novel if, for either size, that many of the nearest have this mean novelty."""
NEIGHBOUR_WIDTH, CLUSTER_WIDTH = 128, 64
"""The number of principal components for each of the two steps."""
MAX_FITTED = 2048
MAX_CLUSTERED = 4096
"""Ward's method needs memory for every pair, so any further inputs join the nearest cluster."""
MIN_SEPARATION = 0.25
"""Two clusters stay apart if their squared distance is this many times their variance."""
SELECTION_BIAS = 4
"""Plus this many times what sampling would give, since clustering picked them to be far apart."""
MAX_RELATIVE_DISTANCE = 2.5
"""A member is a stray beyond this multiple of its cluster's median squared distance."""
MIN_VARIANCE = 1 / 8
"""Over the stray distance. Near copies, as from a fixed camera, are not split by trifles."""
CHUNK = 1024


def cluster(
    features: Rows | Tensor, novelty: Tensor, stray_distance: float, count: int | None = None
) -> list[Tensor]:
    """Return each cluster's rows of [inputs, width] features: largest first, most typical first.

    `count` asks for about that many clusters. By default, their separation decides.
    """
    if len(novelty) < MIN_SIZE or len(rows := _novel_rows(features, novelty)) < MIN_SIZE:
        return []
    points = _embed(features, rows, CLUSTER_WIDTH)
    centres = _ward_centres(_sample(points, MAX_CLUSTERED), MIN_VARIANCE * stray_distance, count)
    labels = torch.cat([torch.cdist(part, centres).argmin(1) for part in points.split(CHUNK)])
    clusters = (_trim(features, rows[labels == each], stray_distance) for each in labels.unique())
    return sorted((each for each in clusters if len(each) >= MIN_SIZE), key=len, reverse=True)


def _novel_rows(features: Rows | Tensor, novelty: Tensor) -> Tensor:
    points = _embed(features, torch.arange(len(novelty)), NEIGHBOUR_WIDTH).numpy()
    search = NearestNeighbors(n_neighbors=min(len(points), max(NOVEL_NEIGHBOURHOODS))).fit(points)
    nearby = novelty[search.kneighbors(points, return_distance=False)]
    tests = [nearby[:, :size].mean(1) >= least for size, least in NOVEL_NEIGHBOURHOODS.items()]
    return torch.stack(tests).any(0).nonzero()[:, 0]


def _embed(features: Rows | Tensor, rows: Tensor, width: int) -> Tensor:
    """Project some rows onto their principal components, reading a chunk at a time.

    Squared distances are scaled to be means over the features.
    """
    fitted = features[_sample(rows, MAX_FITTED)]
    pca = PCA(min(width, *fitted.shape), svd_solver="randomized", random_state=0)
    with np.errstate(invalid="ignore"):  # copies of one input have no variance to explain
        axes = torch.from_numpy(pca.fit(fitted.numpy()).components_).T / fitted.shape[1] ** 0.5
    centre = fitted.mean(0)
    return torch.cat([(features[part] - centre) @ axes for part in rows.split(CHUNK)])


def _sample(rows: Tensor, most: int) -> Tensor:
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows[order[:most].sort().values]


def _ward_centres(points: Tensor, min_variance: float, count: int | None) -> Tensor:
    """Follow Ward's merges, except those that join distinct clusters or leave under `count`."""
    nodes = [[[row]] for row in range(len(points))]
    for step, (left, right) in enumerate(ward(pdist(points.numpy()))[:, :2].astype(int)):
        parts = nodes[left] + nodes[right]
        nodes[left] = nodes[right] = []
        if count:
            merges = len(points) - step > count
        else:
            merges = len(parts) == 2 and not _are_distinct(
                points[parts[0]], points[parts[1]], min_variance
            )
        nodes.append([parts[0] + parts[1]] if merges else parts)
    large = [rows for rows in nodes[-1] if len(rows) >= MIN_SIZE] or nodes[-1]
    return torch.stack([points[rows].mean(0) for rows in large])


def _are_distinct(one: Tensor, other: Tensor, min_variance: float) -> bool:
    if (size := len(one) + len(other)) < 2 * MIN_SIZE:
        return False
    variance = sum((each - each.mean(0)).square().sum() for each in (one, other)) / (size - 2)
    least = MIN_SEPARATION + SELECTION_BIAS * (1 / len(one) + 1 / len(other))
    return bool(
        (one.mean(0) - other.mean(0)).square().sum() > least * max(float(variance), min_variance)
    )


def _trim(features: Rows | Tensor, rows: Tensor, stray_distance: float) -> Tensor:
    """Drop a cluster's strays, by their distance in all of the features, and sort the rest."""
    if len(rows) < MIN_SIZE:
        return rows
    centre = features[_sample(rows, CHUNK)].mean(0)
    distances = torch.cat(
        [(features[part] - centre).square().mean(1) for part in rows.split(CHUNK)]
    )
    distances *= len(rows) / (len(rows) - 1)  # each member has pulled the centre towards itself
    usual = max(float(distances.median()), MIN_VARIANCE * stray_distance)
    limit = min(stray_distance, MAX_RELATIVE_DISTANCE * usual)
    return rows[distances.argsort(stable=True)[: int((distances <= limit).sum())]]
