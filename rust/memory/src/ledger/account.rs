//! One engine's account on one device.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use super::book::Book;
use super::folder::failure;
use super::record::{Hold, Record, Terms, UNLIMITED, Usage};
use super::rules::{self, HOLD_LAPSES_MS};
use super::{Error, fair_shares, names, sys};

/// One engine's account on one device. Sizes are in bytes. Threads may share it.
pub struct Account(Arc<Mutex<State>>);

struct State {
    book: Book,
    /// The truth, of which the file is a copy.
    own: Record,
    /// As they were when they could last be read.
    neighbours: Vec<Record>,
    is_renewing: bool,
}

impl Account {
    /// Joins the ledger in `folder`, as `name-2` and so on if `name` is taken on the device.
    ///
    /// Accounts with one `engine_id` share their name and their turn to hold the device.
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
        let book = Book::join(folder, &own).map_err(failure(folder))?;
        let mut state = State {
            book,
            own,
            neighbours: Vec::new(),
            is_renewing: false,
        };
        // A name is ours once we have published it and then seen nobody else with it.
        loop {
            state.look_patiently()?;
            let strangers = (state.neighbours.iter()).filter(|it| !it.is_sibling_of(&state.own));
            let is_taken = |name: &str| strangers.clone().any(|it| it.name == name);
            if !state.own.name.is_empty() && !is_taken(&state.own.name) {
                return Ok(Self(Arc::new(Mutex::new(state))));
            }
            state.own.name = names::first_free(&name, is_taken);
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The name that it got.
    pub fn name(&self) -> String {
        self.state().own.name.clone()
    }

    /// What it has charged and not credited.
    pub fn mapped(&self) -> u64 {
        self.state().own.mapped
    }

    /// Sets the terms, or keeps the old ones if the floors would not fit.
    pub fn set_terms(&self, terms: Terms) -> Result<(), Error> {
        let Terms { floor, ceiling, .. } = terms;
        if floor > ceiling {
            let message = format!("the floor of {floor} bytes is above the ceiling of {ceiling}");
            return Err(Error::InvalidArgument(message));
        }
        let mut state = self.state();
        // Terms that plainly do not fit are never published: neighbours would drop cache for them.
        let mut engines = state.look_patiently()?;
        engines[0].terms = terms;
        rules::check_floors(&engines)?;
        let old = std::mem::replace(&mut state.own.terms, terms);
        let result = state
            .look_patiently()
            .and_then(|engines| rules::check_floors(&engines));
        if result.is_err() {
            state.own.terms = old;
            state.publish();
        }
        result
    }

    /// Claims `bytes` more, before they are mapped. False if they do not fit, or might not.
    pub fn charge(&self, bytes: u64) -> bool {
        let mut state = self.state();
        let Some(raised) = state.own.mapped.checked_add(bytes) else {
            return false;
        };
        // A hopeless claim is never published, so stopping here cannot crowd a neighbour out.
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

    /// The most that a charge could claim now.
    pub fn room(&self) -> u64 {
        let mut state = self.state();
        let most = state.most_to_map().unwrap_or(0);
        most.saturating_sub(state.own.mapped)
    }

    /// Gives `bytes` back, after they are unmapped.
    pub fn credit(&self, bytes: u64) -> Result<(), Error> {
        let mut state = self.state();
        let mapped = state.own.mapped;
        state.own.mapped = mapped.checked_sub(bytes).ok_or_else(|| {
            Error::InvalidArgument(format!("cannot credit {bytes} bytes: {mapped} are charged"))
        })?;
        state.publish();
        Ok(())
    }

    /// Tells neighbours and operators what it does with its memory.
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

    /// The most that it should have mapped now. Call it often: it also repairs the record.
    pub fn target(&self) -> u64 {
        let mut state = self.state();
        let share = match state.look() {
            Ok(engines) if neighbours_hold(&engines).is_some_and(|hold| hold.reclaims) => {
                fair_shares(&engines)[0].min(state.own.usage.needed)
            }
            Ok(engines) => fair_shares(&engines)[0],
            Err(_) => state.own.mapped,
        };
        share.clamp(state.own.terms.floor, state.own.most())
    }

    /// Stops the neighbours from growing. They keep still, or give their cache back if `reclaims`.
    ///
    /// Calling it again keeps the place in the queue.
    pub fn hold(&self, reclaims: bool) -> std::io::Result<()> {
        let mut state = self.state();
        if !state.is_renewing {
            let shared = Arc::downgrade(&self.0);
            thread::Builder::new()
                .name("kvtide-hold".into())
                .spawn(|| keep_renewing(shared))?;
            state.is_renewing = true;
        }
        state.renew_hold(reclaims);
        Ok(())
    }

    /// Ends the hold, if there is one.
    pub fn release_hold(&self) {
        let mut state = self.state();
        state.own.hold = None;
        state.publish();
    }

    /// Whether a neighbour wants all mappings to stay as they are.
    pub fn is_held(&self) -> bool {
        neighbours_hold(&self.state().last_known()).is_some_and(|hold| !hold.reclaims)
    }

    /// False while an earlier engine holds the device, or might.
    pub fn is_first_to_hold(&self) -> bool {
        self.state()
            .look()
            .is_ok_and(|engines| neighbours_hold(&engines).is_none())
    }

    /// What the neighbours have mapped beyond their needs.
    pub fn neighbours_spare(&self) -> u64 {
        let spare = |it: &Record| it.mapped.saturating_sub(it.usage.needed);
        rules::total(self.state().last_known()[1..].iter().map(spare))
    }

    /// The smallest capacity that a neighbour gave.
    pub fn device_capacity(&self) -> Option<u64> {
        Some(rules::capacity(&self.state().last_known()[1..])).filter(|&it| it != UNLIMITED)
    }

    /// Leaves the ledger, which credits everything. Later charges fail.
    pub fn close(&self) {
        let mut state = self.state();
        state.book.close();
        state.own.hold = None;
        state.neighbours.clear();
    }
}

impl State {
    /// For changes that are safe to lose for a while: the next look tries again.
    fn publish(&mut self) {
        let _ = self.book.publish(&self.own);
    }

    /// Publishes the record, and only then reads the others. Ours comes first in the result.
    fn look(&mut self) -> Result<Vec<Record>, Error> {
        // A limit is lifted by writing so. One whose file is lost stays.
        self.own.limit = self.book.limit().unwrap_or(self.own.limit);
        self.book.repair(&self.own)?;
        self.neighbours = self.book.neighbours()?;
        Ok(self.engines())
    }

    /// Gives running neighbours a fifth of a second to repair their records. For start-up only.
    fn look_patiently(&mut self) -> Result<Vec<Record>, Error> {
        (0..20).fold(self.look(), |result, _| match result {
            Err(Error::Unsure { .. }) => {
                thread::sleep(Duration::from_millis(10));
                self.look()
            }
            settled => settled,
        })
    }

    fn last_known(&mut self) -> Vec<Record> {
        self.look().unwrap_or_else(|_| self.engines())
    }

    fn engines(&self) -> Vec<Record> {
        [&self.own]
            .into_iter()
            .chain(&self.neighbours)
            .cloned()
            .collect()
    }

    fn may_map(&mut self, bytes: u64) -> bool {
        self.most_to_map().is_some_and(|most| bytes <= most)
    }

    /// Nothing while a neighbour holds the device, or is in doubt.
    fn most_to_map(&mut self) -> Option<u64> {
        let engines = self.look().ok()?;
        rules::most_beside_the_rest(&engines).filter(|_| neighbours_hold(&engines).is_none())
    }

    fn renew_hold(&mut self, reclaims: bool) {
        let renewed_at = sys::now();
        // A holder that let its hold lapse goes to the back of the queue.
        let current = self
            .own
            .hold
            .filter(|it| renewed_at - it.renewed_at < HOLD_LAPSES_MS);
        let ticket = current.map(|hold| hold.ticket).unwrap_or_else(|| {
            self.own.hold = Some(Hold {
                ticket: 0,
                renewed_at,
                reclaims,
            });
            let tickets = self
                .last_known()
                .into_iter()
                .filter_map(|it| Some(it.hold?.ticket));
            // The clock keeps the order when a neighbour's ticket cannot be read.
            tickets.fold(renewed_at, u64::max).saturating_add(1)
        });
        self.own.hold = Some(Hold {
            ticket,
            renewed_at,
            reclaims,
        });
        self.publish();
    }
}

/// The hold that is in force, unless it is the first engine's own.
fn neighbours_hold(engines: &[Record]) -> Option<Hold> {
    rules::holder(engines, sys::now())
        .filter(|&index| index != 0 && !engines[index].is_sibling_of(&engines[0]))
        .and_then(|it| engines[it].hold)
}

/// Runs in its own thread, since a holder spends minutes loading weights without calling us.
fn keep_renewing(shared: Weak<Mutex<State>>) {
    loop {
        thread::sleep(Duration::from_millis(HOLD_LAPSES_MS / 12));
        let Some(account) = shared.upgrade().map(Account) else {
            return;
        };
        let mut state = account.state();
        let Some(hold) = state.own.hold else {
            state.is_renewing = false;
            return;
        };
        state.renew_hold(hold.reclaims);
    }
}
