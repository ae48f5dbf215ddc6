"""The head's materials, and the kernels that render distance fields as voxels."""

import math

import numpy as np

from ..core.jit import jit

FIELDS = (
    "head",
    "cranium",
    "airways",
    "eyes",
    "orbits",
    "marbling",
    "cerebrum",
    "walls",
    "floors",
    "cerebellum",
    "folia",
    "tracts",
    "nuclei",
    "ventricles",
    "tumour",
    "oedema",
)
"""The names along the last axis of the distance fields."""

UNITS_PER_MM = 256
"""The fixed-point scale of the distance fields."""

_HEAD, _CRANIUM, _AIRWAYS, _EYES, _ORBITS, _MARBLING, _CEREBRUM, _WALLS = range(8)
_FLOORS, _CEREBELLUM, _FOLIA, _TRACTS, _NUCLEI, _VENTRICLES = range(8, 14)
_TUMOUR, _SWELLING = range(14, 16)
_FIELD_COUNT = len(FIELDS)

_AIR, _CSF, _CORTEX, _NUCLEUS, _WHITE, _OEDEMA, _RIM, _CORE = range(8)
_BONE, _MARROW, _MUSCLE, _FAT, _VITREOUS = range(8, 13)

_CORTEX_MM = 2.8
_SULCUS_HALF_WIDTH_MM = 0.55


TISSUES = {
    0: "air",
    1: "CSF",
    2: "grey matter",
    3: "white matter",
    4: "lesion",
    5: "skull",
    6: "scalp",
}
"""The name of each true label."""

CHANNELS = ("PD", "T1", "T2", "FLAIR", "T1ce")

# Rows are in the order of the material indices above.
_MATERIALS = np.array(
    [
        # label, PD, T1, T2, FLAIR, T1ce
        (0, 0, 0, 0, 0, 0),  # air
        (1, 930, 200, 980, 110, 200),  # CSF
        (2, 830, 535, 460, 620, 540),  # cortex
        (2, 820, 560, 440, 590, 575),  # deep nuclei
        (3, 700, 740, 310, 460, 740),  # white matter
        (4, 920, 520, 760, 950, 520),  # oedema
        (4, 900, 450, 680, 860, 1000),  # tumour rim
        (4, 950, 320, 920, 780, 330),  # tumour core
        (5, 90, 70, 50, 50, 70),  # bone
        (5, 380, 400, 190, 240, 410),  # marrow
        (6, 620, 400, 210, 290, 450),  # muscle and skin
        (6, 820, 980, 430, 700, 980),  # fat
        (6, 900, 220, 950, 130, 220),  # vitreous body
    ],
    float,
)

LABELS = _MATERIALS[:, 0].copy()
"""The true label of each material."""

INTRACRANIAL = np.isin(LABELS, (1, 2, 3, 4)).astype(float)
"""One for the materials inside the brain mask, zero for the others."""


def get_intensities(channel: str) -> np.ndarray:
    """Return the noiseless intensity of each material in `channel`."""
    return _MATERIALS[:, 1 + CHANNELS.index(channel)].copy()


def get_max_brain_intensity(channel: str) -> float:
    """Return the intensity of the brightest healthy brain tissue in `channel`."""
    return float(get_intensities(channel)[np.isin(LABELS, (1, 2, 3))].max())


@jit
def _composite_over(below: float, above: float, depth: float) -> float:
    """Blend `above` over `below`; `depth` is in widths of the partial-volume ramp."""
    opacity = depth + 0.5
    if opacity <= 0:
        return below
    return above if opacity >= 1 else below + (above - below) * opacity


@jit
def _render_extracranial(
    fields: np.ndarray, intensities: np.ndarray, sharpness: float
) -> float:
    """Return the intensity of scalp, face or skull for one voxel's `fields`."""
    head, skull_distance, marbling = fields[_HEAD], -fields[_CRANIUM], fields[_MARBLING]
    fat = 5.2 + 0.3 * marbling + max(skull_distance - 12, 0.0) * 0.08 - head
    # Thin planes of fat separate the muscles of the face and neck.
    planes = -0.15 - 0.3 * abs(abs(head + 2 * marbling - 25) - 7)
    planes = min(planes, 0.2 * (skull_distance - 12))
    fat = min(max(fat, max(planes, fields[_ORBITS])), head - 1.6)
    value = _composite_over(intensities[_MUSCLE], intensities[_FAT], fat * sharpness)
    value = _composite_over(
        value, intensities[_BONE], (fields[_AIRWAYS] + 1.2) * sharpness
    )
    value = _composite_over(value, intensities[_AIR], fields[_AIRWAYS] * sharpness)
    value = _composite_over(value, intensities[_BONE], (6 - skull_distance) * sharpness)
    value = _composite_over(
        value,
        intensities[_MARROW],
        (0.9 + 0.3 * marbling - abs(skull_distance - 3.2)) * sharpness,
    )
    value = _composite_over(
        value, intensities[_MUSCLE], (fields[_EYES] + 0.5) * sharpness
    )
    value = _composite_over(
        value, intensities[_VITREOUS], (fields[_EYES] - 0.8) * sharpness
    )
    return _composite_over(intensities[_AIR], value, head * sharpness)


@jit
def _render_intracranial(
    fields: np.ndarray, intensities: np.ndarray, sharpness: float, lesion: bool
) -> float:
    """Return the intensity of brain or CSF for one voxel's `fields`."""
    floor = max(fields[_FLOORS], 0.0)
    sulcus = (
        math.sqrt(fields[_WALLS] * fields[_WALLS] + floor * floor)
        - _SULCUS_HALF_WIDTH_MM
    )
    # A smooth minimum rounds the crown of each gyrus.
    crown = max(4 - abs(sulcus - fields[_CEREBRUM]), 0.0)
    pial = min(sulcus, fields[_CEREBRUM]) - crown * crown / 16
    value = _composite_over(intensities[_CSF], intensities[_CORTEX], pial * sharpness)
    value = _composite_over(value, intensities[_WHITE], (pial - _CORTEX_MM) * sharpness)

    depth = fields[_CEREBELLUM]
    if depth > -1:
        across = 9 * abs(fields[_FOLIA] - math.floor(fields[_FOLIA]) - 0.5)
        lobule = min(depth, 3.7 + 0.09 * depth - across)
        value = _composite_over(value, intensities[_CORTEX], lobule * sharpness)
        value = _composite_over(
            value,
            intensities[_WHITE],
            min(depth - 3, 0.13 * depth - across) * sharpness,
        )

    value = _composite_over(value, intensities[_WHITE], fields[_TRACTS] * sharpness)
    value = _composite_over(value, intensities[_NUCLEUS], fields[_NUCLEI] * sharpness)
    if lesion:
        # Oedema spreads through white matter and spares the cortex.
        swelling = min(fields[_SWELLING], pial - _CORTEX_MM, -fields[_NUCLEI])
        value = _composite_over(value, intensities[_OEDEMA], swelling * sharpness)
        value = _composite_over(value, intensities[_RIM], fields[_TUMOUR] * sharpness)
        value = _composite_over(
            value, intensities[_CORE], (fields[_TUMOUR] - 4) * sharpness
        )
    return _composite_over(value, intensities[_CSF], fields[_VENTRICLES] * sharpness)


@jit
def _hash_to_uniform(counter: np.uint64) -> tuple[float, float]:
    """Return two uniform numbers in (0, 1) from the SplitMix64 hash of `counter`."""
    bits = counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    high, low = bits >> np.uint64(32), bits & np.uint64(0xFFFFFFFF)
    return (float(high) + 0.5) / 4294967296.0, (float(low) + 0.5) / 4294967296.0


@jit
def render_head(
    distance_fields: np.ndarray,
    zs: np.ndarray,
    ys: np.ndarray,
    xs: np.ndarray,
    intensities: np.ndarray,
    sharpness: float,
    lesion: bool,
    skull: bool,
    out: np.ndarray,
) -> None:
    """Fill `out` with the noiseless head at the grid indices `zs`, `ys` and `xs`.

    `intensities` has a value per material, and `sharpness` is the reciprocal width in
    mm of the partial-volume ramp. Without `skull`, voxels outside the brain are -1.
    """
    first, last = int(xs[0]), int(xs[len(xs) - 1]) + 2
    row = np.empty((distance_fields.shape[2], _FIELD_COUNT), np.float64)
    fields = np.empty(_FIELD_COUNT, np.float64)
    for i in range(len(zs)):
        z = int(zs[i])
        u = zs[i] - z
        for j in range(len(ys)):
            y = int(ys[j])
            v = ys[j] - y
            for x in range(first, last):
                for f in range(_FIELD_COUNT):
                    low = (1 - v) * distance_fields[z, y, x, f] + v * distance_fields[
                        z, y + 1, x, f
                    ]
                    high = (1 - v) * distance_fields[z + 1, y, x, f]
                    high += v * distance_fields[z + 1, y + 1, x, f]
                    row[x, f] = (low + u * (high - low)) * (1 / UNITS_PER_MM)
            for k in range(len(xs)):
                x = int(xs[k])
                w = xs[k] - x
                for f in range(_FIELD_COUNT):
                    fields[f] = row[x, f] + w * (row[x + 1, f] - row[x, f])
                depth = fields[_CRANIUM] * sharpness
                if not skull:
                    value = (
                        _render_intracranial(fields, intensities, sharpness, lesion)
                        if depth > 0
                        else -1.0
                    )
                else:
                    value = (
                        _render_extracranial(fields, intensities, sharpness)
                        if depth < 0.5
                        else 0.0
                    )
                    if depth > -0.5:
                        value = _composite_over(
                            value,
                            _render_intracranial(
                                fields, intensities, sharpness, lesion
                            ),
                            depth,
                        )
                out[i, j, k] = value


@jit
def add_rician_noise(
    clean: np.ndarray,
    counters: np.ndarray,
    sigma: float,
    out: np.ndarray,
) -> None:
    """Write the rows of `clean`, with Rician noise of `sigma`, to `out`.

    `counters` holds the hash counter of each row's first voxel.
    """
    for i in range(clean.shape[0]):
        for k in range(clean.shape[1]):
            value = float(clean[i, k])
            if value < 0:
                out[i, k] = 0
                continue
            a, b = _hash_to_uniform(counters[i] + np.uint64(k))
            radius = sigma * math.sqrt(-2 * math.log(a))
            cross = 2 * value * radius * math.cos(math.pi * b)
            magnitude = math.sqrt(abs(value * value + cross + radius * radius))
            # Zero is reserved for voxels that are outside the brain mask or have no
            # signal.
            min_value = 1.0 if value > 0 else 0.0
            out[i, k] = int(min(max(magnitude + 0.5, min_value), 65535.0))
