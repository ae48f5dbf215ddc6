"""A mixture model of the normal tissue in one scan, and maps of deviations from it."""

from collections.abc import Mapping

import numpy as np
from numpy.polynomial import polynomial

from ...algorithms.distances import compute_squared_distances
from ...core.regions import Region, get_full_region
from ...model.tissue_rule import CSF, GREY, PALE, WHITE
from ...preprocess.bias import (
    Linearization,
    compute_gram_matrix,
    evaluate_basis,
    fit_log_fields,
    list_terms,
)
from ...spatial.morphology import fill_cavities
from ..atlas_fit import AtlasFit
from .crop import BrainCrop

_SAMPLE_SIZE = 15_000
_DEGREE = 3
_TERMS = list_terms(_DEGREE)
_FIELD_PENALTY = 2e-4
"""Ridge penalty on the bias field, as a fraction of the total weight."""
_OUTLIER_PRIOR = 0.02
"""The prior of the class of outliers, which is flat over 1.5 times white matter."""
_MIN_SPREAD = 0.02
"""Minimum standard deviation, as a fraction of white matter's intensity."""
_BLUR_SIGMA_MM = 4.0
"""Sigma of a blur that suppresses the cortex and preserves a mass."""
_MAX_BRIGHTNESS = 5.0
"""Hyperintensity is clipped to this z-score before blurring, so a speck is no mass."""
_MIRROR_CELL_MM = 4.0
_ABNORMAL_THRESHOLD = 1.5
"""Blurred z-score above which a region is abnormal."""


class NormalTissueModel:
    """A mixture of CSF, grey, white and outliers, with the atlas as its prior.

    Each `refit_mixture` excludes the regions that the previous fit found hyperintense.
    The model has a separate bias field, which is stiff enough not to absorb a tumour.

    Attributes
    ----------
    medians, spreads
        For each contrast, after `correct_bias`: the median of each tissue, and the
        standard deviation from the expected value, measured on the bright side.
    z_scores
        For each contrast, a map of the deviation from the expected value, in spreads.
    hyperintensity, blurred_hyperintensity, asymmetry
        Maps of the combined z-score, its blur, and the excess of that over the blur in
        the other hemisphere.
    abnormal, excluded
        The mask of bulky hyperintensities and the user's lesions, and the wider mask
        that is excluded from the fit.
    """

    def __init__(
        self, crop: BrainCrop, atlas_fit: AtlasFit | None, user_lesions: np.ndarray
    ) -> None:
        self.crop, self.contrasts = crop, list(crop.images)
        self._user_lesions, self.excluded = user_lesions, user_lesions
        self.set_atlas_priors(atlas_fit)
        observed = np.array([a[crop.inside] for a in crop.images.values()], np.float32)
        observed -= np.c_[list(crop.offsets.values())].astype(np.float32)
        white = observed.compress(self._select_confident_voxels(WHITE), axis=1)
        self._white_medians = np.maximum(
            np.abs(np.median(white, axis=1)), np.float32(1e-30)
        )
        self._observed = observed / self._white_medians[:, None]
        coordinates = crop.inside_indices / np.c_[list(crop.inside.shape)] * 2 - 1
        self._sample_indices = np.arange(
            0, observed.shape[1], observed.shape[1] // _SAMPLE_SIZE + 1
        )
        self._basis = evaluate_basis(
            coordinates[:, self._sample_indices], _TERMS, polynomial.polyvander
        )
        self._field_coefficients = np.zeros((len(observed), len(_TERMS)))
        # Vessels enhance, so T1ce tells healthy tissues apart only on its own.
        self._fitted_contrast_count = max(len(observed) - ("t1ce" in crop.images), 1)
        self._initialize_mixture()

    def set_atlas_priors(self, atlas_fit: AtlasFit | None) -> None:
        """Set the priors from `atlas_fit`; they are uniform if it is None."""
        self.atlas_fit, count = atlas_fit, self.crop.inside_indices.shape[1]
        self.priors = np.full((3, count), np.c_[[0.2, 0.4, 0.4]], np.float32)
        if atlas_fit is not None:
            self._coordinates = atlas_fit.to_mni(
                self.crop.to_scan_indices(self.crop.inside_indices)
            )
            priors = atlas_fit.get_priors_at_mni(self._coordinates)
            self.priors[GREY:] = priors[GREY:PALE] + priors[PALE] / 2
            self.priors[CSF] = (1 - priors[GREY:].sum(axis=0)).clip(min=0)
            self.priors[CSF] += self.priors[GREY] / 5
            self.priors += np.float32(0.01)

    def refit_mixture(self, penalty_factor: float = 1.0) -> None:
        """Run three EM iterations with the bias field, and update the maps."""
        healthy = self._select_healthy_samples()
        observed = self._observed.take(self._sample_indices[healthy], axis=1)
        priors = self.priors.take(self._sample_indices[healthy], axis=1)

        def linearize_model(log_fields: np.ndarray, _: int) -> Linearization:
            x = observed * np.exp(-log_fields)
            responsibilities = self._compute_responsibilities(x, priors)
            for k, weights in enumerate(responsibilities[GREY:], GREY):
                self._means[k] = np.average(x, axis=1, weights=weights)
                offsets = x - self._means[k][:, None].astype(np.float32)
                self._scatter[k] = compute_gram_matrix(offsets, weights) / weights.sum()
            # These arrays are (tissue, contrast, voxel), for grey and white matter.
            means = self._means[GREY:, :, None].clip(min=_MIN_SPREAD)
            variances = self._scatter[GREY:].diagonal(axis1=1, axis2=2)[..., None]
            precisions = (
                responsibilities[GREY:, None] * means**2 / (variances + _MIN_SPREAD**2)
            )
            return Linearization(
                precisions.sum(axis=0).astype(np.float32),
                (precisions * (x / means - 1)).sum(axis=0, dtype=np.float32),
            )

        basis = self._basis.compress(healthy, axis=1)
        penalty = _FIELD_PENALTY * penalty_factor * _TERMS.sum(axis=1) ** 3
        self._field_coefficients = fit_log_fields(
            linearize_model, basis, self._field_coefficients, [penalty] * 3
        )
        self._update_maps()

    def correct_bias(
        self, crop: BrainCrop, contrast: str, box: Region | None = None
    ) -> np.ndarray:
        """Return an image of `crop` without bias, with white matter about 1."""
        box, zero = (
            box or get_full_region(crop.inside.shape),
            np.float32(crop.offsets[contrast]),
        )
        out = np.subtract(crop.images[contrast][box], zero, dtype="f4", order="C")
        with np.errstate(invalid="ignore", over="ignore"):
            out *= self.compute_gain(crop, contrast, box)
        out[~crop.inside[box]] = 0
        return out

    def compute_gain(
        self, crop: BrainCrop, contrast: str, box: Region | None = None
    ) -> np.ndarray:
        """Return the factor that `correct_bias` applies after removing the offset."""
        channel, box = (
            self.contrasts.index(contrast),
            box or get_full_region(crop.inside.shape),
        )
        factors = np.divide(self.crop.steps, crop.steps)
        z, y, x = (
            polynomial.polyvander(
                (np.arange(s.start, s.stop) - n // 2) / (n * size) * 2 - 1, _DEGREE
            ).astype(np.float32)
            for s, n, size in zip(box, factors, self.crop.inside.shape, strict=True)
        )
        series = np.zeros((_DEGREE + 1,) * 3, np.float32)
        series[*_TERMS.T] = -self._field_coefficients[channel]
        series[0, 0, 0] -= np.log(self._white_medians[channel])
        gain = y @ np.tensordot(z, series, 1) @ x.T
        return np.exp(gain, out=gain)

    def _select_confident_voxels(self, tissue: int) -> np.ndarray:
        return self.priors[tissue] >= np.quantile(self.priors[tissue, ::7], 0.9)

    def _initialize_mixture(self) -> None:
        """Initialize the classes from medians, which are robust to a tumour."""
        class_masks = [self._select_confident_voxels(k) for k in (CSF, GREY, WHITE)]
        if self.atlas_fit is None:
            csf_score = self._observed[0] * (1 if self.contrasts[0] == "t2" else -1)
            class_masks[CSF] = csf_score >= np.quantile(csf_score, 0.9)
        class_values = [
            self._observed.compress(class_mask, axis=1) for class_mask in class_masks
        ]
        self._means = np.array(
            [np.median(values, axis=1) for values in class_values], float
        )
        spreads = [
            1.48 * np.median(np.abs(values - mean[:, None]), axis=1)
            for values, mean in zip(class_values, self._means, strict=True)
        ]
        self._scatter = np.array([np.diag(spread**2) for spread in spreads])
        # This class also takes what is partly CSF, which would darken the cortex.
        csf_to_grey = self._means[GREY] - self._means[CSF]
        self._means[CSF] += csf_to_grey / 3
        self._scatter[CSF] += np.outer(csf_to_grey, csf_to_grey) / 12
        self._update_maps()

    def _select_healthy_samples(self) -> np.ndarray:
        """Return which sampled voxels to fit: all, if under a quarter remain."""
        healthy = ~self.excluded[self.crop.inside][self._sample_indices]
        return healthy | (healthy.mean() < 0.25)

    def _compute_responsibilities(
        self, x: np.ndarray, priors: np.ndarray
    ) -> np.ndarray:
        """Return (tissue, n) posteriors; the remainder is the outlier class's."""
        contrast_count = self._fitted_contrast_count
        scatter = self._scatter[:, :contrast_count, :contrast_count] + (
            _MIN_SPREAD / 2
        ) ** 2 * np.eye(contrast_count)
        whiten = np.tril(np.linalg.inv(np.linalg.cholesky(scatter)))
        normalizers = np.linalg.det(whiten) / (2 * np.pi) ** (contrast_count / 2)
        squared = compute_squared_distances(
            np.ascontiguousarray(x[:contrast_count]),
            self._means[:, :contrast_count],
            whiten,
        )
        joint = np.exp(-squared.clip(max=100) / 2) * priors
        joint *= normalizers[:, None].astype(np.float32)
        return (
            joint
            / (joint.sum(axis=0) + np.float32(_OUTLIER_PRIOR / 1.5**contrast_count))
            + 1e-12
        )

    def _update_maps(self) -> None:
        """Recompute the tissue statistics and all maps from the current fit."""
        crop, indices = self.crop, self._sample_indices[self._select_healthy_samples()]
        x = np.array([self.correct_bias(crop, c)[crop.inside] for c in self.contrasts])
        responsibilities = self._compute_responsibilities(
            x.take(indices, axis=1), self.priors.take(indices, axis=1)
        )
        tissue = responsibilities[GREY:].sum(axis=0)
        grey_fraction = self.priors[GREY] / (self.priors[GREY] + self.priors[WHITE])
        self.medians, self.spreads, z_scores = {}, {}, {}
        for contrast, row in zip(self.contrasts, x, strict=True):
            medians = _compute_weighted_quantiles(row[indices], responsibilities, 0.5)
            residuals = row - (
                medians[WHITE] + grey_fraction * (medians[GREY] - medians[WHITE])
            )
            median, high = _compute_weighted_quantiles(
                residuals[indices], tissue, np.c_[[0.5, 0.84]]
            )
            spread = max(high - median, np.float32(_MIN_SPREAD))
            self.medians[contrast], self.spreads[contrast] = medians, spread
            z_scores[contrast] = (residuals - median) / spread
        hyperintensity = self._compute_hyperintensity(z_scores, x)
        if "flair" in z_scores and "t2" in z_scores:
            hyperintensity /= max(
                _compute_weighted_quantiles(hyperintensity[indices], tissue, 0.84), 1
            )
        self.z_scores = {
            contrast: crop.scatter_voxels(values)
            for contrast, values in z_scores.items()
        }
        self.hyperintensity = crop.scatter_voxels(hyperintensity)
        self.blurred_hyperintensity = (
            crop.smooth_inside(
                self.hyperintensity.clip(-1, _MAX_BRIGHTNESS), _BLUR_SIGMA_MM
            )
            * crop.inside
        )
        self.asymmetry = (
            self.blurred_hyperintensity
            - self._compute_mirrored_map().clip(0, _MAX_BRIGHTNESS - 2)
        )
        self.abnormal = (
            self.blurred_hyperintensity > _ABNORMAL_THRESHOLD
        ) | self._user_lesions
        is_atypical = self.abnormal | (self.asymmetry > _ABNORMAL_THRESHOLD / 2)
        self.excluded = crop.dilate_inside(is_atypical, _BLUR_SIGMA_MM)

    def _compute_hyperintensity(
        self, z_scores: Mapping[str, np.ndarray], x: np.ndarray
    ) -> np.ndarray:
        """Return the z-score of oedema or, with only T1ce, of enhancement."""
        from scipy import ndimage

        if "flair" in z_scores:  # T2 counts only as far as FLAIR rules out free fluid
            flair = z_scores["flair"]
            return flair + np.minimum(
                z_scores.get("t2", 0), 2 * (flair + 2).clip(min=0)
            )
        crop = self.crop
        if "t2" in z_scores:  # sulci are as bright as oedema, but thinner
            t2, grey = x[0], self.medians["t2"][GREY]
            is_csf = t2 > grey + 0.8 * (np.quantile(t2[::7], 0.99) - grey)
            is_csf &= self.priors[CSF] > 0.15
            oedema = crop.scatter_voxels(
                np.where(is_csf, np.float32(-1), z_scores["t2"])
            )
            oedema = ndimage.grey_opening(
                oedema, footprint=crop.morphology.make_ball(3.0)
            )
            return oedema[crop.inside] * np.float32(1.3)
        rings = fill_cavities(
            crop.scatter_voxels(compute_enhancement(z_scores) > _MAX_BRIGHTNESS / 2)
            & crop.erode_inside(_BLUR_SIGMA_MM)
        )
        return np.where(
            rings[crop.inside],
            np.float32(_MAX_BRIGHTNESS),
            compute_enhancement(z_scores),
        )

    def _compute_mirrored_map(self) -> np.ndarray:
        """Return the blurred map mirrored in the atlas, or else a constant."""
        from scipy import ndimage

        if self.atlas_fit is None:
            return self.crop.inside * np.float32(_ABNORMAL_THRESHOLD / 2)
        cells = np.rint(self._coordinates.clip(-120, 120) / _MIRROR_CELL_MM).astype(
            np.intp
        )
        half_shape = np.abs(cells).max(axis=1)
        shape = tuple(2 * half_shape + 1)
        flat = np.ravel_multi_index(cells + half_shape[:, None], shape)
        sums, counts = (
            ndimage.gaussian_filter(
                np.bincount(flat, weights, np.prod(shape)).reshape(shape).astype("f4"),
                0.7,
            )
            for weights in (self.blurred_hyperintensity[self.crop.inside], None)
        )
        return self.crop.scatter_voxels((sums / (counts + 0.1))[:, :, ::-1].take(flat))


def compute_enhancement(z_scores: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the z-score of T1ce relative to T1, or else to normal tissue."""
    if "t1" not in z_scores:
        return z_scores["t1ce"]
    # The two scales agree for tissue, and diverge towards CSF.
    return z_scores["t1ce"] - 0.75 * z_scores["t1"].clip(min=-3)


def _compute_weighted_quantiles(
    values: np.ndarray, weights: np.ndarray, quantiles: float | np.ndarray
) -> np.ndarray:
    """Return quantiles of `values`, for rows of `weights` or column `quantiles`."""
    order = np.argsort(values)
    totals = weights.take(order, axis=-1).cumsum(axis=-1, dtype=float)
    return values[order[(totals >= quantiles * totals[..., -1:]).argmax(axis=-1)]]
