"""How the Gaussian mixture's time grows with channels, against scikit-learn's.

A full covariance costs the square of the channels for each voxel and class. The
volume is the middle of BrainWeb, with channels that are noisy mixes of its three.
"""

from functools import partial

import numpy as np
from harness import load_brainweb, parse_arguments, print_table, time_interleaved
from sklearn.mixture import GaussianMixture

import napari_mrclust as mr


def add_arguments(parser):
    parser.add_argument("--channels", type=int, nargs="+", default=[32, 64, 128, 256])


def run_mrclust(arrays):
    return mr.cluster(arrays, "gmm", mask="none").labels.compute()


def run_scikit_learn(table):
    sample = table[:: max(table.size // 4_000_000, 1)]
    return GaussianMixture(3, reg_covar=0.05, random_state=0).fit(sample).predict(table)


def compute_log_likelihood(table, labels):
    """The mean log-likelihood of the voxels, each under its own class's Gaussian."""
    total = -table.shape[1] / 2 * np.log(2 * np.pi * np.e)
    for label in np.unique(labels):
        class_voxels = table[labels.ravel() == label]
        fraction, size = (
            len(class_voxels) / len(table),
            np.linalg.slogdet(np.cov(class_voxels.T))[1],
        )
        total += fraction * (np.log(fraction) - size / 2)
    return total


def main():
    args, rng, rows = (
        parse_arguments(__doc__, add_arguments),
        np.random.default_rng(0),
        [],
    )
    channels = load_brainweb(args.data)[0].channels.values()
    center_crop = np.array([c[70:110, 70:150, 50:130] for c in channels], np.float32)
    for count in args.channels:
        mixes = rng.dirichlet(np.full(3, 0.5), count).astype(np.float32)
        arrays = np.tensordot(mixes, center_crop, 1)
        arrays += 5 * rng.standard_normal(arrays.shape, np.float32)
        table = arrays.reshape(count, -1).T.copy()
        sides = {
            "ours": partial(run_mrclust, arrays),
            "peer": partial(run_scikit_learn, table),
        }
        seconds, outputs = time_interleaved(sides, 3, warm_up=not rows)
        mrclust_fit, peer_fit = (
            compute_log_likelihood(table, outputs[side][0]) for side in sides
        )
        rows.append(
            {
                "channels": count,
                "our s": seconds["ours"],
                "scikit-learn's s": seconds["peer"],
                "times faster": seconds["peer"] / seconds["ours"],
                "our gain in log-likelihood": mrclust_fit - peer_fit,
            }
        )
    print_table(rows, "3 classes in 256,000 voxels, fitted and labelled")


if __name__ == "__main__":
    main()
