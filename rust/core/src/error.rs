//! What can go wrong. A call that returns an error has changed nothing.

/// The result of a call that can be refused.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a call was refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{0}")]
    InvalidArgument(String),

    #[error("unknown request {0:?}: it was never allocated, or is already freed")]
    UnknownRequest(String),

    #[error("block id {id} is out of range: this pool has ids 0 to {}", num_blocks - 1)]
    BlockOutOfRange { id: usize, num_blocks: usize },

    #[error("out of blocks: {needed} needed, {available} available")]
    OutOfBlocks { needed: usize, available: usize },

    #[error("the blocks will be free once copies to or from a tier have ended")]
    AwaitsCopies { needed: usize },

    #[error("cannot reuse {wanted} tokens: only {cached} are cached now, so look them up again")]
    PrefixNotCached { wanted: usize, cached: usize },

    #[error("the hit is written by the step being built, so it must wait for the next")]
    NotYetWritten,

    #[error("cannot reset the cache while requests hold {0} blocks: free them first")]
    BlocksInUse(usize),

    #[error("cannot withdraw block {0}: another request is already counting on its contents")]
    BlockShared(crate::ids::BlockId),

    #[error("the cache is corrupt: {0}")]
    Corrupt(String),
}

/// Returns `Error::$variant` with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $variant:ident, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::Error::$variant(format!($($message)+)));
        }
    };
}
pub(crate) use ensure;
