"""The exception types of errbar. The command prints each as one line."""


class ErrbarError(ValueError):
    """Invalid input. The message is one line and names the cause."""


class DivergedError(ErrbarError):
    """A fit produced non-finite values and could not recover."""
