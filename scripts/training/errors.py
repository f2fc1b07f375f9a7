"""The one error that the scripts report without a traceback."""


class UserError(Exception):
    """A problem with the flags, the data or the checkpoint. Its message names the cause and the fix."""
