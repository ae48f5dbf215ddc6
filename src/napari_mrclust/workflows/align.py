"""Move every channel rigidly onto the first."""

from ..core.aliases import VolumeLike
from ..core.volume import Volume
from ..io.loading import as_volume
from ..preprocess.stages.alignment import align_channels


def align(volume: VolumeLike) -> Volume:
    """Correct the motion between the channels of one subject.

    Each channel is turned and shifted until its edges lie on those of the first,
    whatever their contrasts. It is then resampled lazily, once, from its file's own
    grid; one that is in place already is left as it is. Voxels that a channel does
    not cover are NaN. Channels that cannot be of one head raise `InputError`.

    Parameters
    ----------
    volume
        A `Volume`, or the paths, layers or arrays to make one from.

    Examples
    --------
    >>> aligned = mr.align(["t1.nii.gz", "t2.nii.gz"])
    >>> aligned.motion  # a row for each channel: mm and degrees
    """
    return align_channels(as_volume(volume))
