//! A member's account, and the charge protocol.
//!
//! A charge is optimistic, and uses the store-then-load handshake of Dekker's algorithm:
//!
//! 1. Write the size of the charge as `pending`.
//! 2. Read every live neighbour's record.
//! 3. Add the size to `mapped` if `mapped + pending <= max_mapped`, a bound that counts the
//!    neighbours' pending charges too (see `bounds.rs`). Either way, clear `pending`.
//!
//! Each member writes before it reads, so of two that race, at least one sees the other. For
//! example, two members charge 9 each against a budget of 16. One that sees the other's 9 finds
//! that 9 > 16 - 9, and backs off. Both may back off and try again later, but at most one wins.
//!
//! A charge also fails while a neighbour owns the device lock, or has an unreadable record.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::claims::{Grants, Turn};
use super::device_lock::neighbours_lock;
use super::error::Error;
use super::fair_share::{shares_above, unshared};
use super::handle::LedgerHandle;
use super::record::{
    Claims, LEASE_MS, Loan, MAX_CLAIMS, Quota, Record, Start, UNLIMITED, Usage, are_one_engine,
};
use super::sleep::SleepRequest;
use super::state::{State, max_mapped, targets};
use super::{bounds, names, sleep, sys};

/// The time between repairs of a member's record. A newcomer waits 200 ms for a damaged one.
const REPAIR_INTERVAL: Duration = Duration::from_millis(125);

/// A member's account on one device. Sizes are in bytes. Threads may share it.
///
/// ```
/// use kvtide_memory::ledger::{Account, Quota};
///
/// # let parent = tempfile::tempdir()?;
/// # let folder = parent.path().join("ledger");
/// let join = |name| Account::join(&folder, "cpu", "default", name, Some(16), None);
/// let (chat, code) = (join("chat")?, join("code")?);
/// chat.set_quota(Quota { min: 5, ..Quota::default() })?;
/// assert_eq!(code.max_charge(), 11); // A minimum counts even while it is not mapped.
///
/// chat.close();
/// assert!(code.charge(16));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Account(Arc<Mutex<State>>);

/// What the ledger allows a member now. Sizes are in bytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Allowance {
    /// The member's fair share, for which its neighbours must make room. While a record is
    /// unreadable, it is what the member has mapped already.
    pub target: u64,
    /// The memory that is nobody's share, which the member may map on top of its target.
    pub spare: u64,
    /// The largest charge that would succeed.
    pub max_charge: u64,
    /// The share that the member would get if its requests needed all the memory there is. While it
    /// cannot charge at all, it is what the member has mapped already.
    pub reach: u64,
    /// The long requests that the member's engine may start.
    pub turn: Turn,
    /// Whether a neighbour owns the device lock and wants all mappings to stay as they are.
    pub is_frozen: bool,
    /// The reason, if any, why a neighbour asks the member's engine to sleep.
    pub sleep_request: Option<SleepRequest>,
    /// The operator's limit on the member.
    pub limit: u64,
    /// The budget in force for the member's pool.
    pub budget: u64,
}

impl Account {
    /// Joins the ledger in `folder`, as `name-2` and so on if `name` is taken on the device.
    ///
    /// Accounts with the same `engine_id` share their name and their ownership of the device lock.
    pub fn join(
        folder: &Path,
        device: &str,
        pool: &str,
        name: &str,
        budget: Option<u64>,
        engine_id: Option<u64>,
    ) -> Result<Self, Error> {
        let name = names::checked("engine", &names::shortened(name))?;
        let own = Record {
            device: names::checked("device", device)?,
            pool: names::checked("pool", pool)?,
            engine_id: engine_id.map(|id| format!("{id:x}")).unwrap_or_default(),
            pid: std::process::id().into(),
            pid_namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |file| file.ino()),
            budget: UNLIMITED,
            limit: UNLIMITED,
            ..Record::default()
        };
        let handle = LedgerHandle::join(folder, &own).map_err(Error::folder(folder))?;
        // An operator's budget replaces this one, so it is not published until `settle` has looked.
        let budget = budget.unwrap_or(UNLIMITED);
        let state = State::settle(handle, Record { budget, ..own }, name)?;
        Ok(Self(Arc::new(Mutex::new(state))))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns the engine's name, with its suffix if it got one.
    pub fn name(&self) -> String {
        self.state().own.name.clone()
    }

    /// Returns the bytes that are charged and not credited.
    pub fn mapped(&self) -> u64 {
        self.state().own.mapped
    }

    /// Returns the id that names the member's files.
    pub fn id(&self) -> String {
        self.state().handle.id().to_string()
    }

    /// Sets the quota of a member that never lends it, or keeps the old one if it would not fit.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        self.set_lendable_quota(quota, Loan::default()).map(drop)
    }

    /// Charges `bytes` before they are mapped. Returns false unless they are certain to fit.
    pub fn charge(&self, bytes: u64) -> bool {
        let mut state = self.state();
        let Some(raised) = state.own.mapped.checked_add(bytes) else {
            return false;
        };
        let fits = |records: &[Record]| max_mapped(records).is_some_and(|bound| raised <= bound);
        // A charge that is unlikely to fit is never published. If the process were stopped with it
        // pending, it would block its neighbours' charges. This first check needs no fresh records.
        if !fits(&state.records()) {
            let records = state.latest_snapshot();
            if !fits(&records) {
                state.nudge_neighbours(&records, &targets(&records));
                return false;
            }
        }
        state.own.pending = bytes;
        let is_granted = state.snapshot().is_ok_and(|records| fits(&records));
        state.own.pending = 0;
        if is_granted {
            state.own.mapped = raised;
        }
        state.publish();
        is_granted
    }

    /// Credits `bytes` after they are unmapped, so that a neighbour can charge them.
    pub fn credit(&self, bytes: u64) -> Result<(), Error> {
        let mut state = self.state();
        let mapped = state.own.mapped;
        state.own.mapped = mapped.checked_sub(bytes).ok_or_else(|| {
            Error::InvalidArgument(format!("cannot credit {bytes} bytes: {mapped} are charged"))
        })?;
        state.publish();
        Ok(())
    }

    /// Publishes the usage, and returns the allowance from one reading of the ledger. An engine
    /// must then go on polling, at least once a second, or it counts as stalled.
    pub fn poll(&self, usage: Usage) -> Allowance {
        self.poll_with(usage, Claims::default())
    }

    /// Polls for an engine that has long requests.
    ///
    /// ```
    /// use kvtide_memory::ledger::{Account, Claim, Claims, Usage};
    ///
    /// # let parent = tempfile::tempdir()?;
    /// # let folder = parent.path().join("ledger");
    /// let join = |name| Account::join(&folder, "cpu", "default", name, Some(16), None);
    /// let (chat, code) = (join("chat")?, join("code")?);
    /// let claim = |ticket, size| Claims { alone: vec![Claim { ticket, size }], running: None };
    /// assert_eq!(chat.poll_with(Usage::default(), claim(1, 12)).turn.granted, 12);
    /// assert_eq!(code.poll_with(Usage::default(), claim(2, 10)).turn.granted, 0);
    ///
    /// chat.poll(Usage::default());
    /// assert_eq!(code.target(), 10);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn poll_with(&self, usage: Usage, mut claims: Claims) -> Allowance {
        let mut state = self.state();
        claims.alone.truncate(MAX_CLAIMS);
        state.own.claims = claims;
        if state.own.usage.is_busy && !usage.is_busy {
            state.own.idle_since = sys::now();
        }
        state.own.usage = usage;
        state.note_poll();
        let allowance = allowance(&mut state);
        state.take_name_back();
        allowance
    }

    /// Returns [`Allowance::target`].
    pub fn target(&self) -> u64 {
        allowance(&mut self.state()).target
    }

    /// Returns [`Allowance::max_charge`].
    pub fn max_charge(&self) -> u64 {
        allowance(&mut self.state()).max_charge
    }

    /// Returns [`Allowance::is_frozen`].
    pub fn is_frozen(&self) -> bool {
        allowance(&mut self.state()).is_frozen
    }

    /// Starts a thread that writes the member's record again whenever it is damaged, even while
    /// the engine is in a long step. The thread ends with the account.
    pub fn keep_repaired(&self) -> std::io::Result<()> {
        self.repeat("kvtide-repair", REPAIR_INTERVAL, |state| {
            if let Start::Loading { renewed_at } = &mut state.own.start {
                *renewed_at = sys::now();
            }
            let _ = state.handle.repair(&state.own);
            state.handle.is_open()
        })
    }

    /// Calls `tick` in a new thread, until it returns false or the account is dropped.
    fn repeat(
        &self,
        name: &str,
        interval: Duration,
        tick: fn(&mut State) -> bool,
    ) -> std::io::Result<()> {
        let shared = Arc::downgrade(&self.0);
        let run = move || {
            thread::sleep(interval);
            while (shared.upgrade()).is_some_and(|state| tick(&mut Self(state).state())) {
                thread::sleep(interval);
            }
        };
        thread::Builder::new()
            .name(name.into())
            .spawn(run)
            .map(drop)
    }

    /// Queues for the device lock, whose owner stops its neighbours from growing.
    ///
    /// The neighbours unmap their caches if `reclaims`, and otherwise freeze their mappings. The
    /// call does not wait, so poll [`Account::owns_lock`]. A second call keeps the place in the
    /// queue.
    ///
    /// ```
    /// # use kvtide_memory::ledger::Account;
    /// # let parent = tempfile::tempdir()?;
    /// # let folder = parent.path().join("ledger");
    /// # let join = |name| Account::join(&folder, "cpu", "default", name, None, None);
    /// let (running, starting) = (join("running")?, join("starting")?);
    /// starting.lock_device(false)?;
    /// assert!(starting.owns_lock() && running.is_frozen());
    /// assert!(!running.charge(1));
    ///
    /// starting.unlock_device();
    /// assert!(running.charge(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn lock_device(&self, reclaims: bool) -> std::io::Result<()> {
        let mut state = self.state();
        if !state.is_renewing {
            // A thread renews the lease, since the owner may spend minutes on its weights.
            self.repeat("kvtide-lock", Duration::from_millis(LEASE_MS / 12), renew)?;
        }
        (state.should_renew, state.is_renewing) = (true, true);
        state.renew_lock(reclaims);
        Ok(())
    }

    /// Queues for the device lock as [`Account::lock_device`] does, but the entry lapses unless
    /// the call is repeated. So the workers of a suspended engine do not keep the lock for it.
    pub fn lease_device(&self) {
        let mut state = self.state();
        state.should_renew = false;
        state.renew_lock(false);
    }

    /// Releases the device lock, or leaves the queue for it.
    pub fn unlock_device(&self) {
        let mut state = self.state();
        state.own.device_lock = None;
        state.publish();
    }

    /// Returns whether a member that has called [`Account::lock_device`] now owns the lock.
    ///
    /// It is false while another engine is ahead in the queue, or a record is unreadable.
    pub fn owns_lock(&self) -> bool {
        self.state()
            .snapshot()
            .is_ok_and(|records| neighbours_lock(&records, sys::now()).is_none())
    }

    /// Returns the smallest capacity that a neighbour gave, if any did.
    pub fn device_capacity(&self) -> Option<u64> {
        let capacity = bounds::capacity(&self.state().latest_snapshot()[1..]);
        (capacity != UNLIMITED).then_some(capacity)
    }

    /// Leaves the ledger, which credits everything. Later charges fail.
    pub fn close(&self) {
        let mut state = self.state();
        state.handle.close();
        state.own.device_lock = None;
        state.neighbours.clear();
    }
}

fn allowance(state: &mut State) -> Allowance {
    let (snapshot, now) = (state.snapshot(), sys::now());
    let is_readable = snapshot.is_ok();
    let (records, own) = (snapshot.unwrap_or_else(|_| state.records()), &state.own);
    let lock = neighbours_lock(&records, now);
    let mut allowance = Allowance {
        target: own.mapped.clamp(own.quota.min, own.effective_max()),
        spare: 0,
        max_charge: 0,
        reach: own.mapped,
        turn: Turn {
            passing: own.mapped,
            ..Turn::default()
        },
        is_frozen: lock.is_some_and(|lock| !lock.reclaims),
        sleep_request: None,
        limit: own.limit,
        budget: bounds::pool_budget(&records, &own.pool),
    };
    if is_readable {
        let (targets, pinned) = (targets(&records), sleep::with_stalled_pinned(&records, now));
        state.nudge_neighbours(&records, &targets);
        allowance.target = targets[0];
        if lock.is_none() {
            let below_max = own.effective_max().saturating_sub(allowance.target);
            allowance.spare = unshared(&records, &targets).min(below_max);
            allowance.reach = reach(&pinned);
        }
        allowance.turn = turn(&pinned);
        allowance.max_charge = max_mapped(&records).unwrap_or(0).saturating_sub(own.mapped);
        allowance.sleep_request = sleep::requests(&records, now)[0];
    }
    allowance
}

/// Returns [`Allowance::turn`] for the first member.
fn turn(records: &[Record]) -> Turn {
    let shares = shares_above(records, Grants::without_running(records).sizes);
    Grants::of_all(records).turn(shares[0])
}

/// Returns [`Allowance::reach`] for the first member.
fn reach(records: &[Record]) -> u64 {
    let mut greedy = records.to_vec();
    for index in (0..records.len()).filter(|&i| are_one_engine(records, 0, i)) {
        greedy[index].usage.needed = UNLIMITED;
    }
    super::fair_shares(&greedy)[0]
}

/// Renews the lease on the device lock, and returns whether to go on doing so.
fn renew(state: &mut State) -> bool {
    let lock = state.own.device_lock.filter(|_| state.should_renew);
    state.is_renewing = lock.is_some();
    lock.map(|lock| state.renew_lock(lock.reclaims)).is_some()
}
