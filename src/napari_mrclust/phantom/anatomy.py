"""The head's structures, as signed distance fields on a coarse grid.

A field is about the distance in mm to a surface, positive inside. Coordinates are (x,
y, z) in mm towards right, anterior and superior, from about the anterior commissure.
Thin structures such as the cortex are offsets of these fields, so they stay sharp at
voxel sizes far below `FIELD_SPACING_MM`.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import pairwise
from threading import Lock

import numpy as np

from .rendering import FIELDS, UNITS_PER_MM

FIELD_OF_VIEW = (180.0, 220.0, 180.0)
"""The imaged box in mm along (z, y, x)."""

FIELD_SPACING_MM = 2.0
"""The grid spacing of the distance fields."""

_CENTER_MM = (7.0, -14.0, 0.0)
_FOLD_WAVELENGTH_MM = 26.0
_build_lock = Lock()


Points = tuple[np.ndarray, ...]
"""The x, y and z of some points in mm, as arrays that broadcast together."""


def get_distance_fields(seed: int) -> np.ndarray:
    """Return the (z, y, x, field) fixed-point distance fields for `seed`."""
    # Threads that start together would otherwise each build their own copy.
    with _build_lock:
        return _build_distance_fields(seed)


@lru_cache(maxsize=2)
def _build_distance_fields(seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    points = _make_grid_points()
    solids = {name: _mirror_x(half) for name, half in _build_right_half().items()}
    fields = solids | _build_sulci(points, solids, rng) | _build_lesion(points, rng)
    fields["marbling"] = _make_noise_field(points, 22, rng, 10)
    sylvian = _build_sylvian_fissure(points, 1.3 * fields["marbling"])
    fields["cerebrum"] = _subtract_solids(solids["hemispheres"], sylvian, blend=2)
    fields["folia"] = solids["folia"] + 0.12 * fields["marbling"]
    table = np.empty((*solids["head"].shape, len(FIELDS)), np.int16)
    for z, plane in enumerate(table):
        depths = np.stack([fields[name][z] for name in FIELDS], axis=-1)
        plane[:] = np.clip(depths, -100, 100) * UNITS_PER_MM
    return table


def _make_grid_points() -> Points:
    axes = [
        (
            np.arange(0, size + FIELD_SPACING_MM, FIELD_SPACING_MM) - size / 2 + center
        ).astype(np.float32)
        for size, center in zip(FIELD_OF_VIEW, _CENTER_MM, strict=True)
    ]
    return tuple(np.meshgrid(*axes, indexing="ij", sparse=True))[::-1]


def _mirror_x(half: np.ndarray) -> np.ndarray:
    return np.concatenate([half[..., :0:-1], half], axis=-1)


def _build_right_half() -> dict[str, np.ndarray]:
    """Return the fields of the symmetric structures, the same for every seed."""
    x, y, z = _make_grid_points()
    x = x[..., x.size // 2 :]
    p = (x, y, z)
    lobes = _unite_solids(
        _make_ellipsoid(p, (0, -23, 20), (64, 71, 54)),
        _make_ellipsoid(p, (6, 17, 15), (46, 49, 42)),
        _make_ellipsoid(p, (12, -68, 5), (36, 33, 28)),
        _make_ellipsoid(p, (40, -20, -15), (24, 44, 22), -20),
        _make_ellipsoid(p, (0, -16, 10), (63, 77, 42)),
        blend=6,
    )
    cerebellum = _unite_solids(
        _make_ellipsoid(p, (22, -61, -37), (30, 27, 20)),
        _make_ellipsoid(p, (0, -60, -28), (20, 21, 22)),
        blend=6,
    )
    stem = _unite_solids(
        _make_tube(
            p, (5, -20, -6, 9), (0, -28, -26, 10), (0, -37, -55, 7), (0, -44, -90, 5)
        ),
        _make_ellipsoid(p, (0, -25, -33), (16, 13, 14)),
        blend=3,
    )
    cranium = _unite_solids(lobes + 1.0, cerebellum + 1.0, stem + 2.5, blend=12)
    cistern = _make_ellipsoid(p, (0, -22, -35), (18, 36, 26))
    outer = _subtract_solids(lobes, cerebellum + 2, cistern, blend=5)
    inner = _build_deep_structures(p)
    bridge = _make_ellipsoid(p, (0, -5, 2), (300, 37, 27))
    fissure = 0.5 - np.hypot(x, np.maximum(bridge, 0))
    hemispheres = _subtract_solids(outer, fissure, blend=4)
    peduncle = _make_tube(p, (8, -30, -33, 6), (19, -50, -35, 7), (24, -60, -36, 6))
    arbor = _make_ellipsoid(p, (0, -53, -32), (32, 9, 5))
    return {
        **inner,
        **_build_face(p, cranium),
        "cranium": cranium,
        "hemispheres": hemispheres,
        "cerebellum": cerebellum,
        # Lobules fan out from the fourth ventricle, one for each unit of this field.
        "folia": 3.6 * np.arctan2(z + 32 - x**2 / 160, np.hypot(y + 38, 5)),
        "tracts": _unite_solids(inner["tracts"], stem, peduncle, arbor, blend=2),
    }


def _build_sylvian_fissure(points: Points, perturbation: np.ndarray) -> np.ndarray:
    """Return the field of the fissure above the temporal lobe and over the insula."""
    x, y, z = p = (abs(points[0]), points[1], points[2])
    cleft = np.hypot(
        0.9 * (z + 4 + 0.45 * y + perturbation),
        np.maximum(_unite_solids(40 - x, -42 - y, y - 26), 0),
    )
    rim = _make_ellipsoid(p, (40, -3, 1), (300, 23, 14), -15)
    insula = np.hypot(
        x - 41 + (y + 6) ** 2 / 130 + 0.6 * perturbation, np.minimum(rim, 0)
    )
    return 1.2 - np.minimum(cleft, insula)


def _build_deep_structures(p: Points) -> dict[str, np.ndarray]:
    """Return the fields of the ventricles, deep grey nuclei and corpus callosum."""
    x, y, z = p
    lateral = _make_tube(
        p,
        (13, 25, 5, 3),
        (6.5, 15, 10, 5.5),
        (5, -2, 18, 5),
        (8, -21, 20, 5),
        (21, -40, 16, 5.5),
        (27, -45, 6, 5.5),
        (25, -62, 4, 2),
    )
    ventricles = _unite_solids(
        lateral,
        _make_tube(p, (11, 16, 14, 3), (10.5, 0, 21, 3.2), (14, -23, 23, 3.2)),
        _make_tube(p, (28, -42, 4, 4), (33, -28, -8, 2), (31, -10, -19, 1.8)),
        _make_ellipsoid(p, (0, -11, 3), (2.3, 16, 10)),
        _make_tube(p, (0, -24, -2, 1.3), (0, -34, -17, 1.3), (0, -41, -30, 3)),
        _make_ellipsoid(p, (0, -43, -33), (8, 5, 9)),
        _make_ellipsoid(p, (0, -40, -1), (8, 8, 5)),
        blend=3,
    )
    nuclei = _unite_solids(
        _make_ellipsoid(p, (11, -18, 6), (10, 15, 9.5)),  # thalamus
        _make_ellipsoid((x + y**2 / 90, y, z), (26, 1, 2), (6, 16, 11)),  # putamen
        _make_tube(p, (13, 15, 3, 6), (15, 7, 12, 5), (17, -18, 19, 2.5)),  # caudate
        _make_tube(
            p, (24, -6, -19, 7), (28, -24, -12, 4.5), (24, -36, -3, 3)
        ),  # hippocampus
    )
    # The callosum is an arch in the midline that rises a little towards each side.
    callosum = _make_tube(
        (np.maximum(x - 12, 0), y, z - x**2 / 90),
        (0, 17, -1, 2),
        (0, 26, 8, 5),
        (0, 17, 20, 3.6),
        (0, -3, 27, 3.2),
        (0, -24, 27, 3),
        (0, -37, 17, 5.5),
    )
    return {"ventricles": ventricles, "nuclei": nuclei, "tracts": callosum}


def _build_face(p: Points, cranium: np.ndarray) -> dict[str, np.ndarray]:
    """Return the fields of the head's outline, eyes, orbits and airways."""
    head = _unite_solids(
        cranium + 13,
        _make_ellipsoid(p, (0, 20, -48), (68, 58, 66)),
        _make_ellipsoid(p, (0, -30, -70), (70, 66, 76)),
        _make_tube(p, (0, 72, -22, 4), (0, 83, -56, 9), (9, 76, -62, 7)),
        blend=8,
    )
    airways = _unite_solids(
        _make_ellipsoid(p, (25, 43, -65), (12, 16, 13)),
        _make_ellipsoid(p, (5, 42, -58), (3.5, 28, 14)),
        _make_ellipsoid(p, (4, 17, -41), (9, 10, 7)),
        _make_tube(p, (0, 12, -64, 7), (0, -2, -90, 7)),
    )
    return {
        "head": head,
        "airways": airways,
        "eyes": _make_ellipsoid(p, (31, 56, -40), (12, 12, 12)),
        "orbits": _make_tube(p, (30, 52, -40, 15), (17, 24, -32, 4)),
    }


def _build_sulci(
    points: Points, solids: dict[str, np.ndarray], rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return the signed distance to the sulcal walls, and depth below the floors."""
    depth = solids["hemispheres"]
    is_near_brain = depth > -6
    # Sampling the pattern nearer the surface makes sulci run inwards, not along it.
    inward = np.gradient(_blur_field(depth), FIELD_SPACING_MM)[::-1]
    lift = 0.75 * (depth[is_near_brain] - 6)
    near_points = tuple(np.broadcast_to(p, depth.shape)[is_near_brain] for p in points)
    lifted = tuple(
        p - lift * n[is_near_brain] for p, n in zip(near_points, inward, strict=True)
    )
    # Perturb the sulci with depth, so that gyri branch instead of running parallel.
    lifted = tuple(p + 1.0 * _make_noise_field(near_points, 30, rng, 6) for p in lifted)
    pattern = np.zeros_like(depth)
    pattern[is_near_brain] = _make_noise_field(lifted, _FOLD_WAVELENGTH_MM, rng, 40)
    slope = np.sqrt(sum(g**2 for g in np.gradient(pattern, FIELD_SPACING_MM)))
    # For a sine wave this is the exact distance to the nearest zero.
    frequency = 2 * np.pi / _FOLD_WAVELENGTH_MM
    walls = np.arctan2(frequency * pattern, slope) / frequency
    sulcal_depth = np.zeros_like(depth)
    sulcal_depth[is_near_brain] = 17 + 4.5 * _make_noise_field(lifted, 38, rng)
    deep = _unite_solids(solids["ventricles"], solids["nuclei"], solids["tracts"])
    return {"walls": walls, "floors": _unite_solids(depth - sulcal_depth, deep + 8)}


def _blur_field(field: np.ndarray) -> np.ndarray:
    for axis in (0, 1, 2) * 2:
        field = (np.roll(field, 2, axis) + field + np.roll(field, -2, axis)) / 3
    return field


def _build_lesion(points: Points, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return the fields of a lobed tumour in the right frontal lobe and its oedema."""
    center = (np.array([33, 16, 19]) + rng.uniform(-3, 3, 3)).tolist()
    mass = _make_ellipsoid(points, center, (14, 17, 16))
    lumps = _make_noise_field(points, 24, rng, 8)
    swelling = _make_ellipsoid(
        points, (center[0] - 1, center[1] - 4, center[2]), (20, 30, 24)
    )
    return {"tumour": mass + 1.3 * lumps, "oedema": swelling - 1.8 * lumps}


def _make_ellipsoid(
    points: Points, center: Sequence[float], radii: Sequence[float], pitch: float = 0
) -> np.ndarray:
    """Return the field of an ellipsoid whose front is raised by `pitch` degrees."""
    x, y, z = (p - c for p, c in zip(points, center, strict=True))
    cos, sin = float(np.cos(np.radians(pitch))), float(np.sin(np.radians(pitch)))
    y, z = cos * y + sin * z, cos * z - sin * y
    a, b, c = radii
    # The small term gives the centre itself a depth.
    u, v, w = (x / a) ** 2 + 1e-6, (y / b) ** 2, (z / c) ** 2
    level = np.sqrt(u + (v + w))
    return level * (1 - level) / np.sqrt(u / a**2 + (v / b**2 + w / c**2))


def _make_tube(points: Points, *knots: Sequence[float]) -> np.ndarray:
    """Return the field of a tube through `knots`, each (x, y, z, radius)."""
    x, y, z = points
    segments = []
    for start, stop in pairwise(knots):
        dx, dy, dz, dr = (b - a for a, b in zip(start, stop, strict=True))
        u, v, w = x - start[0], y - start[1], z - start[2]
        fraction = np.clip((u * dx + (v * dy + w * dz)) / (dx**2 + dy**2 + dz**2), 0, 1)
        squared_distance = (
            (u - fraction * dx) ** 2
            + (v - fraction * dy) ** 2
            + (w - fraction * dz) ** 2
        )
        segments.append(start[3] + fraction * dr - np.sqrt(squared_distance))
    return _unite_solids(*segments)


def _unite_solids(*solids: np.ndarray, blend: float = 0) -> np.ndarray:
    """Return the union of `solids`, smoothed over `blend` mm."""

    def unite_pair(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if not blend:
            return np.maximum(a, b)
        return np.maximum(a, b) + np.maximum(blend - abs(a - b), 0) ** 2 / (4 * blend)

    return reduce(unite_pair, solids)


def _subtract_solids(
    solid: np.ndarray, *holes: np.ndarray, blend: float = 0
) -> np.ndarray:
    """Return `solid` without `holes`, smoothed over `blend` mm."""
    return -_unite_solids(-solid, *holes, blend=blend)


def _make_noise_field(
    points: Points, wavelength: float, rng: np.random.Generator, wave_count: int = 12
) -> np.ndarray:
    """Return a unit-variance sum of `wave_count` waves of about `wavelength` mm."""
    x, y, z = points
    vectors = rng.normal(size=(wave_count, 3))
    lengths = wavelength * rng.uniform(0.85, 1.15, wave_count)
    vectors *= (2 * np.pi / lengths / np.linalg.norm(vectors, axis=1))[:, None]
    phases = rng.uniform(0, 2 * np.pi, wave_count)
    total = np.zeros(np.broadcast_shapes(x.shape, y.shape, z.shape), np.float32)
    for (a, b, c), phase in zip(vectors.tolist(), phases.tolist(), strict=True):
        total += np.sin(a * x + (b * y + c * z + phase))
    return total * (2 / wave_count) ** 0.5
