//! The cache's configuration, and the pure rules that follow from it. Nothing here has state.

mod checkpoints;
mod extra_checkpoints;
mod kinds;
mod layout;
mod retention;
mod settings;
mod split;
mod step;
mod tiers;

pub use checkpoints::Snapshot;
pub(crate) use extra_checkpoints::MAX_TAIL_TOKENS;
pub use kinds::{Group, LayerKind, Window};
pub use layout::Layout;
pub use settings::{Settings, StateRetention};
pub use split::aligned_split;
pub use step::{Prompt, Step, floor_to, prefill_end};
pub use tiers::{Tier, TierIds};
