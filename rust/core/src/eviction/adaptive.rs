//! Evicts what is worth least, by what the history has learned.
//!
//! Blocks that became idle together form a *run*, which is evicted from its tail. Runs lie on
//! *shelves*, in order of age. Worth tends to rise with age and then fall, so only each shelf's
//! oldest and youngest run are compared.

use std::collections::{BTreeMap, BTreeSet};

use crate::BlockId;
use crate::history::{Class, History, Worth};
use crate::ring::{Links, Ring};

/// Admissions from one revaluation to the next, once there have been a few hundred.
const REVALUE_EVERY: u64 = 32;
/// Each doubling of a priority's number divides worth by this.
const PRIORITY_FACTOR: f32 = 8.0;

type RunId = u32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shelf {
    /// Not expected to be hit. It goes before all else.
    Doomed,
    /// Worth what the class is, times a power of [`PRIORITY_FACTOR`].
    Valued(Class, i8),
    /// Let go by a request that is still running, and that will shelve it again when it ends.
    Passed,
    /// Its tail is needed by something else, so it waits.
    Parked,
}

impl Shelf {
    /// As in vLLM, a lower number is a higher priority.
    pub fn valued(class: Class, priority: i16) -> Self {
        let level = (i16::BITS - priority.unsigned_abs().leading_zeros()) as i8;
        Self::Valued(class, -level * priority.signum() as i8)
    }
}

#[derive(Clone, Copy)]
struct Run {
    blocks: Ring,
    /// The time at which it became idle. Wraps around after four billion admissions.
    since: u32,
    shelf: Shelf,
    is_parked: bool,
}

pub struct Adaptive {
    links: Links,
    /// By block, while it is idle.
    run_of: Vec<RunId>,
    runs: Vec<Run>,
    vacant: Vec<RunId>,
    shelves: BTreeMap<Shelf, BTreeSet<(u32, RunId)>>,
    /// Where idle blocks go now, and their run there once it has any.
    filling: (Shelf, Option<RunId>),
    /// The run that is worth least, until something changes.
    chosen: Option<RunId>,
    worth: Worth,
    now: u32,
    /// The greatest age that the history remembers. Nothing older has any worth.
    horizon: u32,
}

impl Adaptive {
    pub fn new(num_blocks: usize) -> Self {
        Self {
            links: Links::new(num_blocks),
            run_of: vec![0; num_blocks],
            runs: Vec::new(),
            vacant: Vec::new(),
            shelves: BTreeMap::new(),
            filling: (Shelf::Passed, None),
            chosen: None,
            worth: Worth::default(),
            now: 0,
            horizon: u32::MAX,
        }
    }

    /// A request has been admitted.
    pub fn learn(&mut self, history: &mut History) {
        let now = history.now();
        if now.is_multiple_of((now / 8 + 1).next_power_of_two().min(REVALUE_EVERY)) {
            self.worth = history.worth();
        }
        (self.now, self.horizon) = (now as u32, history.horizon());
        (self.filling.1, self.chosen) = (None, None);
    }

    /// Blocks that become idle from now on start a new run on `shelf`.
    pub fn fill(&mut self, shelf: Shelf) {
        self.filling = (shelf, None);
    }

    pub fn insert(&mut self, block: BlockId) {
        let run = match self.filling {
            (_, Some(run)) => run,
            (shelf, None) => self.open(shelf),
        };
        self.filling.1 = Some(run);
        self.push(run, block);
    }

    pub fn remove(&mut self, block: BlockId) {
        let id = self.run_of[block as usize];
        let run = &mut self.runs[id as usize];
        let is_tail = run.blocks.oldest() == Some(block);
        self.links.remove(&mut run.blocks, block);
        match *run {
            Run { blocks, .. } if blocks == Ring::EMPTY => {
                self.unlist(id);
                self.vacant.push(id);
                self.filling.1.take_if(|filling| *filling == id);
            }
            Run { is_parked, .. } if is_parked && is_tail => {
                self.change(id, |it| it.is_parked = false)
            }
            // A hit has taken its head, and the rest is a branch that the request did not follow.
            Run {
                shelf: Shelf::Valued(class, level),
                ..
            } if !is_tail && class.is_own() => {
                self.change(id, |it| it.shelf = Shelf::Valued(Class::LEFTOVER, level));
            }
            _ => {}
        }
    }

    pub fn demote(&mut self, block: BlockId) {
        if self.runs[self.run_of[block as usize] as usize].shelf != Shelf::Doomed {
            self.remove(block);
            let run = self.open(Shelf::Doomed);
            self.push(run, block);
        }
    }

    /// Sets aside the run that `block` is the tail of, or takes it back.
    pub fn set_parked(&mut self, block: BlockId, is_parked: bool) {
        let id = self.run_of[block as usize];
        let run = &self.runs[id as usize];
        if run.is_parked != is_parked && run.blocks.oldest() == Some(block) {
            self.change(id, |it| it.is_parked = is_parked);
        }
    }

    /// The tail of each parked run, the oldest first.
    pub fn parked(&self) -> impl Iterator<Item = BlockId> {
        let runs = self.shelves.get(&Shelf::Parked).into_iter().flatten();
        runs.filter_map(|&(_, id)| self.runs[id as usize].blocks.oldest())
    }

    pub fn victim(&mut self) -> Option<BlockId> {
        self.chosen = self.chosen.or_else(|| self.choose());
        self.runs[self.chosen? as usize].blocks.oldest()
    }

    pub fn blocks(&self) -> Vec<BlockId> {
        let listed = self.shelves.values().flatten();
        let mut runs: Vec<_> = listed.map(|&(_, id)| (self.rank(id), id)).collect();
        runs.sort_unstable();
        let rings = runs.iter().map(|&(_, id)| self.runs[id as usize].blocks);
        rings.flat_map(|ring| self.links.iter(ring)).collect()
    }

    fn choose(&self) -> Option<RunId> {
        if let Some(doomed) = self.shelves.get(&Shelf::Doomed).and_then(BTreeSet::last) {
            return Some(doomed.1);
        }
        let shelves = self.shelves.range(..Shelf::Parked);
        let ends = shelves
            .flat_map(|(_, runs)| [runs.first(), runs.last()])
            .flatten();
        ends.map(|&(_, id)| id).min_by_key(|&id| self.rank(id))
    }

    /// The lowest goes first. Among equals that is the oldest.
    fn rank(&self, id: RunId) -> (u32, u32) {
        let run = &self.runs[id as usize];
        let age = self.now.wrapping_sub(run.since);
        let worth = match run.place() {
            Shelf::Doomed => return (0, 0),
            Shelf::Parked => f32::INFINITY,
            _ if age > self.horizon => 0.0,
            Shelf::Valued(class, 0) => self.worth.of(class, age),
            Shelf::Valued(class, level) => {
                self.worth.of(class, age) * PRIORITY_FACTOR.powi(level.into())
            }
            Shelf::Passed => self.worth.best(age),
        };
        // Floats that are not negative are in the order of their bits.
        (worth.to_bits(), !age)
    }

    fn open(&mut self, shelf: Shelf) -> RunId {
        let run = Run {
            blocks: Ring::EMPTY,
            since: self.now,
            shelf,
            is_parked: false,
        };
        let id = self.vacant.pop().unwrap_or(self.runs.len() as RunId);
        match self.runs.get_mut(id as usize) {
            Some(vacant) => *vacant = run,
            None => self.runs.push(run),
        }
        self.list(id);
        id
    }

    fn push(&mut self, id: RunId, block: BlockId) {
        self.links.push(&mut self.runs[id as usize].blocks, block);
        self.run_of[block as usize] = id;
    }

    fn change(&mut self, id: RunId, change: impl FnOnce(&mut Run)) {
        self.unlist(id);
        change(&mut self.runs[id as usize]);
        self.list(id);
    }

    fn list(&mut self, id: RunId) {
        let run = self.runs[id as usize];
        (self.shelves.entry(run.place()).or_default()).insert((run.since, id));
        self.chosen = None;
    }

    fn unlist(&mut self, id: RunId) {
        let run = self.runs[id as usize];
        let runs = self
            .shelves
            .get_mut(&run.place())
            .expect("a run is on its shelf");
        runs.remove(&(run.since, id));
        if runs.is_empty() {
            self.shelves.remove(&run.place());
        }
        self.chosen = None;
    }
}

impl Run {
    fn place(&self) -> Shelf {
        if self.is_parked {
            Shelf::Parked
        } else {
            self.shelf
        }
    }
}
