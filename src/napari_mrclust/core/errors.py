"""The exceptions that front ends show as one sentence, without a traceback."""


class InputError(ValueError):
    """A file, layer, array or parameter cannot be used. The message says why.

    Examples
    --------
    >>> try:
    ...     mr.load("t3.nii.gz")
    ... except mr.InputError as error:
    ...     print(error)
    't3.nii.gz' does not exist.
    """


class TooFewValues(InputError):
    """There are fewer distinct values than classes."""


class Cancelled(Exception):
    """The user stopped the work.

    Examples
    --------
    >>> import threading
    >>> stop = threading.Event()
    >>> stop.set()  # usually from another thread
    >>> try:
    ...     with mr.watch(cancel=stop):
    ...         mr.cluster(volume, "kmeans").save("out")
    ... except mr.Cancelled:
    ...     print("Stopped")
    Stopped
    """
