"""The one error type that users meet."""


class EdgempError(Exception):
    """This is raised for anything that the user can put right. The message names the cause and the remedy."""
