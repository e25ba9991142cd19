"""Every error that queuety raises."""

import re


class QueuetyError(Exception):
    """The base of all of queuety's errors."""


class InvalidValue(QueuetyError, ValueError, TypeError):
    """An argument that queuety cannot accept. Nothing was written."""


class InvalidDefinition(InvalidValue):
    """A workflow that cannot be built as written."""


class InvalidState(InvalidValue):
    """A value that cannot be stored, or would not come back as it went in.

    That includes NaN, an infinity and a member of a plain `Enum`. An aware datetime is accepted,
    and comes back with a fixed offset unless its zone has the `key` of a `ZoneInfo`.
    """


class WorkflowNotFound(QueuetyError, LookupError):
    """No workflow has this id."""


class JobNotFound(QueuetyError, LookupError):
    """No job has this id."""


class ArtifactNotFound(QueuetyError, LookupError):
    """The workflow has no artifact with this key."""


class InvalidExport(InvalidValue):
    """`replay_workflow` got a document that is damaged, edited, too large or of a newer format."""


class InvalidTransition(QueuetyError):
    """The status of the workflow or job does not allow this call."""


class InvalidContext(QueuetyError, RuntimeError):
    """The call cannot work where it was made: in this transaction, thread or database."""


class HandlerNotFound(QueuetyError):
    """A handler's path does not lead to a handler."""


class Mismatch(QueuetyError):
    """What is stored does not fit the deployed code. A job that meets this is blocked."""


class Fail(QueuetyError):
    """Raise this in a handler to fail without using its remaining attempts."""


class StepFailed(QueuetyError):
    """Raised in a durable function when a job that it awaits is buried, or a child has failed."""

    def __init__(self, error: str) -> None:
        super().__init__(error)
        found = re.fullmatch(r"(?:The child workflow \d+ failed: )*(\w+)(?:: (.*))?", error, re.S)
        self.error_type: str = found[1] if found else ""
        """The name of the exception's class.

        It is empty if no exception was the cause, as with a cancelled child.
        """
        self.message: str = (found[2] or "") if found else error
        """The exception's text, or the whole error if no exception was the cause."""


class TimedOut(QueuetyError):
    """Raised in a durable function when a wait has reached its timeout."""
