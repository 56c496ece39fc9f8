//! KV events: the changes to what lookups can find, from which a router keeps its own index.
//!
//! Events follow prefixes, not blocks. So a second copy, a remap and a state that moves cause none.

use std::mem;

use crate::chain::BlockHash;
use crate::ids::GroupId;

/// One change to what lookups can find.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Event {
    /// A prefix of the request being published has gained its first device block in a group.
    Stored {
        /// The block's group.
        group: GroupId,
        /// The prefix's length.
        position: usize,
    },
    /// A prefix has lost its last device block in a group.
    Removed {
        /// The block's group.
        group: GroupId,
        /// The prefix's hash.
        hash: BlockHash,
    },
    /// A prefix has gained its first device block in a group, by a load from the host.
    Loaded {
        /// The block's group.
        group: GroupId,
        /// The prefix's hash.
        hash: BlockHash,
    },
    /// The host has gained or lost a block.
    Host {
        /// The block's group.
        group: GroupId,
        /// The hash of the block's longest prefix.
        hash: BlockHash,
        /// Whether the host has it now.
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
