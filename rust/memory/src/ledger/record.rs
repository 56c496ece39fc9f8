//! The record that a member publishes. `format.rs` has its bytes on disk.

/// A size that sets no bound.
pub const UNLIMITED: u64 = u64::MAX;

/// The time for which a poll, or a renewal of the device lock, shows that an engine is running.
pub const LEASE_MS: u64 = 3000;

/// A member's bounds on its memory, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quota {
    /// The KV memory that is guaranteed to the member, mapped or not.
    pub min: u64,
    /// The KV memory of one longest request. It is not set aside, but must be able to fit.
    pub longest: u64,
    /// The most KV memory that the member maps.
    pub max: u64,
    /// The member's other memory on the device, such as weights and activation headroom.
    pub overhead: u64,
    /// The memory that all members may use on the device, overheads included.
    pub capacity: u64,
}

impl Default for Quota {
    fn default() -> Self {
        Self {
            min: 0,
            longest: 0,
            max: UNLIMITED,
            overhead: 0,
            capacity: UNLIMITED,
        }
    }
}

/// A member's use of its KV memory, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// The memory of the blocks that requests reference.
    pub in_use: u64,
    /// The memory of the evictable blocks, which only the prefix cache keeps.
    pub cached: u64,
    /// The memory that running and blocked requests need to have mapped now.
    pub needed: u64,
    /// Whether the engine is serving requests, and so competes for more cache.
    pub is_busy: bool,
    /// The memory that a busy engine would fill: its blocks, and the empty ones that its requests
    /// are about to take.
    pub wanted: u64,
    /// Whether the engine has given up its KV cache for vLLM's sleep mode.
    pub is_asleep: bool,
    /// Whether the engine would go to sleep for a neighbour.
    pub may_sleep: bool,
}

/// The memory that a long request needs, and its place in the queue. `claims.rs` has the rules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim {
    /// The request's time of arrival, in microseconds of Unix time.
    pub ticket: u64,
    /// The bytes that its member must be able to map in all.
    pub size: u64,
}

/// The most claims of single requests that a record has. Younger ones wait to be published.
pub const MAX_CLAIMS: usize = 48;

/// A member's claims.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Claims {
    /// Those of single requests, from the oldest. One that an older claim covers can be left out.
    pub alone: Vec<Claim>,
    /// That of the running long requests together.
    pub running: Option<Claim>,
}

/// How far a starting member has got.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Start {
    /// It has started, or has said nothing yet.
    #[default]
    Unsaid,
    /// It asks its neighbours to sleep until this many bytes are left for it.
    Needs(u64),
    /// It is loading its weights or measuring itself, so no other engine may start.
    Loading {
        /// The time of the last renewal, in milliseconds of the monotonic clock.
        renewed_at: u64,
    },
}

/// The part of a [`Quota`] that a member lends to its neighbours while it sleeps, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Loan {
    /// All of its `min`.
    pub min: u64,
    /// The overhead that sleep frees: its weights and its activation headroom.
    pub overhead: u64,
}

/// What a member publishes of its sleeping and waking. `sleep.rs` has the rules.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sleep {
    /// What the member lends while it sleeps. It is zero if the engine never sleeps by itself.
    pub loan: Loan,
    /// Whether the member is lending now, so that its quota leaves the loan out.
    pub is_lending: bool,
    /// Its place in the queue to wake, where the lowest goes first.
    pub ticket: Option<u64>,
    /// The time that its latest wake-up took, in milliseconds.
    pub wake_ms: Option<u64>,
}

/// A member's entry in the queue for the device lock, whose owner stops others from growing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeviceLock {
    /// The place in the queue, where the lowest goes first. It is 0 while it is being drawn.
    pub ticket: u64,
    /// The time of the last renewal, in milliseconds of the monotonic clock.
    pub renewed_at: u64,
    /// Whether neighbours should unmap their caches. If not, they freeze their mappings.
    pub reclaims: bool,
}

/// All that a member publishes about itself. Sizes are in bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Record {
    /// The name of the member's device.
    pub device: String,
    /// The pool whose budget the member shares.
    pub pool: String,
    /// The engine's name, which is unique on the device. It is empty until one has been chosen.
    pub name: String,
    /// The id that all workers of one engine share. It is empty if the member has no siblings.
    pub engine_id: String,
    /// The process id, in the member's own namespace.
    pub pid: u64,
    /// The inode of that namespace, which tells the processes of different containers apart.
    pub pid_namespace: u64,
    /// The member's budget for its pool, or the operator's. The smallest in the pool applies.
    pub budget: u64,
    /// The member's own bounds.
    pub quota: Quota,
    /// The operator's limit, from `kvtide limit`.
    pub limit: u64,
    /// The memory that the member has charged and not credited.
    pub mapped: u64,
    /// The size of a charge in progress, on top of `mapped`.
    pub pending: u64,
    /// The usage that the member last reported.
    pub usage: Usage,
    /// The time when the engine last went idle, in milliseconds of the monotonic clock.
    pub idle_since: u64,
    /// The member's entry for the device lock, if it owns the lock or waits for it.
    pub device_lock: Option<DeviceLock>,
    /// The time of one of the engine's latest polls, in milliseconds of the monotonic clock.
    pub polled_at: Option<u64>,
    /// The member's loan, and its place in the queue to wake.
    pub sleep: Sleep,
    /// The claims that the member last reported.
    pub claims: Claims,
    /// How far the member has got with starting.
    pub start: Start,
}

impl Record {
    /// Returns `max`, lowered by the operator's limit but never below `min` or `longest`.
    pub(super) fn effective_max(&self) -> u64 {
        let Quota { min, longest, .. } = self.quota;
        self.quota.max.min(self.limit).max(min).max(longest)
    }

    /// Returns whether both members are workers of one engine.
    pub(super) fn is_sibling_of(&self, other: &Self) -> bool {
        !self.engine_id.is_empty() && self.engine_id == other.engine_id
    }

    /// Returns whether the engine has not yet measured itself and written its quota.
    pub fn is_starting(&self) -> bool {
        self.quota.capacity == UNLIMITED
    }

    /// Returns whether the engine has stopped polling the ledger, so that it will give nothing
    /// back. A member that has yet to poll is taken to be running.
    pub(super) fn is_stalled(&self, now: u64) -> bool {
        // An engine does not poll while it moves its weights, but its device lock is renewed.
        let renewed_at = self.device_lock.map_or(0, |lock| lock.renewed_at);
        (self.polled_at)
            .is_some_and(|polled_at| now.abs_diff(polled_at.max(renewed_at)) >= LEASE_MS)
    }
}

/// Returns whether two indices are of one member, or of two workers of one engine.
pub(super) fn are_one_engine(records: &[Record], a: usize, b: usize) -> bool {
    a == b || records[a].is_sibling_of(&records[b])
}
