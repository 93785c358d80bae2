"""The ways a command ends early, each with one line and no traceback."""


class UserError(Exception):
    """Bad input. The message names the file or key, and the cure. Exit status 2."""


class TooLargeError(UserError):
    """A job's plan needs more memory than its device has."""


class DeviceError(UserError):
    """JAX could not open a device. On a cluster, where its last user may still hold it, another process is tried."""


class JobError(Exception):
    """A job cannot go on, although its input was fine. Exit status 1."""


class StoppedError(Exception):
    """A job was asked to stop by a signal, and did. Exit status 128 plus the signal's number."""

    def __init__(self, signal: int) -> None:
        super().__init__(f"stopped by signal {signal}")
        self.signal = signal
