//! KV events: the changes to what lookups can find, from which a router keeps its own index.
//!
//! Events follow prefixes, not blocks. So a second copy, a remap and a state that moves cause none.

use std::mem;

use crate::chain::BlockHash;
use crate::config::Tier;
use crate::ids::GroupId;

/// One change to what lookups can find.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs, reason = "the summaries say it")]
pub enum Event {
    /// The first `position` tokens of the request being published have gained their first device
    /// block in a group.
    Published { group: GroupId, position: usize },
    /// The prefix with this hash has lost its last device block in a group.
    Removed { group: GroupId, hash: BlockHash },
    /// The prefix with this hash has gained its first device block in a group, by a load.
    Loaded { group: GroupId, hash: BlockHash },
    /// A tier has gained or lost the block whose longest prefix has this hash.
    InTier {
        tier: Tier,
        group: GroupId,
        hash: BlockHash,
        is_stored: bool,
    },
    /// The cache was reset.
    Cleared,
}

/// The events that the engine has not yet taken. None is recorded until [`EventLog::start`].
#[derive(Default)]
pub struct EventLog(Option<Vec<Event>>);

impl EventLog {
    pub fn start(&mut self) {
        self.0.get_or_insert_default();
    }

    /// Stops recording, and drops the pending events. Returns whether it was recording.
    pub fn stop(&mut self) -> bool {
        self.0.take().is_some()
    }

    pub fn restart_cleared(&mut self) {
        self.0 = Some(vec![Event::Cleared]);
    }

    #[inline]
    pub fn record(&mut self, event: impl FnOnce() -> Event) {
        if let Some(events) = &mut self.0 {
            events.push(event());
        }
    }

    pub fn take(&mut self) -> Vec<Event> {
        self.0.as_mut().map(mem::take).unwrap_or_default()
    }
}
