"""The exceptions, which carry the command line's error codes."""

from typing import Any


class Error(Exception):
    """What went wrong, where, and what to do about it.

    Attributes:
        code: A stable name for the cause, such as ``not_ternary``.
        message: The cause, in words.
        hint: The remedy.
        tensor: The tensor at fault, where there is one.
        report: What the task found before it failed, where there is anything.
    """

    def __init__(
        self,
        code: str,
        message: str,
        hint: str,
        tensor: str | None = None,
        report: dict[str, Any] | None = None,
    ) -> None:
        # Pickling calls the class with these, so errors cross between processes.
        super().__init__(code, message, hint, tensor, report)
        self.code = code
        self.message = message
        self.hint = hint
        self.tensor = tensor
        self.report = report

    def __str__(self) -> str:
        return f"{self.message}\nhint: {self.hint}"


class RefusedError(Error, ValueError):
    """The input or the request is wrong, and will be wrong again. The command exits 2."""


class FaultError(Error):
    """A disk, network or device failed, and trying again may help. The command exits 3."""


class VerificationError(Error):
    """A conversion failed its verification, so nothing was written. The command exits 1."""
