"""The one error type that users meet."""


class EdgempError(Exception):
    """Something that the user can put right. The message names the cause and the remedy."""
