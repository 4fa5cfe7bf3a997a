"""The failures that a user can act on."""


class TwopflError(Exception):
    """Names a cause and its fix. Commands print it as one message, without a traceback."""
