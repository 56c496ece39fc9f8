//! What the store's threads do. All of a store's I/O happens here.

mod reads;
mod writes;

use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::data::Data;
use crate::error::Result;
use crate::faults::Faults;
use crate::files::Files;
use crate::format::Name;
use crate::index::{Refusal, Tables, Usage};
use crate::jobs::{Action, Jobs, Lane, Outcome, Task};
use crate::memory::Blocks;
use crate::staging::Staging;
use writes::Turn;

/// What a store and its threads have in common. A hung thread can keep `files` locked, so the
/// caller's thread never takes that lock.
pub struct Shared {
    pub jobs: Jobs,
    pub faults: Faults,
    pub blocks: Blocks,
    pub write_rate: Option<NonZeroU64>,
    pub files: Mutex<Files>,
    pub write_turn: Mutex<Option<(u64, Refusal)>>,
    pub usage: Mutex<Usage>,
    pub read_bytes: AtomicU64,
    pub written_bytes: AtomicU64,
    pub num_evicted: AtomicU64,
}

impl Shared {
    /// Makes a call in a transaction, and notes the folder's figures after it.
    pub fn visit<T>(&self, call: impl Fn(&mut Tables, &Arc<Data>) -> Result<T>) -> Result<T> {
        let mut files = self.files.lock().unwrap();
        let (result, usage, num_evicted) = files.visit(&self.faults, |tables, data| {
            Ok((call(tables, data)?, tables.usage()?, tables.num_evicted))
        })?;
        *self.usage.lock().unwrap() = usage;
        self.num_evicted.fetch_add(num_evicted, Relaxed);
        Ok(result)
    }
}

pub struct Worker {
    shared: Arc<Shared>,
    staging: Staging,
}

impl Worker {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            staging: Staging::default(),
        }
    }

    pub fn run(mut self, lane: Lane) {
        let shared = self.shared.clone();
        loop {
            let turn = (lane == Lane::Writes).then(|| shared.write_turn.lock().unwrap());
            let Some(task) = shared.jobs.take_task(lane) else {
                return;
            };
            let outcomes = self.perform(&task, turn).unwrap_or_else(|fault| {
                shared.faults.report(&fault);
                vec![Outcome::Failed; task.keys.len()]
            });
            shared.jobs.finish(task, &outcomes);
        }
    }

    fn perform(&mut self, task: &Task, turn: Option<Turn>) -> Result<Vec<Outcome>> {
        let work = &task.work;
        let names = || -> Vec<Name> {
            let keys = work.keys[task.keys.clone()].iter();
            keys.map(|key| Name::of_block(&work.identity, key))
                .collect()
        };
        match &work.action {
            Action::Lookup => self.look_up(&names(), |_| f64::NEG_INFINITY),
            Action::RaiseValues => self.look_up(&names(), |at| work.values[task.keys.start + at]),
            Action::Read => self.read_blocks(task, &names()),
            Action::Write => self.write_blocks(task, &names(), turn.expect("its lane has turns")),
            Action::WriteRecord { name, contents } => {
                self.write_record(Name::of_record(name), contents)
            }
        }
    }

    /// Finds blobs, and raises the value of each to at least what `value` gives for its position.
    fn look_up(&self, names: &[Name], value: impl Fn(usize) -> f64) -> Result<Vec<Outcome>> {
        self.shared.visit(|tables, _| {
            let outcome = |(at, name): (usize, &Name)| {
                let is_there = tables.raise_value(name.short(), value(at))?;
                Ok(if is_there {
                    Outcome::Done
                } else {
                    Outcome::Missing
                })
            };
            names.iter().enumerate().map(outcome).collect()
        })
    }
}

fn length_of(segments: &[impl AsRef<[u8]>]) -> u64 {
    segments
        .iter()
        .map(|segment| segment.as_ref().len() as u64)
        .sum()
}
