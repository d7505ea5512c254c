"""The error that the app shows as one line."""


class ExperimentError(ValueError):
    """Something that the user can mend: the message says how."""
