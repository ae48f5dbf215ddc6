"""Create empty image files, and run subject discovery on them."""

from pathlib import Path

from napari_mrclust.preprocess.pipeline import MASK_NAMES
from napari_mrclust.results.storage.loading import is_saved_result
from napari_mrclust.subjects.discovery import find_subjects


def create_empty_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def discover_subjects(source, mask=None, channels=()):
    subjects = find_subjects(
        source,
        mask,
        Path("out"),
        channels,
        builtin_masks=MASK_NAMES,
        is_saved_result=is_saved_result,
    )
    return {subject.name: subject for subject in subjects}


def get_channel_names(subjects):
    return {name: list(subject.files) for name, subject in subjects.items()}
