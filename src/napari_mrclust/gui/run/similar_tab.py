"""The Similar tab: rank slices or images by similarity to the displayed slice."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from napari.layers import Image

from ...core.errors import InputError
from ...core.parameters import parameters
from ...core.volume import Volume
from ...io.loading import from_layers
from ...viewer.planes import get_viewed_slice, go_to_slice
from ...workflows.recognition.codebook import Codebook
from ...workflows.recognition.recognize import RecognitionOptions, recognize
from .. import dialogs
from ..controls import (
    create_button,
    create_collapsible,
    create_column,
    create_row,
    show_and_scroll_to,
)
from ..dock import DockContext
from ..forms import Form
from ..table import Table
from .activity import Activity
from .inputs import Inputs, LayerDropdown, get_input_layers

_SOURCE_CHOICES = [
    ("These channels' other slices", "own"),
    ("The other 2D layers", "layers"),
    ("A folder of pictures…", "folder"),
    ("A saved codebook…", "file"),
]


class SimilarTab:
    def __init__(
        self, context: DockContext, inputs: Inputs, activity: Activity
    ) -> None:
        self._viewer, self._inputs, self._activity = context.viewer, inputs, activity
        self._searched_volume: Volume | None = None
        self.source = LayerDropdown(
            context,
            _SOURCE_CHOICES,
            "Where to look. For a layer, among its slices.",
            (Image,),
        )
        self.form = Form(*parameters(RecognitionOptions))
        self.table = Table()
        self.table.setToolTip("Click a match to see it.")
        self.table.setMinimumHeight(120)
        self.native = create_column(
            create_row("Among", self.source),
            create_row(
                create_button(
                    "Find similar",
                    "Rank by LAMDA's adequacy to the slice on screen.",
                    context.catch_input_errors(self.find_similar),
                ),
                create_button(
                    "Save codebook…",
                    "Write the images being looked among to one file, for later.",
                    context.catch_input_errors(self.save_codebook),
                ),
            ),
            create_collapsible("More options", self.form),
            self.table,
            None,
        )
        self.table.hide()
        self.table.connect_click(
            lambda i: context.catch_input_errors(lambda: self.show_match(i))()
        )

    def find_similar(self) -> None:
        inputs, source = self._inputs.get_snapshot(), self.source.value
        volume = inputs.load_volume()
        axis, index = get_viewed_slice(self._viewer, volume)
        if index is None:
            raise InputError("No slice of the channels is on screen.")
        options = self.form.get_values()
        build_codebook, searched_volume = self._get_codebook_factory()
        if build_codebook is None:
            return

        def rank_matches() -> dict[str, list[Any]]:
            codebook = build_codebook()
            ranking = recognize(
                codebook, volume, slice_index=index, axis=axis, **options
            ).columns()
            rows = [
                row
                for row in zip(ranking["label"], ranking["adequacy"], strict=True)
                if source != "own" or row[0] != index
            ]
            return {"match": [r[0] for r in rows], "adequacy": [r[1] for r in rows]}

        def show_matches(columns: dict[str, list[Any]]) -> None:
            self._searched_volume = searched_volume
            self.table.set_columns(columns)
            show_and_scroll_to(self.table)
            if columns["match"]:
                prefix = "" if searched_volume is None else "slice "
                self._activity.show_status(
                    f"Most alike: {prefix}{columns['match'][0]}."
                )

        self._activity.start_task(
            "Searching", rank_matches, show_matches, inputs.layers
        )

    def save_codebook(self) -> None:
        """Prompt for a path, and write the codebook that `find_similar` searches."""
        build_codebook, _ = self._get_codebook_factory()
        if build_codebook is None:
            return
        name_filter = "Codebook (*.codebook)"
        if path := dialogs.prompt_save_path(
            self.native, "Save", "images.codebook", name_filter
        ):

            def write_codebook() -> Path:
                build_codebook().save(path, overwrite=True)
                return path

            self._activity.write_files(write_codebook)

    def _get_codebook_factory(
        self,
    ) -> tuple[Callable[[], Codebook] | None, Volume | None]:
        """Return a function that builds the codebook, and the volume that it slices.

        The function is None if the user cancels the dialog, and the volume is None if
        the codebook holds separate images.
        """
        source = self.source.value
        if source == "folder":
            path = dialogs.prompt_existing_path(self.native, "Look among")
            return partial(Codebook.from_images, path) if path else None, None
        if source == "file":
            path = dialogs.prompt_existing_path(
                self.native, "Look among", "Codebook (*)"
            )
            return partial(Codebook.load, path) if path else None, None
        inputs = self._inputs.get_snapshot()
        if source == "layers":
            images = get_input_layers(self._viewer, Image)
            other_images = [x for x in images if x.ndim == 2 and x not in inputs.layers]
            return partial(Codebook.from_images, other_images), None
        volume = inputs.load_volume()
        searched_volume = volume if source == "own" else from_layers(source)
        axis, _ = get_viewed_slice(self._viewer, volume)
        return partial(Codebook.from_slices, searched_volume, axis), searched_volume

    def show_match(self, row: int) -> None:
        """Display the match in `row`, if the viewer has it."""
        match, layers = self.table.columns["match"][row], self._viewer.layers
        if self._searched_volume is not None:
            go_to_slice(self._viewer, self._searched_volume, match)
        elif isinstance(match, str) and match in layers:
            layers[match].visible = True
            layers.move(layers.index(match), len(layers))
