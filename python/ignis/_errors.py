"""What Ignis raises."""

from collections.abc import Iterable


class _Root(RuntimeError):
    """`ignis.torch` puts PyTorch's error in this class's place. Python cannot replace a built-in base."""


class Error(_Root):
    """Any failure.

    `ranks` are those that were lost, were late or disagreed, as their communicator or group numbers them.
    `global_ranks` are the same ranks as the whole job numbers them.
    `code` and `code_name` are an RDMA provider's own status, if it gave one.
    """

    code: int | None = None
    code_name: str | None = None

    def __init__(self, message: str, ranks: Iterable[int] = (), global_ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        self.global_ranks = tuple(global_ranks) or self.ranks


class InvalidArgumentError(Error, ValueError):
    """An argument or a setting was refused before anything was sent."""


class UsageError(Error):
    """The call is not possible now: after a close or a free, or in a forked child."""


class InUseError(UsageError):
    """The memory is still viewed, registered or posted, or a transfer met bytes that are taken back."""


class MismatchError(Error):
    """Ranks made different calls, or differ in settings or version."""


class RankLostError(Error):
    """A rank died, fell silent or left early."""


class TimedOutError(Error, TimeoutError):
    """Something did not happen in time."""


class AbortedError(Error):
    """A rank aborted the communicator, or was interrupted."""


class UnreachableError(Error):
    """A peer could not be reached, or refused the connection."""


class NoMajorityError(Error):
    """Too few ranks could be reached for this side to go on after a shrink."""


class ResourceError(Error):
    """The system, a driver or an adapter lacks or refused something."""


class RdmaError(Error):
    """An RDMA request or connection failed. `code` has the provider's status, if it gave one."""


class PeerLostError(Error):
    """The agent at the other end of a transfer has closed, died or fallen silent."""


class InvalidTicketError(InvalidArgumentError):
    """The bytes are not a ticket, or not one that its agent has given out."""


class OutOfBoundsError(InvalidArgumentError):
    """A piece or a range does not lie inside its region."""


class RevokedError(Error):
    """The region has been revoked."""


class AccessDeniedError(Error):
    """The ticket lacks the right for this transfer, or the memory is read-only."""


class CancelledError(Error):
    """The transfer or the receive was cancelled."""


class ObjectError(InvalidArgumentError):
    """An object could not be pickled or unpickled, or was too large. `ranks` says where."""


class SpawnError(Error):
    """A rank that `spawn` started has failed. `ranks` has it, and `__cause__` what it raised, if anything."""


# Each of these stands for a built-in exception, and is one too, so that handlers of that go on working.
class InvalidBufferError(InvalidArgumentError, BufferError):
    """An object refused to lend its memory."""


class InvalidNumberError(InvalidArgumentError, OverflowError):
    """A number was out of range."""


class InvalidTypeError(InvalidArgumentError, TypeError):
    """An argument had the wrong type."""


class InvalidTextError(InvalidArgumentError, UnicodeEncodeError):
    """A string could not be encoded."""

    __str__ = BaseException.__str__


_REFUSALS: dict[type[Exception], type[InvalidArgumentError]] = {
    BufferError: InvalidBufferError,
    OverflowError: InvalidNumberError,
    TypeError: InvalidTypeError,
    UnicodeEncodeError: InvalidTextError,
    ValueError: InvalidArgumentError,
    RuntimeError: InvalidArgumentError,
}


def refusal(what: str, error: BaseException) -> BaseException:
    """What to raise for an `error` that came of reading `what`. Other kinds are left as they are."""
    kind = next((ours for theirs, ours in _REFUSALS.items() if isinstance(error, theirs)), None)
    if kind is None or isinstance(error, Error):
        return error
    refused = kind(f"cannot use {what}: {error}")
    refused.__cause__ = error
    if isinstance(error, UnicodeEncodeError):
        for field in ("encoding", "object", "start", "end", "reason"):
            setattr(refused, field, getattr(error, field))
    return refused
