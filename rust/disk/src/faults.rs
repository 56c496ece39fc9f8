//! The lines for the log. A broken disk fails every job, so each kind of fault gets only one.

use std::collections::HashMap;
use std::mem::{self, Discriminant};
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::error::Error;

/// A kind of fault is logged again only after it has been absent for this long.
const QUIET: Duration = Duration::from_secs(600);

pub struct Faults {
    path: PathBuf,
    log: Mutex<Log>,
}

#[derive(Default)]
struct Log {
    last_seen: HashMap<Discriminant<Error>, Instant>,
    lines: Vec<String>,
    count: u64,
}

impl Faults {
    pub fn new(path: PathBuf) -> Self {
        let log = Mutex::default();
        Self { path, log }
    }

    pub fn report(&self, fault: &Error) {
        let mut log = self.log.lock().unwrap();
        log.count += 1;
        let last_seen = log
            .last_seen
            .insert(mem::discriminant(fault), Instant::now());
        if last_seen.is_none_or(|time| time.elapsed() > QUIET) {
            let line = format!(
                "kvtide's disk tier in {:?} {fault}. That costs hits.",
                self.path
            );
            log.lines.push(line);
        }
    }

    /// Logs a change that is no fault, but that the other users of the folder will feel.
    pub fn report_resize(&self, old: u64, new: u64) {
        self.log.lock().unwrap().lines.push(format!(
            "kvtide's disk tier in {:?} had a size of {old} bytes, and now has {new} for every \
             engine that uses it.",
            self.path
        ));
    }

    pub fn take_lines(&self) -> Vec<String> {
        mem::take(&mut self.log.lock().unwrap().lines)
    }

    pub fn count(&self) -> u64 {
        self.log.lock().unwrap().count
    }
}
