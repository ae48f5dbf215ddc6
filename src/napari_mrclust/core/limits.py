"""Maximum input sizes; larger input is rejected before it is read."""

MAX_CHANNELS = 256
MAX_CLASSES = 255
"""Class indices are uint8, and 0 is reserved for voxels outside the mask."""
MAX_LABEL = 65_535
MAX_BLOCK_VOXELS = 64
MAX_SUPERVOXELS = 2000
MAX_VOXELS = 2**38
"""Maximum voxels per channel; about 6,500 cubed."""
MAX_HEADER_BYTES = 64 * 2**20
"""Maximum bytes of an image header, a model file or a subject list."""
