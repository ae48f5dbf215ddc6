"""Codebooks and recognition, in the API and the command."""

import csv
import json
import zipfile
from dataclasses import replace

import dask.array as da
import imageio.v3 as iio
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import napari_mrclust as mr


@pytest.fixture(scope="module")
def pictures():
    """Six smooth random pictures of 40 x 50 bytes."""
    fields = gaussian_filter(
        np.random.default_rng(0).normal(size=(6, 40, 50)), (0, 3, 3)
    )
    return (120 + 40 * fields / fields.std()).clip(1, 254).astype(np.uint8)


@pytest.fixture(scope="module")
def codebook(pictures):
    return mr.Codebook.from_images(pictures, list("aabbcc"))


@pytest.fixture
def image_directory(pictures, tmp_path):
    names = ["p2/1.png", "p2/2.pgm", "p10/1.png", "p10/2.png", "=1+1/1.png", "Tête.png"]
    for name, picture in zip(names, pictures, strict=True):
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        iio.imwrite(tmp_path / "images" / name, picture)
    (tmp_path / "images" / "notes.txt").write_text("not a picture")
    (tmp_path / "images" / "p2" / "._1.png").write_text("nor is this")
    return tmp_path / "images"


def test_ranking_has_one_row_per_label(codebook, pictures):
    recognition = mr.recognize(codebook, pictures[3])
    assert (recognition.best, recognition.index) == ("b", 3)
    assert recognition.adequacy == pytest.approx(1)
    table = recognition.ranking
    assert list(table) == ["rank", "label", "adequacy"]
    assert list(table["rank"]) == [1, 2, 3]
    assert table["adequacy"].is_monotonic_decreasing
    best = dict(
        zip("abc", recognition.adequacies.reshape(3, 2).max(axis=1), strict=True)
    )
    assert dict(zip(table["label"], table["adequacy"], strict=True)) == best


def test_adequacies_match_reference_formulas(pictures):
    codebook = mr.Codebook.from_images(pictures[1:], scale="fixed")
    x, rho = pictures[0].ravel() / 255, pictures[1:].reshape(5, -1) / 255
    mu = rho**x * (1 - rho) ** (1 - x)

    def recognize_binomial(**options):
        return mr.recognize(codebook, pictures[0], marginal="binomial", **options)

    mixed = 0.8 * mu.min(axis=1) + 0.2 * mu.max(axis=1)
    assert np.allclose(
        recognize_binomial(norm="min-max", exigency=0.8).adequacies, mixed
    )
    assert np.allclose(
        recognize_binomial(norm="lukasiewicz").adequacies, mu.mean(axis=1)
    )
    logs = np.log(mu).mean(axis=1)
    assert np.allclose(recognize_binomial(norm="product").adequacies, np.exp(logs))
    literal = recognize_binomial(norm="product", per_pixel=False)
    assert not literal.adequacies.any()
    assert list(literal.order) == list(np.argsort(-logs))


def test_recognition_is_robust_to_noise_gain_nan_and_resizing(codebook, pictures):
    rng = np.random.default_rng(1)
    for i, picture in enumerate(pictures):
        is_corrupted = rng.random(picture.shape) < 0.5
        for query in (
            np.where(is_corrupted, rng.choice([0, 255], picture.shape), picture),
            picture * 1e-3,
            np.where(is_corrupted, np.nan, picture),
            picture.repeat(2, 0).repeat(2, 1),
            np.dstack([picture] * 3),
        ):
            assert mr.recognize(codebook, query).index == i


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_slices_are_labelled_by_index(head, axis):
    lazy = {k: da.from_array(v, 16) for k, v in head.volume.channels.items()}
    codebook = mr.Codebook.from_slices(replace(head.volume, channels=lazy), axis)
    assert codebook.labels == tuple(range(head.volume.shape[axis]))
    shuffled = head.volume.select("T2", "PD", "T1")
    recognition = mr.recognize(codebook, shuffled, slice_index=17)
    assert (recognition.best, recognition.adequacy) == (17, pytest.approx(1))
    planes = [c.take(23, axis) for c in head.volume.channels.values()]
    assert mr.recognize(codebook, planes).best == 23
    assert mr.recognize(codebook, np.array(planes)).best == 23


def test_color_option_keeps_rgb_channels(pictures):
    red, green = np.zeros((2, 40, 50, 3), np.uint8)
    red[..., 0] = green[..., 1] = pictures[0]
    codebook = mr.Codebook.from_images([red, green], color=True)
    assert mr.recognize(codebook, green).adequacies[0] < 0.5
    assert mr.Codebook.from_images([red, green]).prototypes.shape == (2, 1, 40, 50)


def test_subdirectory_names_become_labels(image_directory):
    codebook = mr.Codebook.from_images(image_directory)
    assert codebook.labels == ("=1+1", "Tête", "p2", "p2", "p10", "p10")
    assert mr.recognize(codebook, image_directory / "p10" / "2.png").index == 5


@pytest.mark.parametrize("scale", ["image", "fixed"])
def test_codebook_round_trips(pictures, tmp_path, scale):
    codebook = mr.Codebook.from_images(
        pictures * 3.5, [1, "1", 2, 3, 4, "é"], scale=scale
    )
    path = tmp_path / "a.codebook"
    codebook.save(path)
    reloaded = mr.Codebook.load(path)
    assert reloaded.labels == (1, "1", 2, 3, 4, "é")
    assert path.stat().st_size < pictures.size + 1000
    assert np.array_equal(
        mr.recognize(path, pictures[1]).adequacies,
        mr.recognize(codebook, pictures[1]).adequacies,
    )
    with pytest.raises(mr.InputError, match="exists"):
        codebook.save(path)


def test_corrupt_codebook_error_names_file(codebook, tmp_path):
    path = tmp_path / "a.codebook"
    codebook.save(path)
    valid_bytes = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        header = json.loads(archive.read("codebook.json"))
        pixels = archive.read("prototypes.bin")

    def rewrite_header(**changes):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("codebook.json", json.dumps(header | changes))
            archive.writestr("prototypes.bin", pixels)
        return path.read_bytes()

    flipped = valid_bytes[:3000] + bytes([valid_bytes[3000] ^ 1]) + valid_bytes[3001:]
    wrong_size = rewrite_header(codebook=header["codebook"] | {"size": [4000, 5000]})
    for content in (
        b"",
        valid_bytes[:-40],
        flipped,
        wrong_size,
        rewrite_header(codebook=3),
    ):
        path.write_bytes(content)
        with pytest.raises(mr.InputError, match=r"a\.codebook' is damaged"):
            mr.Codebook.load(path)
    rewrite_header(format_version=2)
    with pytest.raises(mr.InputError, match="upgrade"):
        mr.Codebook.load(path)


def test_invalid_input_raises(codebook, pictures, head, tmp_path):
    build = mr.Codebook.from_images
    for call, message in [
        (lambda: build([]), "at least one image"),
        (lambda: build(tmp_path), "holds no images"),
        (lambda: build(pictures, ["a"]), "6 images but 1 labels"),
        (lambda: build([pictures[0], pictures[1].T]), "Image 1 is 50 x 40"),
        (lambda: mr.Codebook.from_slices(head.volume, 3), "axis should be"),
        (lambda: mr.recognize(codebook, pictures[:2]), "has 2 channels"),
        (lambda: mr.recognize(codebook, head.volume), "choose a slice"),
        (lambda: mr.recognize(codebook, pictures, slice_index=6), "no slice 6"),
        (lambda: mr.recognize(codebook, None), "should be an array"),
        (lambda: mr.recognize(codebook, pictures[0], exigency=2), "exigency"),
        (lambda: mr.recognize(codebook, pictures[0], norm="sum"), "norm"),
    ]:
        with pytest.raises(mr.InputError, match=message):
            call()


def test_command_builds_and_queries_codebook(mrclust, image_directory, tmp_path):
    path, table = tmp_path / "a.codebook", tmp_path / "ranks.csv"
    built = mrclust("recognize", "build", image_directory, "-o", path)
    assert "6 images with 4 labels" in built.out
    queries = image_directory / "p10" / "1.png", image_directory / "=1+1" / "1.png"
    outcome = mrclust("recognize", "query", path, *queries, "--top", 2, "-o", table)
    assert f"{queries[0]}: p10" in outcome.out
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [row["label"] for row in rows[::4]] == ["p10", "'=1+1"]
    refused = mrclust("recognize", "build", image_directory, "-o", path)
    assert (refused.code, "exists" in refused.err) == (1, True)


def test_command_recognizes_slice(mrclust, head_files, tmp_path):
    path = tmp_path / "a.codebook"
    mrclust("recognize", "build", *head_files, "--slices", "coronal", "-o", path)
    outcome = mrclust("recognize", "query", path, *head_files, "--slice", 21)
    assert "slice 21: slice 21" in outcome.out
