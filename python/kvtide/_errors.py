"""The exceptions that the Rust core raises."""


class KvtideError(Exception):
    """The base of the library's errors. The call that raised it changed nothing."""


class InvalidArgumentError(KvtideError, ValueError):
    """A size, hash or token id is out of range, or does not fit the request."""


class UnknownRequestError(KvtideError, LookupError):
    """The request was never allocated, or is already freed."""


class InvalidBlockError(KvtideError, IndexError):
    """A block id is outside the pool."""


class OutOfBlocksError(KvtideError):
    """Too few blocks are free, even counting those that could be evicted."""


class PrefixNotCachedError(KvtideError):
    """A prefix to reuse is not in the cache, or has left it since the lookup."""


class BlocksInUseError(KvtideError):
    """A reset or withdrawal would pull blocks from under a request."""


class IntegrityError(KvtideError):
    """The pool's records disagree with each other, which is a bug in kvtide."""
