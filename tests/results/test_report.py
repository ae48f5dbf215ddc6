import base64
import io
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import nibabel as nib
import numpy as np
import pytest
from helpers import save_nifti
from image_files import make_unique_values, save_dicom
from PIL import Image

import napari_mrclust as mr
from napari_mrclust.core.raster import Raster
from napari_mrclust.io.tables import format_cell
from napari_mrclust.results.report import page as report_module
from napari_mrclust.results.report.slice_images import SliceRenderer
from napari_mrclust.subjects.display_name import infer_subject_name


class ParsedReport(HTMLParser):
    """The tags, text and images of a report; images are keyed by their alt text."""

    def __init__(self, path):
        super().__init__()
        self.html, self.text = path.read_text("utf-8"), ""
        self.tags, self.images, self.aspects = set(), {}, []
        self.feed(self.html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        attrs = dict(attrs)
        assert "href" not in attrs
        if attrs.get("class") == "cut":
            self.aspects.append(float(attrs["style"].split(":")[1]))
        if "src" in attrs:
            kind, _, data = attrs["src"].partition(";base64,")
            file = io.BytesIO(base64.b64decode(data))
            self.images[attrs["alt"]] = {
                "data:image/png": lambda: np.asarray(Image.open(file)),
                "data:image/svg+xml": lambda: "".join(
                    ElementTree.parse(file).getroot().itertext()
                ),
            }[kind]()

    def handle_data(self, data):
        self.text += data

    def get_image(self, start):
        return next(v for name, v in self.images.items() if name.startswith(start))


def decode_data_url(url):
    return base64.b64decode(url.partition(";base64,")[2])


@pytest.fixture
def page(tmp_path):
    return lambda result: ParsedReport(
        result.report(tmp_path / "report.html", overwrite=True)
    )


def test_report_contains_result_and_no_file_path(page, head_files, head_directory):
    method = mr.methods()["odc"](n_poles=9)
    result = mr.cluster(
        head_files, method, mask=head_directory / "brain.nii.gz", seed=41
    )
    result = result.rename(2, "Cortex", "#123456").mark(7, "flagged", "Motion")
    report = page(replace(result, trace=("Dark in T1.",)))
    numbers = [*result.classes["mL"], result.fidelity().psnr, result.sicm().ici]
    for text in (
        *map(format_cell, numbers),
        *result.notes,
        result.model.steps[0].describe(),
        *("Axial 7flaggedMotion", "Dark in T1.", "seed41", "n_poles9"),
        *(f"napari-mrclust{mr.__version__}", "not a medical device"),
    ):
        assert text in report.text
    assert "background: #123456" in report.html
    assert "PSNR" in report.get_image("Indices")
    assert "Objective" in report.get_image("The objective")
    assert "survived" in report.get_image("Each pole")
    assert not report.tags & {"script", "link", "iframe"}
    assert f"<h1>{head_directory.name}</h1>" in report.html
    assert head_directory.parent.name not in report.html
    assert "http:" not in report.html


@pytest.mark.parametrize("codes", ["RAS", "LPI", "PSR"])
def test_slices_are_radiological_with_physical_aspect_ratio(page, tmp_path, codes):
    x, y, z = np.indices((20, 30, 10))
    ramps = {"right": x, "front": y, "top": z}
    orientation = nib.orientations.axcodes2ornt(codes)
    for name, slope in ramps.items():
        image = nib.Nifti1Image(slope.astype(np.uint8) + 1, np.diag([1, 1, 4, 1]))
        nib.save(image.as_reoriented(orientation), tmp_path / f"{name}.nii")
    report = page(mr.cluster([tmp_path / f"{n}.nii" for n in ramps], mask="none"))
    brighter_left = ("right, Axial", "right, Coronal", "front, Sagittal")
    for name in brighter_left:
        assert report.get_image(name)[0, 0] > report.get_image(name)[0, -1]
    for name in ("front, Axial", "top, Coronal", "top, Sagittal"):
        assert report.get_image(name)[0, 0] > report.get_image(name)[-1, 0]
    assert report.aspects[:3] == pytest.approx([20 / 30, 20 / 40, 30 / 40], abs=1e-3)
    assert "".join(re.findall(r"<span>(.)</span>", report.html)[:12]) == "RLAPRLSIAPSI"


def test_small_region_is_zoomed_and_overlaid_on_channel(tmp_path):
    values = np.random.default_rng(0).integers(100, 110, (100, 120, 60), np.int16)
    mask = np.zeros(values.shape, np.uint8)
    mask[70:80, 20:30, 40:46] = 1  # to the right, at the back, high up
    values[70:75, 20:30, 40:46] += 100
    files = [
        save_nifti(tmp_path / n, v) for n, v in (("t2.nii", values), ("m.nii", mask))
    ]
    result = mr.cluster(files[0], mr.KMeans(n_clusters=2), mask=files[1])
    overview, axial, *others = SliceRenderer(
        result.rename(2, color="#00ff00")
    ).render_planes()
    assert [p.cut.title for p in (axial, *others)] == [
        "Axial 43",
        "Coronal 25",
        "Sagittal 75",
    ]
    assert overview.frame == pytest.approx([8 / 100, 78 / 120, 34 / 100, 34 / 120])
    pixels = np.asarray(Image.open(io.BytesIO(decode_data_url(axial.image)))).astype(
        int
    )
    green = np.argwhere(pixels[..., 1] > pixels[..., 2] + 100)
    assert (green.min(axis=0).tolist(), green.max(axis=0).tolist()) == (
        [12, 17],
        [21, 21],
    )
    assert pixels[0, 0, 0] == pixels[0, 0, 2] > 100
    edges = ElementTree.fromstring(decode_data_url(axial.outline))[0].get("d")
    assert edges == "M12 12h10M12 22h10M12 12v10M22 12v10"


@pytest.mark.parametrize(
    ("names", "subject"),
    [
        (["p7/t1.nii", "p7/t2.nii"], "p7"),
        (["all/p7_t1.nii", "all/p7_t2.nii"], "p7"),
        (["T1/p7.nii", "T2/p7.nii"], "p7"),
        (["p7/visit2/nifti/t1.nii"], "p7 visit2"),
        (["sub-07/ses-2/anat/sub-07_ses-2_T1w.nii"], "sub-07_ses-2"),
    ],
)
def test_the_subject_is_named_after_its_files(head, tmp_path, names, subject):
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        save_nifti(tmp_path / name, head.volume["T1"].T)
    assert infer_subject_name(mr.load([tmp_path / name for name in names])) == subject


@pytest.mark.parametrize(("folder", "subject"), [("Doe_Jane", ""), ("p7 Doe", "p7")])
def test_patient_name_in_directory_is_not_used_as_subject(tmp_path, folder, subject):
    save_dicom(tmp_path / folder / "DICOM", make_unique_values(), np.eye(4))
    assert infer_subject_name(mr.load(tmp_path / folder / "DICOM")) == subject


def test_tissue_report_shows_warnings_first_and_lists_structures(page, head):
    result = mr.segment_tissues(head.volume, head.brain)
    report, table = page(result), result.structures
    assert "gmm" not in report.text
    assert report.get_image("Structures, Axial").std() > 0
    thalami = table["mL"][table["name"] == "Thalamus"]
    row = ["Thalamus", *map(format_cell, [*thalami, thalami.sum()])]
    assert " ".join(row) in " ".join(report.text.split())
    noise = np.random.default_rng(0).normal(0, 0.25, head.brain.shape)
    t1 = head.volume["T1"] + noise * head.volume["T1"][head.brain].mean()
    poor = mr.segment_tissues(replace(head.volume, channels={"T1": t1}), head.brain)
    text = page(poor).text
    assert poor.quality.doubtful
    for concern in poor.quality.concerns:
        assert text.count(concern) == 1
        assert (
            text.index("Check this result")
            < text.index(concern)
            < text.index("Labels over")
        )


def test_subject_argument_sets_heading(head, tmp_path):
    path = mr.cluster(head.volume).report(tmp_path / "a.html", subject="<b>7")
    assert "<h1>&lt;b&gt;7</h1>" in path.read_text("utf-8")


def test_names_are_html_escaped(page, head):
    names = ["<b>T1</b>", r"$\x$ & $y$", 'it\'s "頭"\x01']
    volume = mr.Volume.from_arrays(
        dict(zip(names, head.volume.channels.values(), strict=True))
    )
    script = "<script>{{ 7*7 }}</script>"
    report = page(mr.cluster(volume).rename(1, script).mark(0, "accepted", "<i>x</i>"))
    assert not report.tags & {"b", "script", "i"}
    assert script in report.text
    for name in names:
        assert name in report.text
        assert name.strip("\x01") in report.get_image("Histogram")
    assert "<span>R</span>" not in report.html


@pytest.mark.parametrize(
    ("shape", "classes"),
    [((30, 40), 3), ((9, 1, 40), 3), ((1, 900), 2), ((16, 3, 20, 20), 60)],
)
def test_any_shape_and_number_of_channels_and_classes(page, shape, classes):
    values = np.random.default_rng(0).normal(size=shape)
    values.flat[0] = np.nan
    report = page(mr.cluster(values, mr.KMeans(n_clusters=classes), mask="none"))
    assert (
        report.html.split('id="classes"')[1].split("</table>")[0].count("swatch")
        == classes
    )
    assert "nan" not in report.text.split()
    assert ("Slice by slice" in report.text) == (len(shape) == 4)
    assert max(report.get_image("Labels").shape) > 19


def test_rgb_image_is_rendered_unchanged(page, tmp_path):
    photo = np.random.default_rng(0).integers(0, 256, (30, 50, 3), np.uint8)
    Image.fromarray(photo).save(tmp_path / "photo.png")
    report = page(mr.cluster(tmp_path / "photo.png"))
    np.testing.assert_array_equal(report.get_image("Picture"), photo)
    assert "50 \N{MULTIPLICATION SIGN} 30 pixels" in report.text
    assert "mL" not in report.text


def test_report_of_loaded_result_without_sources(page, head, tmp_path):
    source = save_nifti(tmp_path / "t1.nii", head.volume["T1"].T)
    result = mr.cluster(source)
    before = ParsedReport(result.save(tmp_path / "out", report=True) / "report.html")
    source.unlink()
    after = page(mr.load_result(tmp_path / "out"))
    for name in ("Typicality", "Indices"):
        np.testing.assert_array_equal(after.get_image(name), before.get_image(name))
    assert len(np.unique(after.get_image("t1, quantized"))) == 4
    assert "source images are missing" in after.text


def test_report_reads_only_displayed_slices(page, head, monkeypatch):
    array, read_shapes = head.volume["T1"], []

    def read(region):
        read_shapes.append(array[region].shape)
        return array[region]

    lazy = Raster(read, array.shape, array.dtype, (1, 1, 1))
    result = mr.cluster(replace(head.volume, channels={"T1": lazy}))
    result.slices(), result.measure()
    cached_sample = report_module.sample_mask(
        result.volume, result.segmentation.scan.mask, 0
    )
    monkeypatch.setattr(report_module, "sample_mask", lambda *_: cached_sample)
    read_shapes.clear()
    page(result)
    assert 9 <= len(read_shapes) <= 4 * 9
    assert all(1 in shape for shape in read_shapes)


def test_report_path_must_end_in_html(head, head_files, tmp_path):
    path = shutil.copy(head_files[0], tmp_path)
    with pytest.raises(mr.InputError, match=r"should end in \.html"):
        mr.cluster(head.volume).report(path)


def test_plotting_imports_neither_pyplot_nor_qt():
    code = (
        "import sys; from napari_mrclust.results.report.page import plots;"
        "plots.plot_convergence([2, 1]);"
        "sys.exit(bool({'matplotlib.pyplot', 'qtpy', 'PyQt6'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
