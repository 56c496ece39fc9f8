//! An engine that makes the cache's calls in any order, on any layout and with either policy.
//!
//! No call may panic, give a step a wrong or unmapped block, allocate a pinned one, or leave the
//! cache at odds with itself. In the end no block is in use. The fuzzer runs this engine too, which
//! is why calls and layouts are made from bytes.

use std::collections::{BTreeMap, BTreeSet};

use kvtide_core::{
    AllocRequest, BlockHash, BlockId, Cache, Command, DeferredFree, Ending, Error, Eviction, Group,
    Hint, LayerKind, Layout, LoadStatus, LookupCursor, Movable, NULL_BLOCK, Prompt, Result,
    Settings, StateRetention, Step, StepId, Tier, Transfer, Weights, Window,
};

use crate::device::{Device, Text, View};

const HASH_SIZE: usize = 2;
const LONGEST: usize = HASH_SIZE * size_of::<BlockHash>();
const NUM_NAMES: u8 = 6;

#[derive(Debug, Clone, Copy)]
enum Operation {
    /// Brings a request, or admits it, or runs its next step, whichever is due.
    Run,
    Enqueue,
    Confirm,
    Preempt,
    Finish,
    FinishFree,
    NextStep,
    Ack,
    Expire,
    Evict,
    Pin,
    Unpin,
    Reset,
    /// Invalidates or keeps the model's blocks, whatever is running.
    ChangeWeights,
    Grow,
    Shrink,
    Trim,
    Complete,
    /// Ends one of the host tier's transfers, in any order.
    FinishTransfer,
    Stall,
    Sleep,
}

/// An operation, the request that it is for, and two numbers for it to use.
#[derive(Debug, Clone, Copy)]
pub struct Call(Operation, u8, u8, u8);

impl Call {
    pub fn from_bytes([operation, name, first, second]: [u8; 4]) -> Self {
        use Operation::*;
        let common = [
            Run,
            Run,
            Run,
            Run,
            Confirm,
            Finish,
            FinishFree,
            NextStep,
            Ack,
            FinishTransfer,
        ];
        let rare = [
            Enqueue,
            Preempt,
            Expire,
            Evict,
            Pin,
            Unpin,
            Reset,
            Grow,
            Shrink,
            Trim,
            Complete,
            Stall,
            Sleep,
            ChangeWeights,
        ];
        let operation = match operation {
            ..192 => pick(&common, operation),
            _ => pick(&rare, operation),
        };
        Self(operation, name % NUM_NAMES, first, second)
    }
}

struct Request {
    text: Text,
    prompt: Prompt,
    length: usize,
    num_computed: usize,
    num_confirmed: usize,
    /// The column in which the worker has left each group's running state.
    state_columns: BTreeMap<usize, usize>,
    cursor: LookupCursor,
}

impl Request {
    fn new(length: usize, fork: u8) -> Self {
        Self {
            text: Text {
                fork_position: HASH_SIZE * usize::from(fork % 32),
                branch: fork / 64,
            },
            prompt: Prompt {
                num_tokens: length,
                ..Prompt::default()
            },
            length,
            num_computed: 0,
            num_confirmed: 0,
            state_columns: BTreeMap::new(),
            cursor: LookupCursor::default(),
        }
    }

    /// Each hash spells out its prefix.
    fn chain(&self) -> Vec<BlockHash> {
        let mut hash = BlockHash::default();
        let hashes = (0..self.length / HASH_SIZE).map(|depth| {
            let is_fork = depth * HASH_SIZE == self.text.fork_position;
            hash[depth] = 1 + u8::from(is_fork) * self.text.branch;
            hash
        });
        hashes.collect()
    }

    /// A chunk of at most `num_offered` tokens, as the split would have it.
    fn chunk(&self, cache: &Cache, start: usize, num_offered: usize) -> Option<Step> {
        let mut step = Step::prefill(start, self.length);
        step.num_confirmed = self.num_confirmed.min(start);
        step.end = self.length.min(start + num_offered);
        step.end = start + cache.split(&step, &self.prompt, LONGEST);
        step.num_slots = step.end;
        (step.end > start).then_some(step)
    }
}

pub struct Engine {
    cache: Cache,
    device: Device,
    settings: Settings,
    eviction: Eviction,
    extent_size: usize,
    max_drafts: usize,
    requests: BTreeMap<String, Request>,
    deferred: Vec<DeferredFree>,
    unacked: Vec<StepId>,
    commands: Vec<Command>,
    pinned: Vec<usize>,
    transfers: Vec<Transfer>,
    now: f64,
    /// The notable things that have happened.
    seen: BTreeSet<&'static str>,
}

impl Engine {
    /// Returns `None` if the bytes make a layout that the cache refuses.
    pub fn new(bytes: [u8; 16]) -> Option<Self> {
        let flag = |bit: u8| bytes[0] >> bit & 1 == 1;
        let eviction = pick(&[Eviction::Lru, Eviction::Adaptive], bytes[1]);
        let (extent_size, max_drafts) = (pick(&[0, 0, 3, 8], bytes[2]), pick(&[0, 1], bytes[3]));
        let groups = bytes[7..].chunks(3).take(pick(&[1, 2, 2, 3], bytes[4]));
        let groups = groups.map(|it| group([it[0], it[1], it[2]], max_drafts));
        let retentions = [
            StateRetention::All,
            StateRetention::ReplayBoundaries,
            StateRetention::Every(8),
            StateRetention::AsRoomAllows,
        ];
        let settings = Settings {
            partial_hash_hits: flag(0),
            shared_prefix_checkpoint: flag(1),
            detached_checkpoints: flag(2),
            max_steps_in_flight: 1 + usize::from(flag(3)),
            retention: pick(&retentions, bytes[5]),
            ..Settings::new(HASH_SIZE)
        };
        let num_blocks = 2 + usize::from(bytes[6] / 2);
        let layout = Layout::new(num_blocks, groups.collect(), settings).ok()?;
        let layout = layout
            .with_tier(Tier::Host, pick(&[0, 0, 5, 60], bytes[0] >> 5))
            .unwrap();
        let (mut cache, mut device) = (
            Cache::with_history(layout, eviction),
            Device::new(num_blocks),
        );
        if flag(4) {
            cache.connector().enable().unwrap();
        }
        if extent_size > 0 {
            cache.elastic().enable(extent_size).unwrap();
            let movable = [Movable::Nothing, Movable::Cached, Movable::All];
            cache.elastic().set_movable(pick(&movable, bytes[2] / 4));
            device.set_mapped(extent_size.min(num_blocks)..num_blocks, false);
        }
        Some(Self {
            cache,
            device,
            settings,
            eviction,
            extent_size,
            max_drafts,
            requests: BTreeMap::new(),
            deferred: Vec::new(),
            unacked: Vec::new(),
            commands: Vec::new(),
            pinned: Vec::new(),
            transfers: Vec::new(),
            now: 0.0,
            seen: BTreeSet::new(),
        })
    }

    pub fn call(&mut self, call: Call) {
        let outcome = self.try_call(call);
        let is_fault = matches!(outcome, Err(Error::PrefixNotCached { .. }));
        assert!(!is_fault, "a hit that was just looked up: {outcome:?}");
        assert_eq!(self.cache.check_integrity(), Ok(()));
    }

    /// Frees everything, and returns the notable things that have happened.
    pub fn shut_down(mut self) -> BTreeSet<&'static str> {
        while !self.transfers.is_empty() {
            self.finish_transfer(0);
        }
        let cache = &mut self.cache;
        if cache.num_evicted() > 0 {
            self.seen.insert(match self.eviction {
                Eviction::Lru => "LRU eviction",
                Eviction::Adaptive => "adaptive eviction",
            });
        }
        for name in self.requests.keys() {
            match cache.contains(name) {
                true => cache.free(name).unwrap(),
                false => cache.dequeue(name),
            }
        }
        (self.deferred.into_iter()).for_each(|it| cache.finish_free(it));
        cache.connector().unpin(&self.pinned).unwrap();
        assert_eq!((cache.usage().in_use, cache.check_integrity()), (0, Ok(())));
        cache.reset().unwrap();
        assert_eq!(
            (cache.usage().evictable, cache.check_integrity()),
            (0, Ok(()))
        );
        let on_host = cache.tiers().map(|it| it.stats(Tier::Host).usage);
        assert!(on_host.is_none_or(|it| it.in_use + it.evictable == 0));
        self.seen
    }

    fn try_call(&mut self, Call(operation, name, number, other): Call) -> Result<()> {
        let (name, number) = (name.to_string(), usize::from(number));
        let (cache, is_elastic) = (&mut self.cache, self.extent_size > 0);
        match (
            operation,
            self.requests.get_mut(&name),
            cache.contains(&name),
        ) {
            (Operation::Run, None, _) => {
                (self.requests).insert(name, Request::new(1 + number % LONGEST, other));
            }
            (Operation::Run, Some(_), false) => self.admit(&name, number, other)?,
            (Operation::Run, Some(_), true) => self.advance(&name, number, other)?,
            (Operation::Enqueue, Some(request), false) => {
                let (chain, length) = (request.chain(), request.length);
                cache.estimate_hit(&chain, length - 1, &mut request.cursor)?;
                cache.enqueue(&name, &chain, length, i16::from(other % 3) - 1)?;
            }
            (Operation::Confirm, Some(request), true) => {
                request.num_confirmed = request.num_computed
            }
            (Operation::Preempt, Some(request), true) => {
                cache.force_withdraw(&name, request.num_confirmed)?;
                cache.enqueue(&name, &request.chain(), request.length, 0)?;
                let ending = ending(request, false, 0, 0);
                self.deferred.push(cache.defer_free(&name, ending)?);
            }
            (Operation::Finish, Some(request), is_running) => {
                match is_running {
                    true => (self.deferred)
                        .push(cache.defer_free(&name, ending(request, true, number, other))?),
                    false => cache.dequeue(&name),
                }
                self.requests.remove(&name);
            }
            (Operation::FinishFree, ..) => {
                let oldest = self
                    .deferred
                    .drain(..self.deferred.len().min(1 + number % 8));
                oldest.for_each(|it| cache.finish_free(it));
            }
            (Operation::NextStep, ..) => {
                let started = cache
                    .tiers()
                    .map(|mut tiers| tiers.take_transfers(self.now));
                self.transfers.extend(started.into_iter().flatten());
                cache.begin_step();
                if let Some((moves, deferred)) = cache.worker_ops().take_copies() {
                    moves.into_iter().for_each(|it| self.device.copy(it));
                    self.deferred.push(deferred);
                    self.seen.insert("move");
                }
                if let Some(step) = cache.step_to_ack() {
                    let patches = cache.take_patches(|other| other != name);
                    self.seen.extend(patches.first().map(|_| "remap"));
                    self.unacked.push(step);
                }
            }
            (Operation::Ack, ..) if !self.unacked.is_empty() => cache.ack(self.unacked.remove(0)),
            (Operation::Expire, ..) => cache.expire_ttl_pins(number as u64),
            (Operation::Evict, ..) => cache.evict(&[number / 2])?,
            (Operation::Pin, ..) => {
                let blocks: Vec<_> = (number / 4..).take(1 + usize::from(other % 4)).collect();
                cache.connector().pin(&blocks)?;
                self.pinned.extend(blocks);
                self.seen.insert("pin");
            }
            (Operation::Unpin, ..) => {
                let latest = self.pinned.split_off(number % (self.pinned.len() + 1));
                cache.connector().unpin(&latest).unwrap();
            }
            (Operation::Reset, ..) => {
                cache.reset()?;
                self.device.spoil_host();
            }
            (Operation::ChangeWeights, ..) => {
                match other % 2 {
                    0 => cache.invalidate(Weights::Model),
                    _ => cache.keep(Weights::Model),
                }
                self.device.spoil_host();
            }
            (Operation::Sleep, ..) => cache.reset_device()?,
            (Operation::Stall, ..) => {
                // The transfers under way stay so, for enough time and steps to be overdue.
                if let Some(mut tiers) = cache.tiers() {
                    for _ in 0..20 {
                        self.now += 1.0;
                        self.transfers.extend(tiers.take_transfers(self.now));
                    }
                    self.seen.extend(tiers.is_stalled().then_some("stall"));
                }
            }
            (Operation::FinishTransfer, ..) if !self.transfers.is_empty() => {
                self.finish_transfer(number % self.transfers.len());
            }
            (Operation::Grow, ..) if is_elastic => {
                self.commands.extend(cache.elastic().grow(number))
            }
            (Operation::Shrink, ..) if is_elastic => cache.elastic().shrink_to(number / 8),
            (Operation::Trim, ..) if is_elastic => {
                cache.elastic().trim_to(number / 8);
                (self.commands).extend(cache.elastic().take_unmaps(self.unacked.is_empty()));
            }
            (Operation::Complete, ..) => self.complete(number, other > 16),
            _ => {}
        }
        Ok(())
    }

    /// A transfer reads and writes at its end, which is the worst moment.
    fn finish_transfer(&mut self, index: usize) {
        let transfer = self.transfers.remove(index);
        self.device.transfer(&transfer);
        self.cache
            .tiers()
            .unwrap()
            .end(transfer.number, true)
            .unwrap();
        self.seen.extend(transfer.request.map(|_| "load"));
    }

    fn complete(&mut self, count: usize, has_succeeded: bool) {
        for command in self.commands.drain(..count.min(self.commands.len())) {
            (self.cache.elastic().complete(command.number, has_succeeded)).unwrap();
            if has_succeeded {
                let first = command.extent * self.extent_size;
                (self.device).set_mapped(first..first + self.extent_size, command.is_map);
                self.seen
                    .insert(if command.is_map { "map" } else { "unmap" });
            }
        }
    }

    fn admit(&mut self, name: &str, num_offered: usize, choices: u8) -> Result<()> {
        let (cache, request) = (&mut self.cache, self.requests.get_mut(name).unwrap());
        let (chain, length) = (request.chain(), request.length);
        if let Some(mut tiers) = cache.tiers()
            && tiers.load(name, &chain, (length - 1, length), None)? != LoadStatus::Ready
        {
            return Ok(());
        }
        let hit = cache.lookup(&chain, length - 1, length)?;
        let num_loaded = usize::from(choices).saturating_sub(240);
        let start = (hit.num_tokens + num_loaded).min(length - 1);
        (request.prompt.junction, request.num_confirmed) = (hit.junction, start);
        let Some(step) = request.chunk(cache, start, num_offered) else {
            return Ok(());
        };
        let asked = AllocRequest {
            step,
            prompt: request.prompt,
            num_reused: hit.num_tokens,
            must_fit: choices.is_multiple_of(2),
            ..AllocRequest::default()
        };
        let new_blocks = cache
            .allocate(name, &asked, &chain)?
            .iter()
            .collect::<Vec<_>>()
            .concat();
        request.state_columns.clear();
        self.run(name, step, step.end, hit.num_tokens, &new_blocks);
        Ok(())
    }

    fn advance(&mut self, name: &str, num_offered: usize, choices: u8) -> Result<()> {
        let (cache, request) = (&mut self.cache, self.requests.get_mut(name).unwrap());
        let is_decode = request.num_computed == request.length;
        request.length = LONGEST.min(request.length + usize::from(is_decode));
        let Some(mut step) = request.chunk(cache, request.num_computed, num_offered) else {
            return Ok(());
        };
        let accepted_end = step.end;
        step.end += usize::from(is_decode) * self.max_drafts.min(usize::from(choices % 2));
        step.num_slots = step.end;
        let known: Vec<_> = cache.blocks(name)?.concat();
        let mut new_blocks = cache
            .advance(name, &step)?
            .iter()
            .collect::<Vec<_>>()
            .concat();
        // A speculative block that moves to a later column is listed again.
        new_blocks.retain(|block| !known.contains(block));
        self.run(name, step, accepted_end, step.start, &new_blocks);
        Ok(())
    }

    /// Publishes and runs a step. A connector loads the tokens from `loaded_from` to its start.
    fn run(&mut self, name: &str, step: Step, end: usize, loaded_from: usize, new: &[BlockId]) {
        let (cache, device) = (&mut self.cache, &mut self.device);
        let request = self.requests.get_mut(name).unwrap();
        for &block in new.iter().filter(|&&block| block != NULL_BLOCK) {
            device.assert_mapped(block);
            assert!(
                !self.pinned.contains(&(block as usize)),
                "{block} is pinned"
            );
        }
        cache.publish(name, step.end, &request.chain()).unwrap();
        cache.worker_ops().take_blocks_to_zero();
        if let Some((copies, deferred)) = cache.worker_ops().take_copies() {
            copies.into_iter().for_each(|copy| device.copy(copy));
            self.deferred.push(deferred);
            self.seen.insert("copy");
        }
        let (checkpoints, deferred) = cache.worker_ops().take_checkpoints().unzip();
        self.deferred.extend(deferred);

        let (groups, rows) = (cache.layout().groups(), cache.blocks(name).unwrap());
        for (id, (group, row)) in groups.iter().zip(rows).enumerate() {
            let text = request.text;
            let view = &View {
                id,
                group,
                row,
                text,
            };
            let checkpoint_stride = match group.kind {
                LayerKind::Fixed { .. } => continue,
                LayerKind::State {
                    checkpoint_stride, ..
                } => checkpoint_stride,
                _ => {
                    device.write_keys(view, loaded_from..step.start);
                    device.check_keys(view, &step, request.prompt.num_tokens);
                    device.write_keys(view, step.start..end);
                    device.spoil_keys(view, end..step.end);
                    continue;
                }
            };
            if loaded_from < step.start {
                device.write_state(view, row[view.last_column(step.start)], step.start);
            }
            if step.start > 0 {
                let running = request.state_columns.get(&id).copied();
                let column = running.unwrap_or_else(|| view.last_column(step.start));
                device.check_state(view, row[column], step.start);
                let is_hit = running.is_none() && loaded_from == step.start;
                self.seen.extend(is_hit.then_some("hit on a state"));
            }
            for (_, it) in checkpoints
                .iter()
                .flatten()
                .filter(|it| usize::from(it.1.group) == id)
            {
                device.write_state(view, it.block, step.start + it.offset);
                self.seen.insert("detached checkpoint");
            }
            let stride = checkpoint_stride.filter(|_| !self.settings.detached_checkpoints);
            let alignment = match self.settings.partial_hash_hits {
                true => HASH_SIZE,
                false => groups.iter().map(|it| it.block_size).max().unwrap(),
            };
            // This is the worker's own rule for a checkpoint in the row.
            let (position, last) = ((end - 1) / alignment * alignment, view.last_column(end));
            if stride.is_some()
                && step.start.is_multiple_of(HASH_SIZE)
                && step.start < position
                && step.start / group.block_size < last
            {
                device.write_state(view, row[last - 1], position);
            }
            // A draft can move the running state to the next column. The boundary's state stays.
            for column in [last, view.last_column(step.end)] {
                device.write_state(view, row[column], end);
                request.state_columns.insert(id, column);
            }
        }
        request.num_computed = end;
    }
}

fn ending(request: &Request, is_finished: bool, number: usize, choices: u8) -> Ending {
    Ending {
        num_confirmed: request.num_confirmed,
        is_complete: is_finished && choices & 1 == 0,
        session: [None, Some(1), Some(2)][number % 3],
        hint: Hint {
            priority: [0, 0, 1, -1][number % 4],
            ttl_deadline: (choices & 6 == 6).then_some(number as u64),
            releases: choices & 24 == 24,
            num_tokens: (is_finished && number < LONGEST).then_some(number),
        },
    }
}

fn group([kind, block_size, span]: [u8; 3], num_speculative: usize) -> Group {
    let (span, same_step_hits) = (1 + usize::from(span % 12), span < 224);
    let state = LayerKind::State {
        num_speculative,
        checkpoint_stride: span.is_multiple_of(2).then_some(HASH_SIZE),
    };
    let kinds = [
        LayerKind::FullAttention,
        LayerKind::FullAttention,
        state,
        state,
        LayerKind::Rswa { window: span },
        LayerKind::SlidingWindow(Window {
            lookback: span,
            extra_retained: num_speculative,
        }),
        LayerKind::ChunkedLocal { chunk: 8 * span },
        LayerKind::Fixed { num_blocks: 1 },
    ];
    let kind = pick(&kinds, kind);
    Group {
        is_cached: !matches!(kind, LayerKind::Fixed { .. }),
        same_step_hits,
        ..Group::new(kind, pick(&[2, 4, 8], block_size))
    }
}

fn pick<T: Copy>(options: &[T], byte: u8) -> T {
    options[usize::from(byte) % options.len()]
}
