"""The error of everything that reads a checkpoint."""


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or not supported."""
