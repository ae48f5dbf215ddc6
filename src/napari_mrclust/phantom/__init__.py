"""A generated head with known tissues, for sample data and tests."""

from .rendering import TISSUES
from .scan import Phantom, make_phantom

__all__ = ["TISSUES", "Phantom", "make_phantom"]
