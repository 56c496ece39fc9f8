//! An account's calls to set its quota, lend it and get it back. `sleep.rs` has the rules.
//!
//! A quota is raised as a charge is made: it is published first, and then checked against the
//! records that are read after it. So of two members that race for room, at most one gets it.

use super::account::Account;
use super::error::Error;
use super::record::{Loan, Quota, Record, Start, are_one_engine};
use super::state::{State, targets};
use super::{bounds, sleep, sys};

impl Account {
    /// Sets the quota, and the part of it that is lent during sleep. It fails and changes nothing
    /// if some member could then never have its `min`, or never run its longest request.
    ///
    /// Returns false if the member does not fit beside those that are awake now. It is then
    /// lending, and its engine must go to sleep before it unlocks the device.
    pub fn set_lendable_quota(&self, quota: Quota, loan: Loan) -> Result<bool, Error> {
        let Quota { min, max, .. } = quota;
        if min > max {
            let message = format!("the min of {min} bytes is above the max of {max}");
            return Err(Error::InvalidArgument(message));
        }
        let check =
            |it: &[Record]| sleep::check_turns(it).and_then(|()| bounds::check_minimums(it));
        let mut state = self.state();
        // A quota that cannot fit is never published, since neighbours would evict for it.
        let mut records = state.snapshot_with_retries()?;
        (records[0].quota, records[0].sleep.loan) = (quota, loan);
        records[0].sleep.is_lending = false;
        if loan != Loan::default() && bounds::check_minimums(&records).is_err() {
            records[0].lend();
        }
        check(&records)?;
        let old = (state.own.quota, state.own.sleep);
        (state.own.quota, state.own.sleep) = (records[0].quota, records[0].sleep);
        if let Err(error) = state.snapshot_with_retries().and_then(|it| check(&it)) {
            (state.own.quota, state.own.sleep) = old;
            state.publish();
            return Err(error);
        }
        (state.aside, state.own.start) = (Loan::default(), Start::Unsaid);
        state.publish();
        Ok(!state.own.sleep.is_lending)
    }

    /// Lends what sleep has freed: all of the member's `min`, and `overhead` bytes of its overhead.
    pub fn lend(&self, overhead: u64) {
        let mut state = self.state();
        state.own.recall();
        state.own.sleep.loan.overhead = overhead.min(state.own.quota.overhead);
        state.own.lend();
        state.publish();
    }

    /// Returns whether the member could wake, if the neighbours that allow it went to sleep.
    pub fn can_wake(&self) -> bool {
        let records = self.state().latest_snapshot();
        // Claims end by themselves, so the member keeps its place in the queue while they last.
        sleep::sleepers_for(&records, 0, 0, sys::now()).is_some()
    }

    /// Queues to wake, and returns whether the member has its room back. Poll this until it does,
    /// and then call [`Account::leave_queue`].
    ///
    /// ```
    /// use kvtide_memory::ledger::{Account, Loan, Quota, SleepRequest, Usage};
    ///
    /// # let parent = tempfile::tempdir()?;
    /// # let folder = parent.path().join("ledger");
    /// let join = |name| Account::join(&folder, "cpu", "default", name, Some(16), None);
    /// let (chat, code) = (join("chat")?, join("code")?);
    /// let quota = Quota { min: 10, capacity: 80, ..Quota::default() };
    /// let loan = Loan { min: 10, overhead: 0 };
    /// assert!(chat.set_lendable_quota(quota, loan)?);
    /// assert!(!code.set_lendable_quota(quota, loan)?); // It starts asleep.
    ///
    /// assert!(!code.try_wake(1));
    /// let idle = Usage { may_sleep: true, ..Usage::default() };
    /// assert_eq!(chat.poll(idle).sleep_request, Some(SleepRequest::ForWake));
    /// chat.lend(0);
    /// assert!(code.try_wake(1));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn try_wake(&self, ticket: u64) -> bool {
        let mut state = self.state();
        state.own.sleep.ticket = Some(ticket);
        state.note_poll();
        let mut records = snapshot_if_turn(&mut state);
        if records.is_some() && state.own.sleep.is_lending {
            state.own.recall();
            records = snapshot_if_turn(&mut state);
        }
        // A claim is withdrawn for an earlier ticket, which may need this device and another.
        if records.is_none() && !state.own.sleep.is_lending {
            state.own.lend();
            state.publish();
        }
        let latest = state.records();
        state.nudge_neighbours(&latest, &targets(&latest));
        let most = records.and_then(|it| bounds::max_mapped(&it));
        most.is_some_and(|most| most >= state.own.quota.min)
    }

    /// Leaves the queue to wake. The member keeps the room if `is_waking`, and else lends it again.
    pub fn leave_queue(&self, is_waking: bool) {
        let mut state = self.state();
        state.own.sleep.ticket = None;
        if !is_waking {
            state.own.lend();
        }
        state.publish();
    }

    /// Publishes the time that the latest wake-up took, for `kvtide status`.
    pub fn report_wake(&self, milliseconds: u64) {
        let mut state = self.state();
        state.own.sleep.wake_ms = Some(milliseconds);
        state.publish();
    }

    /// Asks idle neighbours to sleep until a starting member has `bytes`, and returns whether any of
    /// those is awake. They go to sleep only while the member is not in the queue for the device lock.
    pub fn ask_neighbours_to_sleep(&self, bytes: u64) -> bool {
        let mut state = self.state();
        state.own.start = Start::Needs(bytes);
        state.note_poll();
        let records = state.latest_snapshot();
        state.nudge_neighbours(&records, &targets(&records));
        !sleep::sleepers_for_start(&records, 0, sys::now()).is_empty()
    }
}

/// Takes a snapshot, and returns it if the member's engine heads the queue and its `min` fits.
fn snapshot_if_turn(state: &mut State) -> Option<Vec<Record>> {
    let (records, now) = (state.snapshot().ok()?, sys::now());
    let is_head = are_one_engine(&records, sleep::head_of_queue(&records, now)?, 0);
    let ticket = records[0].sleep.ticket?;
    (is_head && sleep::sleepers_for(&records, 0, ticket, now)?.is_empty()).then_some(records)
}
