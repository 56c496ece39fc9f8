//! A write reserves a place, fills it under no lock, and only then publishes its blob.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, MutexGuard};

use super::{Worker, length_of};
use crate::data::Data;
use crate::error::Result;
use crate::format::{Name, Place, padded};
use crate::index::{Answer, Blob, Refusal, Wish};
use crate::jobs::{Outcome, Task};
use crate::staging::can_go_straight;

/// A writer's turn to take a task and reserve its room, so that a prefix's head is served before its
/// tail. It holds the last job that was refused, whose later blocks would be of no use.
pub type Turn<'a> = MutexGuard<'a, Option<(u64, Refusal)>>;

impl Worker {
    pub(super) fn write_blocks(
        &mut self,
        task: &Task,
        names: &[Name],
        mut turn: Turn,
    ) -> Result<Vec<Outcome>> {
        let shared = self.shared.clone();
        let length = shared.blocks.block_bytes();
        let values = &task.work.values[task.keys.clone()];
        let wish = |(&name, &value)| Wish {
            name,
            length,
            value,
        };
        let wishes: Vec<_> = names.iter().zip(values).map(wish).collect();
        let earlier = turn.filter(|&(job, _)| job == task.job);
        let (answers, data) = self.reserve(&wishes, earlier.map(|(_, refusal)| refusal))?;
        for answer in &answers {
            if let Answer::Refused(refusal) = answer {
                *turn = Some((task.job, *refusal));
            }
        }
        drop(turn);
        let write = |(key, (name, answer)): (usize, (&Name, &Answer))| {
            let place = answer.place()?;
            let lease = shared.jobs.lease(task, key)?;
            self.write(&data, name, place, &shared.blocks.source(&lease))
        };
        let blobs: Vec<_> = task
            .keys
            .clone()
            .zip(names.iter().zip(&answers))
            .map(write)
            .collect();
        self.publish(&wishes, &answers, &blobs)
    }

    pub(super) fn write_record(&mut self, name: Name, contents: &[u8]) -> Result<Vec<Outcome>> {
        let wishes = [Wish {
            name,
            length: contents.len() as u64,
            value: f64::INFINITY,
        }];
        let (answers, data) = self.reserve(&wishes, None)?;
        let blob = answers[0]
            .place()
            .and_then(|place| self.write(&data, &name, place, &[contents]));
        self.publish(&wishes, &answers, &[blob])
    }

    fn reserve(
        &self,
        wishes: &[Wish],
        refusal: Option<Refusal>,
    ) -> Result<(Vec<Answer>, Arc<Data>)> {
        let shared = &self.shared;
        shared.visit(|tables, data| {
            let answers =
                tables.reserve(wishes, refusal, shared.write_rate, data, &shared.faults)?;
            Ok((answers, data.clone()))
        })
    }

    /// Publishes the blobs that were written, and frees the places of those that were not.
    fn publish(
        &self,
        wishes: &[Wish],
        answers: &[Answer],
        blobs: &[Option<Blob>],
    ) -> Result<Vec<Outcome>> {
        self.shared.visit(|tables, _| {
            let outcome = |((wish, answer), blob): ((&Wish, &Answer), &Option<Blob>)| {
                Ok(match answer {
                    Answer::Present => Outcome::Present,
                    Answer::Refused(Refusal::Declined) => Outcome::Declined,
                    Answer::Refused(Refusal::Throttled) => Outcome::Throttled,
                    Answer::Reserved(reservation) => {
                        match tables.redeem(reservation, wish, blob.as_ref())? {
                            true => Outcome::Done,
                            false => Outcome::Failed,
                        }
                    }
                })
            };
            wishes.iter().zip(answers).zip(blobs).map(outcome).collect()
        })
    }

    /// Writes the segments to a place. Returns the blob that they make, unless that failed.
    fn write(
        &mut self,
        data: &Data,
        name: &Name,
        place: &Place,
        segments: &[&[u8]],
    ) -> Option<Blob> {
        let length = length_of(segments);
        let written = if can_go_straight(segments) {
            let checksum = name.checksum(segments);
            data.write(place, segments).map(|()| checksum)
        } else {
            self.staging.get(padded(length)).and_then(|pages| {
                let mut rest = &mut *pages;
                for segment in segments {
                    let part = rest.split_off_mut(..segment.len()).expect("it is as long");
                    part.copy_from_slice(segment);
                }
                rest.fill(0);
                let checksum = name.checksum(&[&pages[..length as usize]]);
                data.write(place, &[pages]).map(|()| checksum)
            })
        };
        let checksum = written
            .map_err(|fault| self.shared.faults.report(&fault))
            .ok()?;
        self.shared.written_bytes.fetch_add(length, Relaxed);
        Some(Blob {
            length,
            checksum,
            place: place.clone(),
        })
    }
}
