"""Clusters points that are spread over four processes, with Lloyd's algorithm for k-means.

python python/examples/k_means.py
"""

import numpy as np
from numpy.typing import NDArray

import ignis

TRUE_CENTRES = np.array([[-4.0, 0.0], [0.0, 5.0], [4.0, 1.0]])
MOST_STEPS = 100


def squared_distances(points: NDArray[np.float64], centres: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.asarray(((points[:, None] - centres) ** 2).sum(axis=2))


def k_means(comm: ignis.Communicator, k: int) -> tuple[NDArray[np.float64], float]:
    """Returns the centres, and the mean squared distance of all ranks' points to the nearest."""
    random = np.random.default_rng(comm.rank)
    points = random.normal(random.choice(TRUE_CENTRES, 1000 + 100 * comm.rank))

    # Rank 0 picks points of its own that lie far apart.
    centres = points[:1]
    while comm.rank == 0 and len(centres) < k:
        centres = np.vstack([centres, points[squared_distances(points, centres).min(axis=1).argmax()]])
    centres = comm.broadcast_object(centres)

    labels = np.full(len(points), -1)
    for _ in range(MOST_STEPS):
        previous, labels = labels, squared_distances(points, centres).argmin(axis=1)
        if not comm.all_reduce_scalar((labels != previous).any(), "or"):
            break
        sums, counts = np.zeros_like(centres), np.bincount(labels, minlength=k)
        np.add.at(sums, labels, points)
        comm.all_reduce(sums)
        comm.all_reduce(counts)
        centres[counts > 0] = sums[counts > 0] / counts[counts > 0, None]

    error = comm.all_reduce_scalar(squared_distances(points, centres).min(axis=1).sum())
    return centres, error / comm.all_reduce_scalar(len(points))


if __name__ == "__main__":
    centres, error = ignis.spawn(k_means, 4, args=(3,))[0]
    for x, y in sorted(centres.tolist()):
        print(f"centre at {x:.2f} {y:.2f}")
    print(f"mean squared distance {error:.2f}")
