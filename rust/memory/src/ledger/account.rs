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
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use super::device_lock::{LEASE_MS, neighbours_lock};
use super::error::Error;
use super::fair_share::fair_shares;
use super::handle::LedgerHandle;
use super::record::{DeviceLock, Quota, Record, UNLIMITED, Usage};
use super::{bounds, names, sys};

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

struct State {
    handle: LedgerHandle,
    /// The member's own record. Its file is only a copy, which can be written again.
    own: Record,
    /// The neighbours' records, from the last time that all could be read.
    neighbours: Vec<Record>,
    /// Whether the thread that renews the device lock is running.
    is_renewing: bool,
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
            pid_namespace: std::fs::metadata("/proc/self/ns/pid").map_or(0, |it| it.ino()),
            budget: budget.unwrap_or(UNLIMITED),
            limit: UNLIMITED,
            ..Record::default()
        };
        let handle = LedgerHandle::join(folder, &own).map_err(Error::folder(folder))?;
        let mut state = State {
            handle,
            own,
            neighbours: Vec::new(),
            is_renewing: false,
        };
        // A name is settled once it has been published and no other engine is then seen with it.
        loop {
            state.snapshot_with_retries()?;
            let other_engines =
                (state.neighbours.iter()).filter(|it| !it.is_sibling_of(&state.own));
            let is_taken = |name: &str| other_engines.clone().any(|it| it.name == name);
            if !state.own.name.is_empty() && !is_taken(&state.own.name) {
                return Ok(Self(Arc::new(Mutex::new(state))));
            }
            state.own.name = names::first_free(&name, is_taken);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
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

    /// Sets the quota, or keeps the old one if the minimums would not fit.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        let Quota { min, max, .. } = quota;
        if min > max {
            let message = format!("the min of {min} bytes is above the max of {max}");
            return Err(Error::InvalidArgument(message));
        }
        let mut state = self.state();
        // A quota that cannot fit is never published, since neighbours would evict for it.
        let mut records = state.snapshot_with_retries()?;
        records[0].quota = quota;
        bounds::check_minimums(&records)?;
        let old = std::mem::replace(&mut state.own.quota, quota);
        let result = state
            .snapshot_with_retries()
            .and_then(|records| bounds::check_minimums(&records));
        if result.is_err() {
            state.own.quota = old;
            state.publish();
        }
        result
    }

    /// Charges `bytes` before they are mapped. Returns false unless they are certain to fit.
    pub fn charge(&self, bytes: u64) -> bool {
        let mut state = self.state();
        let Some(raised) = state.own.mapped.checked_add(bytes) else {
            return false;
        };
        // A charge that cannot fit is never published. If the process were stopped with it pending,
        // it would block its neighbours' charges.
        if !state.may_map(raised) {
            return false;
        }
        state.own.pending = bytes;
        let is_granted = state.may_map(raised);
        state.own.pending = 0;
        if is_granted {
            state.own.mapped = raised;
        }
        state.publish();
        is_granted
    }

    /// Returns the largest charge that would succeed now.
    pub fn max_charge(&self) -> u64 {
        let mut state = self.state();
        let bound = state.max_mapped().unwrap_or(0);
        bound.saturating_sub(state.own.mapped)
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

    /// Publishes the member's usage, from which the fair shares are computed.
    pub fn report(&self, usage: Usage) {
        let mut state = self.state();
        if state.own.usage != usage {
            if state.own.usage.is_busy && !usage.is_busy {
                state.own.idle_since = sys::now();
            }
            state.own.usage = usage;
            state.publish();
        }
    }

    /// Returns the most that the member should have mapped now, which is normally its fair share.
    ///
    /// The target leaves out the cache while a neighbour's device lock reclaims it. It is what is
    /// mapped already while a record is unreadable. Call this often, since it also repairs the
    /// member's own record.
    pub fn target(&self) -> u64 {
        let mut state = self.state();
        let share = match state.snapshot() {
            Ok(records)
                if neighbours_lock(&records, sys::now()).is_some_and(|lock| lock.reclaims) =>
            {
                fair_shares(&records)[0].min(state.own.usage.needed)
            }
            Ok(records) => fair_shares(&records)[0],
            Err(_) => state.own.mapped,
        };
        share.clamp(state.own.quota.min, state.own.effective_max())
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
            let shared = Arc::downgrade(&self.0);
            thread::Builder::new()
                .name("kvtide-lock".into())
                .spawn(|| keep_renewing(shared))?;
            state.is_renewing = true;
        }
        state.renew_lock(reclaims);
        Ok(())
    }

    /// Releases the device lock, or leaves the queue for it.
    pub fn unlock_device(&self) {
        let mut state = self.state();
        state.own.device_lock = None;
        state.publish();
    }

    /// Returns whether a neighbour owns the device lock and wants all mappings to stay as they are.
    pub fn is_frozen(&self) -> bool {
        let records = self.state().latest_snapshot();
        neighbours_lock(&records, sys::now()).is_some_and(|lock| !lock.reclaims)
    }

    /// Returns whether a member that has called [`Account::lock_device`] now owns the lock.
    ///
    /// It is false while another engine is ahead in the queue, or a record is unreadable.
    pub fn owns_lock(&self) -> bool {
        self.state()
            .snapshot()
            .is_ok_and(|records| neighbours_lock(&records, sys::now()).is_none())
    }

    /// Returns the bytes that the neighbours have mapped beyond their needs.
    pub fn reclaimable(&self) -> u64 {
        let beyond_needs = |it: &Record| it.mapped.saturating_sub(it.usage.needed);
        bounds::total(self.state().latest_snapshot()[1..].iter().map(beyond_needs))
    }

    /// Returns the smallest capacity that a neighbour gave, if any did.
    pub fn device_capacity(&self) -> Option<u64> {
        Some(bounds::capacity(&self.state().latest_snapshot()[1..])).filter(|&it| it != UNLIMITED)
    }

    /// Leaves the ledger, which credits everything. Later charges fail.
    pub fn close(&self) {
        let mut state = self.state();
        state.handle.close();
        state.own.device_lock = None;
        state.neighbours.clear();
    }
}

impl State {
    /// Publishes a change that is safe to lose for a while. The next snapshot retries a failure.
    fn publish(&mut self) {
        let _ = self.handle.publish(&self.own);
    }

    /// Publishes the member's record, and only then reads the others. Its own is first in the
    /// result.
    fn snapshot(&mut self) -> Result<Vec<Record>, Error> {
        // A limit stays if its file is lost. To lift one, the operator writes `UNLIMITED`.
        self.own.limit = self.handle.limit().unwrap_or(self.own.limit);
        self.handle.repair(&self.own)?;
        self.neighbours = self.handle.neighbours()?;
        Ok(self.records())
    }

    /// Takes a snapshot, but gives neighbours 200 ms to repair their records. It sleeps, so it is
    /// for start-up only.
    fn snapshot_with_retries(&mut self) -> Result<Vec<Record>, Error> {
        (0..20).fold(self.snapshot(), |result, _| match result {
            Err(Error::UnreadableRecord { .. }) => {
                thread::sleep(Duration::from_millis(10));
                self.snapshot()
            }
            result => result,
        })
    }

    /// Takes a snapshot, or falls back on the last records that could be read.
    fn latest_snapshot(&mut self) -> Vec<Record> {
        self.snapshot().unwrap_or_else(|_| self.records())
    }

    fn records(&self) -> Vec<Record> {
        [&self.own]
            .into_iter()
            .chain(&self.neighbours)
            .cloned()
            .collect()
    }

    fn may_map(&mut self, bytes: u64) -> bool {
        self.max_mapped().is_some_and(|bound| bytes <= bound)
    }

    /// Returns the most that the member may have mapped, or `None` if it may not charge at all.
    fn max_mapped(&mut self) -> Option<u64> {
        let records = self.snapshot().ok()?;
        bounds::max_mapped(&records).filter(|_| neighbours_lock(&records, sys::now()).is_none())
    }

    /// Renews the lease on the device lock, and first draws a ticket if there is no valid one.
    fn renew_lock(&mut self, reclaims: bool) {
        let renewed_at = sys::now();
        // A member whose lease has expired goes to the back of the queue.
        let current = self
            .own
            .device_lock
            .filter(|it| renewed_at - it.renewed_at < LEASE_MS);
        let ticket = current.map(|lock| lock.ticket).unwrap_or_else(|| {
            self.own.device_lock = Some(DeviceLock {
                ticket: 0,
                renewed_at,
                reclaims,
            });
            let tickets = self
                .latest_snapshot()
                .into_iter()
                .filter_map(|it| Some(it.device_lock?.ticket));
            // The clock keeps the order when a neighbour's ticket cannot be read.
            tickets.fold(renewed_at, u64::max).saturating_add(1)
        });
        self.own.device_lock = Some(DeviceLock {
            ticket,
            renewed_at,
            reclaims,
        });
        self.publish();
    }
}

/// Renews the lease until the device is unlocked or the account is dropped.
///
/// It runs in its own thread, since the owner spends minutes loading weights and makes no call.
fn keep_renewing(shared: Weak<Mutex<State>>) {
    loop {
        thread::sleep(Duration::from_millis(LEASE_MS / 12));
        let Some(account) = shared.upgrade().map(Account) else {
            return;
        };
        let mut state = account.state();
        let Some(lock) = state.own.device_lock else {
            state.is_renewing = false;
            return;
        };
        state.renew_lock(lock.reclaims);
    }
}
