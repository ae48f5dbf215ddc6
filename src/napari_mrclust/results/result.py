"""`Result`: the public interface to a segmentation. Its methods only delegate."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal
from uuid import uuid4

import numpy as np
from numpy.typing import ArrayLike

from ..algorithms.method import Method
from ..brain.class_scheme import ClassScheme, get_class_scheme
from ..core.aliases import ImageLike, PathLike
from ..core.raster import Raster, Source, as_raster
from ..core.volume import Volume
from ..edits.classes import merge_classes, rename_class, suggest_merges
from ..edits.erase import drop_islands, erase_voxels, remove_component
from ..edits.focus import focus_classes
from ..edits.grow import grow_region
from ..edits.label_map import replace_labels
from ..edits.lasso import apply_lasso, make_lasso_map
from ..edits.lesions import get_sensitivity, set_sensitivity
from ..edits.shapes import expand_label, fill_holes, interpolate_slices, smooth_label
from ..edits.verdicts import judge_finding
from ..edits.voxels import paint_voxels
from ..metrics.components import Components, find_components
from ..metrics.fidelity import Fidelity, make_slice_table
from ..metrics.heterogeneity import Heterogeneity
from ..metrics.sicm import DEFAULT_SICM_THRESHOLD, SICM
from ..metrics.slice_sums import Tally
from ..model.model import Model
from ..model.segmentation import Segmentation
from ..preprocess.pipeline import PipelineState
from ..preprocess.scan import Quality
from . import editing, measurements, scoring
from .cache import Columns, IntensityTables, ResultCache
from .editing import Mark
from .export.documents import export_color_table, export_report
from .findings import DEFAULT_MAX_FINDINGS, list_findings
from .history import History, WorkflowCall
from .map_providers import ComputedMaps, MapProvider
from .measurements import MeasuredImages
from .storage.checksums import SourceChecksums
from .storage.revisions import RevisionTracker

if TYPE_CHECKING:
    import dask.array as da
    import pandas as pd


class _MapProperty:
    """The map with this attribute's name, as a dask array created on first access."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, result: Result | None, owner: type) -> da.Array:
        if result is None:
            return self  # type: ignore[return-value]
        from ..engine.lazy import as_lazy_array

        return vars(result).setdefault(
            self._name, as_lazy_array(result.raster(self._name))
        )


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A model applied to a volume. It is immutable: each edit returns a new result.

    Maps are dask arrays, and a slice of one in any plane computes only that slice.
    Scores are exact over all masked voxels; they are computed on first use. A voxel
    edit reads only its bounding box, and returns the same result if it changes nothing.

    Examples
    --------
    >>> result = mr.cluster(["t1.nii.gz", "t2.nii.gz"], "fcm", mask="brain.nii.gz")
    >>> result.classes[["name", "mL"]]
    >>> labels = np.asarray(result.labels)  # computes the whole map
    >>> result.rename(1, "Fluid").save("out")
    """

    segmentation: Segmentation
    history: History
    """The calls that created it."""
    notes: tuple[str, ...] = ()
    """Messages for the user about the mask, resampling and quality."""
    trace: tuple[str, ...] = ()
    """For tissue maps, how the classes were named."""
    thresholds: tuple[float, ...] = ()
    """The typicality thresholds of `subsegments`."""
    marks: tuple[Mark, ...] = ()
    """Slices that a reviewer accepted or flagged."""
    subject: str = ""
    """The subject's name; if empty, it is inferred from the image paths."""
    undone: Result | None = None
    """The result that `undo` was called on, until another edit is made."""
    labels_digest: str = field(default_factory=lambda: uuid4().hex)
    """Results with equal digests have equal labels; the converse need not hold.

    It starts as a unique identifier of the scan and fit, and is hashed with each step
    that changes labels. No voxel is read.
    """
    map_provider: MapProvider = field(default_factory=ComputedMaps)
    cache: ResultCache = field(default_factory=ResultCache)
    revisions: RevisionTracker = field(default_factory=RevisionTracker)
    """The revisions of the directories that it was loaded from or saved to."""

    labels = _MapProperty()
    """(z, y, x), unsigned: 0 is outside the mask."""
    quantized = _MapProperty()
    """(channel, z, y, x): each voxel as its class centre, in input units."""
    membership = _MapProperty()
    """(class, z, y, x): relative degrees, which sum to 1 inside the mask."""
    typicality = _MapProperty()
    """(z, y, x): from 0 to 1, how typical each voxel is of its own class."""
    typicalities = _MapProperty()
    """(class, z, y, x): absolute degrees, each class on its own."""
    anomaly = _MapProperty()
    """(z, y, x): from 0 to 1, high where a region fits no class and no mix of two."""
    fractions = _MapProperty()
    """(class, z, y, x): the partial volume fraction of each class in each voxel."""
    residual = _MapProperty()
    """(z, y, x): the distance from the quantized value, in input units."""
    subsegments = _MapProperty()
    """(z, y, x): classes split by `thresholds`; see `subsegment`."""
    supervoxels = _MapProperty()
    """(z, y, x): each voxel's supervoxel, from 1, if supervoxels were clustered."""
    bias_field = _MapProperty()
    """(channel, z, y, x): the fields of `bias_correction`; 1 without it."""
    corrected = _MapProperty()
    """(channel, z, y, x): the channels with their bias divided out."""
    lesion_evidence = _MapProperty()
    """(z, y, x): from 0 to 1; lesions have at least 1 - `sensitivity`."""
    structure_labels = _MapProperty()
    """(z, y, x): for tissues, each voxel's label in `structures`, or 0."""

    @classmethod
    def from_prepared_scan(
        cls, prepared: PipelineState, model: Model, verb: WorkflowCall
    ) -> Result:
        """Create the result of `model` on the `prepared` scan, without labelling it."""
        notes = (*prepared.scan.volume.notes, *prepared.notes, *model.fit.notes)
        result = cls(Segmentation(prepared.scan, model), History(verb=verb))
        notes = (*result.quality.concerns, *notes)
        return replace(result, notes=tuple(dict.fromkeys(notes)))

    def __repr__(self) -> str:
        class_count = len(self.model.classes)
        return f"<Result of {self.title}: {class_count} classes in {self.volume!r}>"

    @property
    def volume(self) -> Volume:
        """The volume that was labelled."""
        return self.segmentation.scan.volume

    @property
    def model(self) -> Model:
        """The fitted model and its edits, which `apply` can use on another scan."""
        return self.segmentation.model

    @property
    def class_scheme(self) -> ClassScheme:
        """Whether its classes are anonymous clusters, or tissues and lesions."""
        return get_class_scheme(self.model)

    @property
    def title(self) -> str:
        """The display name of the method."""
        return self.class_scheme.short_title

    @property
    def centers(self) -> np.ndarray:
        """(class, channel) in input units, in the order of `classes`."""
        return self.segmentation.centers.copy()

    @property
    def inputs(self) -> tuple[Path, ...]:
        """The input files and directories, which are never overwritten."""
        return (*self.volume.files, *self.history.iter_input_files())

    @property
    def quality(self) -> Quality:
        """Atlas fit, coverage, motion and contrast to noise, with any `concerns`.

        Examples
        --------
        >>> if result.quality.doubtful:
        ...     print(*result.quality.concerns)
        """
        return scoring.get_quality(self)

    @property
    def sensitivity(self) -> float | None:
        """The sensitivity of lesion detection; None without `lesion_evidence`."""
        return get_sensitivity(self.model.steps)

    @property
    def has_sources(self) -> bool:
        """False if it was reopened without its source images."""
        return isinstance(self.map_provider, ComputedMaps)

    @property
    def has_structures(self) -> bool:
        """Whether it has `structures` and `structure_labels`."""
        return measurements.find_atlas_fit(self) is not None

    @property
    def has_lesions(self) -> bool:
        """Whether it has a table of `lesions`, even an empty one."""
        return measurements.has_lesion_table(self)

    def raster(self, name: str) -> Source:
        """Return the lazy map of the attribute `name`, without importing dask."""
        if name == "labels" and self.cache.labels is not None:
            return as_raster(self.cache.labels)
        return self.map_provider.get_map(self, name)

    def get_source_checksums(self) -> SourceChecksums:
        """Return the checksums of the source images, as saved if they are missing."""
        return self.map_provider.get_source_checksums(self.volume)

    def with_segmentation(self, segmentation: Segmentation) -> Result:
        """Return a copy with `segmentation`, an empty cache and a new digest."""
        return replace(
            self,
            segmentation=segmentation,
            cache=ResultCache(),
            labels_digest=uuid4().hex,
        )

    # Scores

    @property
    def classes(self) -> pd.DataFrame:
        """A table of each class's label, name, colour, voxels, mL and centre.

        Where a model was applied, the centre is the class's mean in this scan.

        Examples
        --------
        >>> result.classes.set_index("label")["mL"]
        """
        return _make_table(self.get_class_columns())

    def class_areas(self, axis: int = 0) -> pd.DataFrame:
        """Return a table of the area in mm² of each class in each slice along `axis`.

        Examples
        --------
        >>> fullest_slices = result.class_areas().idxmax()
        """
        return make_slice_table(self.get_area_columns(axis))

    def slices(self, axis: int = 0) -> pd.DataFrame:
        """Return a table of every score and mark for each slice along `axis`.

        Examples
        --------
        >>> coronal = result.slices(axis=1)
        """
        return make_slice_table(self.get_slice_columns(axis))

    def fidelity(self, peak: float | None = None) -> Fidelity:
        """Return ME, MAE, MSE, RMSE and PSNR of `quantized`, overall and per slice.

        `peak` is the top of the range for PSNR: by default 255 for uint8, and
        otherwise the largest value inside the mask.

        Examples
        --------
        >>> result.fidelity().rmse
        """
        return scoring.get_fidelity(self, peak)

    def sicm(
        self,
        threshold: float = DEFAULT_SICM_THRESHOLD,
        on: Literal["voxels", "blocks"] | None = None,
    ) -> SICM:
        """Return intimacy and contrast: overall, per class and per slice.

        Parameters
        ----------
        threshold
            The maximum distance of a value from its class mean, on a scale of 255.
        on
            Whether a class has one mean per channel, or one for each voxel of a
            block. By default blocks, if the model has them.

        Examples
        --------
        >>> result.sicm(threshold=10).ici
        """
        return scoring.get_sicm(self, threshold, on)

    def mean_typicality(self, axis: int = 0) -> np.ndarray:
        """Return the mean typicality of each slice along `axis`; NaN if it is empty.

        Examples
        --------
        >>> least_typical_slice = np.nanargmin(result.mean_typicality())
        """
        return scoring.get_mean_typicality(self, axis)

    # Measurements

    def measure(self, *images: MeasuredImages) -> pd.DataFrame:
        """Return a table of the size of each class and its intensities in every image.

        Parameters
        ----------
        *images
            Images to measure in addition to the channels: files, layers, volumes or
            arrays, or a dict of them by name. An image on another grid is resampled by
            its header, with the motion of the channel whose grid it has, and is
            measured within its field of view.

        Returns
        -------
        pandas.DataFrame
            ``mL``, the ``share`` of all labelled voxels, and for each image
            ``mean NAME``, ``sd NAME``, ``median NAME``, ``p10 NAME`` and ``p90 NAME``.

        Examples
        --------
        >>> result.measure("flair.nii.gz")[["name", "mL", "median flair"]]
        """
        return _make_table(self.get_measure_columns(self.measure_intensities(*images)))

    def components(self, labels: int | Sequence[int] | None = None) -> pd.DataFrame:
        """Return a table of the 26-connected components, the largest first.

        Parameters
        ----------
        labels
            A class, or several that together form one region, such as a whole
            tumour. If None, the components of each class, with its ``label``.

        Returns
        -------
        pandas.DataFrame
            ``voxels``, ``mL``, the longest ``diameter mm``, the centroid in scanner
            coordinates (``x mm``, ``y mm``, ``z mm``: right, anterior, superior),
            and an index inside it (``voxel z``, ``voxel y``, ``voxel x``).

        Examples
        --------
        >>> result.components([2, 3]).query("mL > 0.1")
        """
        return _make_table(measurements.get_component_columns(self, labels))

    def heterogeneity(self) -> Heterogeneity:
        """Return components per class, border areas, entropy and the ITH score.

        Examples
        --------
        >>> scores = result.heterogeneity()
        >>> scores.ith_score, scores.entropy, scores.borders.loc[1, 2]
        """
        return measurements.get_heterogeneity(self)

    @property
    def structures(self) -> pd.DataFrame:
        """A table of each structure's label in `structure_labels`, name, side and mL.

        Only tissue results with a registered atlas have one; see `has_structures`.

        Examples
        --------
        >>> tissues = mr.segment_tissues("t1.nii.gz")
        >>> tissues.structures.groupby("name")["mL"].sum()
        """
        return _make_table(self.get_structure_columns())

    @property
    def lesions(self) -> pd.DataFrame:
        """A table of the 26-connected components of ``labels >= 4``, largest first.

        It has the columns of `components`, the ``side`` and ``lobe`` that hold most
        of it, its ``location`` (periventricular, juxtacortical, deep or
        infratentorial), and its mean `lesion_evidence`.

        Examples
        --------
        >>> tissues = mr.segment_tissues(["t1.nii.gz", "flair.nii.gz"], pathology=True)
        >>> tissues.lesions.groupby("location")["mL"].sum()
        """
        return _make_table(self.get_lesion_columns())

    def lesion_summary(self) -> dict[str, float]:
        """Return the count and load of `lesions`, and the count in each location."""
        return measurements.summarize_lesions(self)

    def findings(
        self,
        of: str | int | Sequence[int] = "lesions",
        most: int = DEFAULT_MAX_FINDINGS,
    ) -> pd.DataFrame:
        """Return a table of the findings to review, the largest or strongest first.

        Parameters
        ----------
        of
            ``"lesions"``, ``"anomalies"``, or the label or labels whose 26-connected
            components to list.
        most
            The maximum number of rows, not counting findings that were erased.

        Examples
        --------
        >>> first = result.findings("anomalies").iloc[0]
        >>> first["voxel"], first["mL"]
        """
        rows = [astuple(finding) for finding in list_findings(self, of, most)]
        names = ["voxel", "name", "label", "mL", "score", "verdict", "note"]
        return _make_table(rows, columns=names)

    # Edits

    def rename(
        self, label: int, name: str | None = None, color: str | None = None
    ) -> Result:
        """Set the `name` or the ``"#rrggbb"`` `color` of the class `label`.

        Examples
        --------
        >>> result = result.rename(1, "Fluid", color="#0072b2")
        """
        return editing.apply_edit(self, rename_class(self, label, name, color))

    def merge(
        self, labels: Sequence[int], name: str | None = None, into: int | None = None
    ) -> Result:
        """Merge the classes `labels` into the label `into`, by default their lowest.

        Examples
        --------
        >>> result.merge([2, 3], name="Tissue").classes["label"].tolist()
        [1, 2]
        """
        return editing.apply_edit(self, merge_classes(self, labels, name, into))

    def suggest_merges(self, count: int = 5) -> list[tuple[int, int]]:
        """Return the `count` label pairs whose merge adds the least squared error.

        Examples
        --------
        >>> result.suggest_merges(count=2)
        """
        return suggest_merges(self.model, count)

    def focus(
        self,
        labels: Sequence[int] | None = None,
        method: Method | str = "fcm",
        *,
        region: ImageLike | None = None,
        strokes: ImageLike | None = None,
    ) -> Result:
        """Recluster some classes or a region with `method`, and insert the new classes.

        Parameters
        ----------
        labels
            The classes to recluster; all if None.
        region
            An array, layer or file: recluster only where it is non-zero.
        strokes
            Prototype voxels to start from, painted or taken from an earlier
            result. New classes take their labels.

        Examples
        --------
        >>> result = result.focus([2, 3], mr.KMeans(n_clusters=4))
        """
        return editing.apply_edit(
            self, focus_classes(self, labels, method, region, strokes)
        )

    def with_labels(self, labels: ImageLike) -> Result:
        """Replace the labels by an array, layer or file; maps and tables follow.

        Examples
        --------
        >>> edited = np.array(result.labels)
        >>> edited[:15] = 0
        >>> result = result.with_labels(edited)
        """
        return editing.apply_edit(self, replace_labels(self, labels))

    def paint(
        self, voxels: ArrayLike, labels: ArrayLike, *, over: Sequence[int] | None = None
    ) -> Result:
        """Assign `labels` to `voxels`. A new label adds a class; 0 unmasks a voxel.

        Parameters
        ----------
        voxels
            (z, y, x) indices shaped (n, 3), or a boolean array on the volume's grid.
        labels
            One label, or one for each voxel.
        over
            The labels that may be painted over, with 0 for unlabelled; all if None.

        Examples
        --------
        >>> result = result.paint([(20, 24, 20), (20, 24, 21)], 2)
        """
        return editing.apply_edit(self, paint_voxels(self, voxels, labels, over))

    def erase(self, voxels: ArrayLike, labels: Sequence[int] | None = None) -> Result:
        """Restore the class that `voxels` had before lesions and manual edits.

        With `labels`, only those classes are erased; a voxel with no other
        underlying class then takes the class in which it is next most typical.

        Examples
        --------
        >>> result = result.erase([(20, 24, 20), (20, 24, 21)])
        """
        return editing.apply_edit(self, erase_voxels(self, voxels, labels))

    def grow(
        self, voxel: Sequence[int], label: int | None = None, tolerance: float = 1.0
    ) -> Result:
        """Grow a 3D region of similar voxels from the (z, y, x) seed `voxel`.

        Parameters
        ----------
        label
            The class to assign; a new one if None.
        tolerance
            At 1 the region ends where voxels are as similar to another class as to
            the seed. A lower value gives a smaller region.

        Examples
        --------
        >>> result = result.grow((20, 24, 20), label=4)
        """
        return editing.apply_edit(self, grow_region(self, voxel, label, tolerance))

    def remove_component(
        self, voxel: Sequence[int], labels: Sequence[int] | None = None
    ) -> Result:
        """Erase the 26-connected component that contains the (z, y, x) index `voxel`.

        Its voxels take their underlying class, or else the class with the largest
        common border. `labels` are the classes that form the component: by default that
        of `voxel`, or for a lesion in a tissue map all lesion classes.

        Examples
        --------
        >>> result = result.remove_component((20, 24, 20))
        """
        return editing.apply_edit(self, remove_component(self, voxel, labels))

    def drop_islands(
        self, labels: Sequence[int] | None = None, ml: float = 0.1
    ) -> Result:
        """Assign each component under `ml` to the class with the largest common border.

        `labels` are the classes to process, each separately; all if None. This loads
        the whole label map into memory.

        Examples
        --------
        >>> result = result.drop_islands([2, 3], ml=0.05)
        """
        return editing.apply_edit(self, drop_islands(self, labels, ml, find_components))

    def interpolate_slices(
        self,
        label: int,
        axis: int | str | None = None,
        *,
        over: Sequence[int] | None = None,
    ) -> Result:
        """Fill the empty slices between those in which the class `label` is drawn.

        Parameters
        ----------
        axis
            The axis across the drawn slices, or their plane's name. By default the
            one with the largest fraction of empty slices between drawn ones.
        over
            The labels that may be painted over, with 0 for unlabelled; all if None.

        Examples
        --------
        >>> drawn = np.zeros(result.volume.shape, bool)
        >>> drawn[16:23:3, 20:28, 16:24] = True
        >>> result = result.paint(drawn, 4).interpolate_slices(4)
        """
        return editing.apply_edit(self, interpolate_slices(self, label, axis, over))

    def fill_holes(self, label: int, *, over: Sequence[int] | None = None) -> Result:
        """Assign the voxels that the class `label` encloses in 3D to it.

        A slice whose two neighbours lack the class is filled within its plane.
        `over` lists the labels that may be painted over, as for `paint`.

        Examples
        --------
        >>> result = result.fill_holes(3, over=[0, 2])
        """
        return editing.apply_edit(self, fill_holes(self, label, over))

    def smooth_label(
        self, label: int, radius_mm: float = 2, *, over: Sequence[int] | None = None
    ) -> Result:
        """Smooth the surface of the class `label`, preserving its volume.

        Parameters
        ----------
        radius_mm
            The sigma of the Gaussian, up to 50. Thinner details are removed.
        over
            The labels that may be painted over, with 0 for unlabelled; all if None.
            Excluding a neighbouring class can reduce the volume.

        Examples
        --------
        >>> result = result.smooth_label(3, radius_mm=3)
        """
        return editing.apply_edit(self, smooth_label(self, label, radius_mm, over))

    def expand_label(
        self, label: int, margin_mm: float, *, over: Sequence[int] | None = None
    ) -> Result:
        """Add the voxels within `margin_mm` of the class `label`; negative shrinks it.

        A removed voxel takes its underlying class, as for `erase`, or else the
        nearest other label, which can be 0. `over` lists the labels that may be
        painted over, as for `paint`.

        Examples
        --------
        >>> result = result.expand_label(3, margin_mm=5, over=[2])
        """
        return editing.apply_edit(self, expand_label(self, label, margin_mm, over))

    def lasso(
        self,
        channels: Sequence[str],
        polygon: ArrayLike,
        label: int | None = None,
        name: str | None = None,
    ) -> Result:
        """Assign a class to the voxels whose values in two `channels` are in `polygon`.

        Parameters
        ----------
        polygon
            Vertices shaped (n, 2), in input units with any bias field divided out.
        label, name
            The class to assign; if `label` is None, a new class called `name`.

        Examples
        --------
        >>> square = [(0, 700), (400, 700), (400, 999), (0, 999)]
        >>> result = result.lasso(["t1", "t2"], square, name="Fluid")
        """
        return editing.apply_edit(
            self, apply_lasso(self, channels, polygon, label, name)
        )

    def in_lasso(self, channels: Sequence[str], polygon: ArrayLike) -> Raster:
        """Return a lazy (z, y, x) map that is 1 at the voxels `lasso` would assign.

        Examples
        --------
        >>> square = [(0, 700), (400, 700), (400, 999), (0, 999)]
        >>> voxels = np.count_nonzero(result.in_lasso(["t1", "t2"], square))
        """
        return make_lasso_map(self, channels, polygon)

    def with_sensitivity(self, sensitivity: float) -> Result:
        """Mark the voxels whose `lesion_evidence` is at least 1 - `sensitivity`.

        Nothing is refitted, manual edits are kept, and `undo` reverts it. A rejected or
        erased lesion stays excluded, as do the voxels that would extend it.

        Examples
        --------
        >>> tissues = mr.segment_tissues(["t1.nii.gz", "flair.nii.gz"], pathology=True)
        >>> len(tissues.with_sensitivity(0.8).lesions)
        """
        return editing.apply_edit(self, set_sensitivity(self, sensitivity))

    def judge(
        self,
        voxel: Sequence[int],
        verdict: str | None = None,
        of: str | int | Sequence[int] = "lesions",
        note: str = "",
    ) -> Result:
        """Record ``"accepted"`` or ``"rejected"`` for the finding at (z, y, x) `voxel`.

        A rejected lesion or component is erased, as by `remove_component`, and stays
        in `findings`. Accepting it, or clearing its verdict with None, restores it.

        Examples
        --------
        >>> first = result.findings(2).iloc[0]
        >>> result = result.judge(first["voxel"], "rejected", of=2, note="A vessel")
        """
        last_call = self.history.edits[-1] if self.history.edits else None
        edit = judge_finding(self, voxel, verdict, of, note, last_call)
        return editing.apply_edit(self, edit)

    def undo(self) -> Result:
        """Return the result before its last step, such as a merge or a stroke.

        Examples
        --------
        >>> len(result.merge([1, 2]).undo().classes)
        3
        """
        return editing.undo_step(self)

    def redo(self) -> Result:
        """Revert the last `undo`, keeping the current marks and thresholds.

        Examples
        --------
        >>> len(result.merge([1, 2]).undo().redo().classes)
        2
        """
        return editing.redo_step(self)

    def subsegment(self, *thresholds: float) -> Result:
        """Split every class by typicality, without refitting; see `subsegments`.

        One threshold gives typical and atypical voxels, and a second gives noise.
        With n thresholds, the i-th class (from 0) takes the labels from
        ``i * (n + 1) + 1``, most typical first.

        Examples
        --------
        >>> subsegments = result.subsegment(0.2).subsegments
        """
        return editing.set_thresholds(self, thresholds)

    def mark(
        self, index: int, status: str | None, note: str = "", axis: int = 0
    ) -> Result:
        """Mark slice `index` as ``"accepted"`` or ``"flagged"``; None clears its mark.

        Examples
        --------
        >>> result = result.mark(20, "flagged", "motion")
        """
        return editing.set_mark(self, index, status, note, axis)

    # Output

    def save(
        self,
        folder: PathLike,
        *,
        maps: Sequence[str] = (),
        measure: MeasuredImages = (),
        format: str | None = None,
        report: bool = False,
        overwrite: bool = False,
    ) -> Path:
        """Write the maps, tables and model to a directory that `load_result` reopens.

        Saving over an earlier save of the same result also updates the additional maps,
        the report and the measurements that it contains.

        Parameters
        ----------
        maps
            Additional maps by name, such as ``["membership"]``. Labels, quantized and
            typicality are always written, and subsegments and bias if there are any.
        measure
            Additional images for ``measures.csv`` and the report; see `measure`.
        format
            ``"nii.gz"``, ``"nii"``, ``"nrrd"`` or ``"ome.zarr"``. By default the
            first, or the format of the earlier save.
        report
            Also write ``report.html``.
        overwrite
            Replace files of the same names. Inputs are never replaced, nor is a
            directory that changed after this result was loaded from or saved to it.

        Examples
        --------
        >>> result.save("out", maps=["membership"], report=True)
        """
        from .storage.saving import save_result

        directory = Path(folder).expanduser()
        return save_result(self, directory, maps, measure, format, report, overwrite)

    def report(
        self,
        path: PathLike,
        *,
        measure: MeasuredImages = (),
        subject: str | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write a self-contained HTML report to `path`.

        `measure` lists additional images, as for the method of that name.
        `subject` is the page's heading; by default it is inferred from the image paths.
        An existing file is replaced only with `overwrite`, and an input never.

        Examples
        --------
        >>> result.report("report.html", subject="P07")
        """
        return export_report(self, Path(path).expanduser(), measure, subject, overwrite)

    def color_table(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Write class names and colours: for 3D Slicer as ``.ctbl``, else ITK-SNAP.

        An existing file is replaced only with `overwrite`, and an input never.

        Examples
        --------
        >>> result.color_table("labels.ctbl")
        """
        export_color_table(self, Path(path).expanduser(), overwrite)

    def export(
        self,
        path: PathLike,
        *,
        labels: Sequence[int] | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write the labels with their names and colours, for another program.

        Parameters
        ----------
        path
            Ends in ``.seg.nrrd`` for 3D Slicer, in ``.dcm`` for a DICOM
            Segmentation, if DICOM was clustered, or in ``.nii.gz`` or ``.nii`` for a
            NIfTI label map, which has no names or colours.
        labels
            The classes to write; all if None. Other voxels are 0.
        overwrite
            Replace an existing file. An input is never replaced.

        Examples
        --------
        >>> result.export("habitats.seg.nrrd")
        >>> result.export("tissue.nii.gz", labels=[2, 3])
        """
        from .export.segmentation import export_segmentation

        return export_segmentation(self, Path(path).expanduser(), overwrite, labels)

    def script(self) -> str:
        """Return Python source code that reproduces this result.

        Examples
        --------
        >>> print(result.merge([1, 2]).script())
        """
        from .script import generate_script

        return generate_script(self)

    # Tables as arrays, so that the command and the docks need not import pandas

    def get_tally(self) -> Tally:
        """Return the per-slice sums that underlie `classes` and `fidelity`."""
        return scoring.get_tally(self)

    def measure_intensities(self, *images: MeasuredImages) -> IntensityTables:
        """Return the intensity statistics of `measure`, as one array per image."""
        return measurements.measure_intensities(self, images)

    def get_components(self, labels: int | Sequence[int] | None = None) -> Components:
        """Return `components` as arrays, over which other maps can be summed."""
        return measurements.get_components(self, labels)

    def get_class_columns(self) -> Columns:
        """Return the columns of `classes`."""
        return scoring.get_class_columns(self)

    def get_area_columns(self, axis: int = 0) -> Columns:
        """Return the columns of `class_areas`."""
        return scoring.get_area_columns(self, axis)

    def get_slice_columns(
        self, axis: int = 0, threshold: float = DEFAULT_SICM_THRESHOLD
    ) -> Columns:
        """Return the columns of `slices`."""
        return scoring.get_slice_columns(self, axis, threshold)

    def get_measure_columns(self, measured: IntensityTables | None = None) -> Columns:
        """Return the columns of `measure`."""
        return measurements.get_measure_columns(self, measured)

    def get_structure_columns(self) -> Columns:
        """Return the columns of `structures`."""
        return measurements.get_structure_columns(self)

    def get_lesion_columns(self) -> Columns:
        """Return the columns of `lesions`."""
        return measurements.get_lesion_columns(self)


def _make_table(data: Any, columns: list[str] | None = None) -> pd.DataFrame:
    """Return a DataFrame of `data`. Importing pandas is slow, so it is deferred."""
    import pandas as pd

    return pd.DataFrame(data, columns=columns)
