"""Compact magicgui controls, and rows and columns of them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from magicgui import widgets
from qtpy.QtCore import Qt, QTimer
from qtpy.QtGui import QIcon
from qtpy.QtWidgets import (
    QComboBox,
    QFrame,
    QHBoxLayout,
    QLabel,
    QScrollArea,
    QSizePolicy,
    QVBoxLayout,
    QWidget,
)
from superqt import QCollapsible

Choices = Sequence[tuple[str, Any]]
_Policy = QSizePolicy.Policy
NO_CLICK_FOCUS = Qt.FocusPolicy.TabFocus
"""Focus policy of lists, which would otherwise consume the viewer's key presses."""
MAX_WIDGET_SIZE = 2**24 - 1
"""Qt's QWIDGETSIZE_MAX, in pixels; as a maximum size it removes the limit."""
CLICK_TOLERANCE_PX = 4
"""Mouse movement, in pixels, from which a press is a drag instead of a click."""
_MAX_UNSHORTENED_LENGTH = 10
"""Length, in characters, up to which `shorten_names` leaves names unchanged."""
_VISIBLE_PREFIX_LENGTH = 5
"""Number of leading characters that even a narrow list displays."""


def get_native_widget(item: Any) -> QWidget:
    """Return the Qt widget of `item`: a magicgui widget, a panel or a Qt widget."""
    return getattr(item, "native", item)


def create_button(
    text: str, tooltip: str, action: Callable[..., None]
) -> widgets.PushButton:
    """Create a push button that calls `action` without arguments."""
    control = widgets.PushButton(text=text, tooltip=tooltip)
    control.clicked.connect(lambda: action())
    return control


class _DynamicChoices(widgets.bases.CategoricalWidget):
    """Supplies choices through a callable, as magicgui resets a list on docking."""

    def __init__(self, choices: Choices, **options: Any) -> None:
        self._entries = list(choices)
        super().__init__(choices=lambda _: self._entries, **options)

    def set_choices(self, choices: Choices, value: Any = ...) -> None:
        """Replace the choices silently; select `value`, or keep the selection."""
        value = self.get_value() if value is ... else value
        with self.changed.blocked():
            if list(choices) != self._entries:
                self.choices, self._entries = [], list(choices)
                self.reset_choices()
            if isinstance(self, widgets.Select):
                self.value = [v for v in value if v in self.choices]
            elif value in self.choices:
                self.value = value


class Dropdown(_DynamicChoices, widgets.ComboBox):
    """A drop-down list whose width does not depend on its entries."""

    def __init__(self, choices: Choices, tooltip: str, **options: Any) -> None:
        super().__init__(choices, tooltip=tooltip, **options)
        policy = QComboBox.SizeAdjustPolicy.AdjustToMinimumContentsLengthWithIcon
        self.native.setSizeAdjustPolicy(policy)
        self.native.setMinimumContentsLength(5)
        self.native.setMaxVisibleItems(20)
        self.native.setFocusPolicy(NO_CLICK_FOCUS)
        self.native.setSizePolicy(_Policy.Expanding, _Policy.Fixed)

    def set_choices(self, choices: Choices, value: Any = ...) -> None:
        super().set_choices(choices, value)
        view = self.native.view()
        # Make the popup wide enough for the longest entry.
        view.setMinimumWidth(view.sizeHintForColumn(0) + 24)


class MultiSelectList(_DynamicChoices, widgets.Select):
    """A list in which a click toggles an entry, at most `max_rows` rows high."""

    def __init__(self, tooltip: str, max_rows: int = 4, **options: Any) -> None:
        super().__init__([], tooltip=tooltip, **options)
        self._max_rows, view = max_rows, self.native
        view.setSelectionMode(view.SelectionMode.MultiSelection)
        view.setStyleSheet(
            "QListView::item:selected { background: #4a63c8; color: white }"
        )
        view.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        view.setTextElideMode(Qt.TextElideMode.ElideMiddle)
        view.setFocusPolicy(NO_CLICK_FOCUS)
        view.setSizePolicy(_Policy.Ignored, _Policy.Fixed)
        self.set_choices([])

    def set_choices(self, choices: Choices, value: Any = ...) -> None:
        super().set_choices(choices, value)
        row_count = min(max(len(choices), 1), self._max_rows)
        self.native.setFixedHeight(
            row_count * (self.native.fontMetrics().height() + 3) + 6
        )


def shorten_names(names: Sequence[str]) -> list[str]:
    """Abbreviate long `names` so that they differ in their first characters.

    Trailing words common to all names are removed, then leading words until the
    prefixes are distinct. An ellipsis marks each removal.
    """
    if len(names) < 2 or max(map(len, names)) <= _MAX_UNSHORTENED_LENGTH:
        return list(names)
    words = [re.findall(r"[^ _.-]+[ _.-]*|[ _.-]+", name) for name in names]
    has_cut_suffix = 0
    while (
        min(map(len, words)) > 1 and len({name_words[-1] for name_words in words}) == 1
    ):
        words, has_cut_suffix = [name_words[:-1] for name_words in words], 1
    word_counts = [len(name_words) for name_words in words]
    while True:
        prefixes = [
            "".join(name_words)[:_VISIBLE_PREFIX_LENGTH] for name_words in words
        ]
        is_ambiguous = [prefixes.count(prefix) > 1 for prefix in prefixes]
        trimmed_words = [
            name_words[should_trim and len(name_words) > 1 :]
            for name_words, should_trim in zip(words, is_ambiguous, strict=True)
        ]
        if trimmed_words == words or len(set(map(tuple, trimmed_words))) < len(
            trimmed_words
        ):
            break
        words = trimmed_words
    return [
        "…" * (len(name_words) < word_count)
        + "".join(name_words)
        + "…" * has_cut_suffix
        for name_words, word_count in zip(words, word_counts, strict=True)
    ]


def create_label(content: str = "", wrap: bool = True) -> QLabel:
    """Create a selectable label that shows `content` as plain text, never as markup."""
    label = QLabel(content)
    label.setTextFormat(Qt.TextFormat.PlainText)
    label.setWordWrap(wrap)
    label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    label.setSizePolicy(_Policy.Ignored, _Policy.Minimum)
    return label


def create_row(*items: Any) -> Any:
    """Lay out `items` horizontally; a string is a caption, and None a stretch."""
    return _create_box(QHBoxLayout, items)


def create_column(*items: Any) -> Any:
    """Lay out `items` vertically; a string is a caption, and None a stretch."""
    return _create_box(QVBoxLayout, items)


def create_collapsible(title: str, *items: Any) -> Any:
    """Create a collapsed section that holds `items`."""
    collapsible: Any = QCollapsible(f"▸ {title}", None, QIcon(), QIcon())
    collapsible.setDuration(0)
    collapsible.toggleButton().setStyleSheet("text-align: left; background: none")
    content = collapsible.content()
    content.layout().addWidget(create_column(*items))
    for layout in (collapsible.layout(), content.layout()):
        layout.setContentsMargins(0, 0, 0, 0)
        layout.setSpacing(2)
    # superqt fixes the height on expanding, but rows are added and removed later.
    collapsible.toggled.connect(
        lambda is_expanded: content.setMaximumHeight(MAX_WIDGET_SIZE * is_expanded)
    )
    # superqt's arrow icons are black in every theme, so use text arrows.
    collapsible.toggled.connect(
        lambda is_expanded: collapsible.setText(
            f"{'▾' if is_expanded else '▸'} {title}"
        )
    )
    return collapsible


def create_scroll_area(page: Any) -> QScrollArea:
    """Wrap `page` in an area that scrolls vertically."""
    area = QScrollArea()
    area.setWidgetResizable(True)
    area.setFrameShape(QFrame.Shape.NoFrame)
    area.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
    page.layout().setContentsMargins(2, 4, 2, 2)
    page.setSizePolicy(_Policy.Ignored, _Policy.Preferred)
    page.setStyleSheet("QAbstractSpinBox { min-width: 30px }")
    area.setWidget(page)
    return area


def show_and_scroll_to(item: QWidget) -> None:
    """Show `item`, and scroll to it after the layout has been updated."""
    item.show()
    area = item.parentWidget()
    while area is not None and not isinstance(area, QScrollArea):
        area = area.parentWidget()
    if area is not None:
        timer = QTimer(area)
        timer.setSingleShot(True)
        timer.timeout.connect(lambda: area.ensureWidgetVisible(item, 0, 0))
        timer.timeout.connect(timer.deleteLater)
        timer.start(20)


def _create_box(layout_class: Any, items: Sequence[Any]) -> QWidget:
    widget = QWidget()
    layout = layout_class(widget)
    layout.setContentsMargins(0, 0, 0, 0)
    layout.setSpacing(4)
    for item in items:
        if item is None:
            layout.addStretch(1)
        else:
            layout.addWidget(
                QLabel(item) if isinstance(item, str) else get_native_widget(item)
            )
    return widget
