//! An account's calls to make room for memory that is not KV memory: the weights of a starting
//! engine, or the buffers of an update of the weights.
//!
//! The member raises its overhead, which lowers the device's room and so its neighbours' targets.
//! They give up as much cache as that takes, and may use all the rest meanwhile. The room never
//! comes out of a `min`, or out of what requests are using.
//!
//! For example, a neighbour has mapped 50 of a room of 60, and its requests need 20. A member that
//! sets 15 aside lowers that neighbour's target to 45. One that asks for 55 gets 40.

use super::account::Account;
use super::record::{LEASE_MS, Loan, Record, Start, UNLIMITED, are_one_engine};
use super::state::{State, targets};
use super::{bounds, sleep, sys};

impl Account {
    /// Sets up to `bytes` of the device aside, in place of any that were. Returns the bytes that
    /// neighbours have yet to free, so poll it until that is 0. The member's KV memory stays its own.
    ///
    /// ```
    /// use kvtide_memory::ledger::{Account, Quota};
    ///
    /// # let parent = tempfile::tempdir()?;
    /// # let folder = parent.path().join("ledger");
    /// let join = |name| Account::join(&folder, "cpu", "default", name, None, None);
    /// let (running, starting) = (join("running")?, join("starting")?);
    /// running.set_quota(Quota { overhead: 20, capacity: 80, ..Quota::default() })?;
    /// assert!(running.charge(50));
    ///
    /// assert_eq!((starting.set_aside(15), running.target()), (5, 45));
    /// running.credit(5)?;
    /// assert_eq!(starting.set_aside(15), 0);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn set_aside(&self, bytes: u64) -> u64 {
        let mut state = self.state();
        let mut granted = bytes;
        // The second pass sees a neighbour that has taken its room back during the first.
        for _ in 0..2 {
            state.snapshot().ok();
            state.put_aside(Loan::default());
            granted = granted.min(most_aside(&state.records()));
            let unguaranteed = state.own.mapped.saturating_sub(state.own.quota.min);
            state.put_aside(Loan {
                min: if granted > 0 { unguaranteed } else { 0 },
                overhead: granted,
            });
        }
        let (records, now) = (state.latest_snapshot(), sys::now());
        state.nudge_neighbours(&records, &targets(&records));
        let committed = bounds::total(records.iter().map(bounds::committed));
        let excess = committed.saturating_sub(bounds::device_room(&records));
        // A stalled engine may only be in a long step, after which it would give its cache up too.
        let stalled = records[1..].iter().filter(|record| record.is_stalled(now));
        let out_of_reach =
            bounds::total(stalled.map(|record| record.mapped.saturating_sub(kept(record))));
        excess.saturating_add(out_of_reach.min(bytes - granted))
    }

    /// Says that the member is loading its weights, until it sets its quota. Call it with the
    /// device locked, and [`Account::keep_repaired`] before, whose thread renews this.
    pub fn begin_loading(&self) {
        let mut state = self.state();
        state.own.start = Start::Loading {
            renewed_at: sys::now(),
        };
        // A starting member that polls is asking its neighbours to sleep.
        state.own.polled_at = None;
        state.publish();
    }

    /// Returns whether another engine is loading. Two engines cannot measure a device at once.
    pub fn is_neighbour_loading(&self) -> bool {
        let (records, now) = (self.state().latest_snapshot(), sys::now());
        let is_loading = |record: &Record| match record.start {
            Start::Loading { renewed_at } => now.abs_diff(renewed_at) < LEASE_MS,
            _ => false,
        };
        (0..records.len()).any(|i| is_loading(&records[i]) && !are_one_engine(&records, 0, i))
    }

    /// Returns what the other engines have of the device now: their KV memory and their overheads.
    pub fn neighbours_bytes(&self) -> u64 {
        self.sum_over_neighbours(|record| record.mapped.saturating_add(record.quota.overhead))
    }

    /// Returns the part of that which they could give up, by evicting and by going to sleep.
    pub fn neighbours_spare_bytes(&self) -> u64 {
        self.sum_over_neighbours(|record| match record.sleep.loan {
            _ if record.sleep.is_lending => 0,
            loan => record.mapped.saturating_add(loan.overhead),
        })
    }

    fn sum_over_neighbours(&self, size: fn(&Record) -> u64) -> u64 {
        let records = self.state().latest_snapshot();
        let others = (0..records.len()).filter(|&i| !are_one_engine(&records, 0, i));
        bounds::total(others.map(|i| size(&records[i])))
    }
}

impl State {
    /// Replaces what is added to the member's quota.
    fn put_aside(&mut self, aside: Loan) {
        let (quota, old) = (&mut self.own.quota, self.aside);
        quota.min = quota.min.saturating_sub(old.min) + aside.min;
        quota.overhead = quota.overhead.saturating_sub(old.overhead) + aside.overhead;
        self.aside = aside;
    }
}

/// Returns the memory that a neighbour does not give up.
fn kept(record: &Record) -> u64 {
    (record.usage.needed.min(record.mapped)).max(record.quota.min)
}

/// Returns the most that the first member could set aside.
fn most_aside(records: &[Record]) -> u64 {
    let records = sleep::with_stalled_pinned(records, sys::now());
    let taken = (0..records.len()).map(|i| match are_one_engine(&records, 0, i) {
        true => bounds::committed(&records[i]),
        false => kept(&records[i]),
    });
    match bounds::device_room(&records) {
        UNLIMITED => 0,
        room => room.saturating_sub(bounds::total(taken)),
    }
}
