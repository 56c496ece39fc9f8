//! The core under an engine that makes its calls in any order, on any layout and with either policy.
//!
//! No call may panic or leave the cache at odds with itself, and in the end no block is held.

#![no_main]

use std::collections::BTreeMap;

use arbitrary::{Arbitrary, Result, Unstructured};
use kvtide_core::{
    BlockHash, Bookmark, Cache, Demand, Detached, Error, Eviction, Group, Hint, LayerKind, Layout,
    Moment, Prompt, Retention, Settings, Step, Window,
};
use libfuzzer_sys::fuzz_target;

const HASH_SIZE: usize = 2;
const LONGEST: usize = HASH_SIZE * size_of::<BlockHash>();
const NUM_NAMES: u8 = 6;

/// A request's name, and a number for the call to use.
#[derive(Arbitrary)]
struct Call(Operation, u8, u8);

#[derive(Arbitrary)]
enum Operation {
    Arrive { fork: u8 },
    Expect { priority: i8 },
    Admit { must_fit: bool, num_loaded: u8 },
    Advance { num_drafts: u8 },
    Settle,
    Hint { releases: bool, keeps: bool },
    Preempt,
    Finish,
    Release,
    NextStep,
    Answer,
    Expire,
    Evict,
    Lend,
    TakeBack,
    Reset,
    OpenExtents,
    KeepExtents,
    TidyExtents,
    Complete { has_succeeded: bool },
}

fuzz_target!(|input: &[u8]| {
    let mut input = Unstructured::new(input);
    let Ok(Some(mut engine)) = Engine::new(&mut input) else {
        return;
    };
    while let (false, Ok(call)) = (input.is_empty(), input.arbitrary()) {
        let outcome = engine.call(call);
        assert!(!matches!(outcome, Err(Error::Corrupt(_))), "{outcome:?}");
        assert_eq!(engine.cache.check_integrity(), Ok(()));
    }
    engine.shut_down();
});

#[derive(Default)]
struct Request {
    /// For all the tokens that it may come to have.
    hashes: Vec<BlockHash>,
    prompt: Prompt,
    length: usize,
    num_computed: usize,
    num_settled: usize,
    bookmark: Bookmark,
}

impl Request {
    /// Each hash spells out its prefix. Requests agree until one of them forks.
    fn new(length: usize, fork: u8) -> Self {
        let mut hash = BlockHash::default();
        let hashes = (0..hash.len()).map(|depth| {
            hash[depth] = 1 + u8::from(depth == usize::from(fork % 32)) * (fork / 32);
            hash
        });
        let mut request = Self::default();
        request.hashes = hashes.collect();
        (request.length, request.prompt.num_tokens) = (length, length);
        request
    }

    fn chain(&self) -> &[BlockHash] {
        &self.hashes[..self.length / HASH_SIZE]
    }

    /// A chunk of at most `num_offered` tokens, as the split would have it.
    fn step(&self, cache: &Cache, start: usize, num_offered: usize) -> Option<Step> {
        let mut step = Step::prefill(start, self.length);
        step.num_settled = self.num_settled.min(start);
        step.end = self.length.min(start + num_offered);
        step.end = start + cache.split(&step, &self.prompt, LONGEST);
        step.num_slots = step.end;
        (step.end > start).then_some(step)
    }
}

struct Engine {
    cache: Cache,
    requests: BTreeMap<String, Request>,
    detached: Vec<Detached>,
    unanswered: Vec<Moment>,
    commands: Vec<u64>,
    lent: Vec<usize>,
    is_elastic: bool,
    max_drafts: usize,
}

impl Engine {
    fn new(input: &mut Unstructured) -> Result<Option<Self>> {
        let eviction = *input.choose(&[Eviction::Lru, Eviction::Adaptive])?;
        let (extent_size, max_drafts) = (input.int_in_range(0..=4)?, input.int_in_range(0..=2)?);
        let groups = (0..input.int_in_range(1..=3)?).map(|_| group(input, max_drafts));
        let groups = groups.collect::<Result<_>>()?;
        let settings = Settings {
            hits_inside_blocks: input.arbitrary()?,
            junctions_inside_blocks: input.arbitrary()?,
            retention: *input.choose(&[
                Retention::All,
                Retention::Landmarks,
                Retention::Every(8),
            ])?,
            max_steps_in_flight: input.int_in_range(1..=2)?,
            ..Settings::new(HASH_SIZE)
        };
        let Ok(layout) = Layout::new(input.int_in_range(2..=96)?, groups, settings) else {
            return Ok(None);
        };
        let mut cache = Cache::with_history(layout, eviction);
        if input.arbitrary()? {
            cache.serve_connector().unwrap();
        }
        Ok(Some(Self {
            is_elastic: cache.make_elastic(extent_size).is_ok(),
            cache,
            requests: BTreeMap::new(),
            detached: Vec::new(),
            unanswered: Vec::new(),
            commands: Vec::new(),
            lent: Vec::new(),
            max_drafts,
        }))
    }

    fn call(&mut self, Call(operation, name, number): Call) -> kvtide_core::Result<()> {
        let (name, number) = ((name % NUM_NAMES).to_string(), usize::from(number));
        let cache = &mut self.cache;
        match operation {
            Operation::Arrive { fork } => {
                let request = Request::new(1 + number % LONGEST, fork);
                self.requests.entry(name).or_insert(request);
            }
            Operation::Release => {
                if let Some(blocks) = take(&mut self.detached, number) {
                    cache.release(blocks);
                }
            }
            Operation::NextStep => {
                if let Some(moment) = cache.moment_to_answer() {
                    cache.merge_in_step(|other| other != name);
                    self.unanswered.push(moment);
                }
                self.detached.extend(cache.take_copies().map(|it| it.hold));
                cache.take_blocks_to_zero();
                cache.begin_step();
            }
            Operation::Answer if !self.unanswered.is_empty() => {
                cache.end_step(self.unanswered.remove(0));
            }
            Operation::Expire => cache.expire(number as u64),
            Operation::Evict => cache.evict(&[number])?,
            Operation::Lend => {
                cache.lend(&[number])?;
                self.lent.push(number);
            }
            Operation::TakeBack => {
                let block = take(&mut self.lent, number);
                cache.take_back(block.as_slice()).unwrap();
            }
            Operation::Reset => cache.reset()?,
            Operation::OpenExtents if self.is_elastic => {
                let maps = cache.open_extents(number);
                self.commands.extend(maps.iter().map(|it| it.number));
            }
            Operation::KeepExtents if self.is_elastic => cache.keep_extents(number),
            Operation::TidyExtents if self.is_elastic => {
                cache.tidy_extents(number);
                let unmaps = cache.take_unmaps(self.unanswered.is_empty());
                self.commands.extend(unmaps.iter().map(|it| it.number));
            }
            Operation::Complete { has_succeeded } => {
                for command in self.commands.drain(..number.min(self.commands.len())) {
                    cache.complete(command, has_succeeded).unwrap();
                }
            }
            _ if !self.requests.contains_key(&name) => {}
            _ if cache.contains(&name) => self.call_for_running(operation, &name, number)?,
            _ => self.call_for_waiting(operation, &name, number)?,
        }
        Ok(())
    }

    fn call_for_waiting(
        &mut self,
        operation: Operation,
        name: &str,
        number: usize,
    ) -> kvtide_core::Result<()> {
        let (cache, request) = (&mut self.cache, self.requests.get_mut(name).unwrap());
        let (chain, length) = (request.chain().to_vec(), request.length);
        match operation {
            Operation::Expect { priority } => {
                cache.estimate_hit(&chain[..], length - 1, &mut request.bookmark)?;
                cache.expect(name, &chain[..], length, priority.into())?;
            }
            Operation::Admit {
                must_fit,
                num_loaded,
            } => {
                let hit = cache.lookup(&chain[..], length - 1, length)?;
                let start = (hit.num_tokens + usize::from(num_loaded / 32)).min(length - 1);
                (request.prompt.junction, request.num_settled) = (hit.junction, start);
                let Some(step) = request.step(cache, start, number) else {
                    return Ok(());
                };
                let demand = Demand {
                    step,
                    prompt: request.prompt,
                    num_reused: hit.num_tokens,
                    must_fit,
                    ..Demand::default()
                };
                let refusal = cache.allocate(name, &demand, &chain[..]).err();
                assert!(!matches!(refusal, Some(Error::PrefixNotCached { .. })));
                refusal.map_or(Ok(()), Err)?;
                request.num_computed = step.end;
                cache.publish(name, step.end, &chain[..]).unwrap();
            }
            Operation::Finish => {
                cache.dismiss(name);
                self.requests.remove(name);
            }
            _ => {}
        }
        Ok(())
    }

    fn call_for_running(
        &mut self,
        operation: Operation,
        name: &str,
        number: usize,
    ) -> kvtide_core::Result<()> {
        let (cache, request) = (&mut self.cache, self.requests.get_mut(name).unwrap());
        match operation {
            Operation::Advance { num_drafts } => {
                let is_decode = request.num_computed == request.length;
                request.length = LONGEST.min(request.length + usize::from(is_decode));
                let Some(mut step) = request.step(cache, request.num_computed, number) else {
                    return Ok(());
                };
                let end = step.end;
                step.end += usize::from(is_decode) * self.max_drafts.min(num_drafts.into());
                step.num_slots = step.end;
                cache.advance(name, &step)?;
                request.num_computed = end;
                cache.publish(name, step.end, request.chain()).unwrap();
            }
            Operation::Settle => request.num_settled = request.num_computed,
            Operation::Hint { releases, keeps } => {
                let hint = Hint {
                    priority: number as i16 % 3 - 1,
                    keep_until: keeps.then_some(number as u64),
                    releases,
                    num_tokens: (number < LONGEST).then_some(number),
                };
                cache.hint(name, hint)?;
            }
            Operation::Preempt => {
                cache.force_withdraw(name, request.num_settled)?;
                cache.expect(name, request.chain(), request.length, 0)?;
                cache.conclude(name, request.num_settled, false)?;
                self.detached.push(cache.detach(name)?);
            }
            Operation::Finish => {
                cache.conclude(name, request.num_settled, number % 2 == 0)?;
                self.detached.push(cache.detach(name)?);
                self.requests.remove(name);
            }
            _ => {}
        }
        Ok(())
    }

    fn shut_down(mut self) {
        let cache = &mut self.cache;
        for name in self.requests.keys() {
            match cache.contains(name) {
                true => cache.free(name).unwrap(),
                false => cache.dismiss(name),
            }
        }
        self.detached.extend(cache.take_copies().map(|it| it.hold));
        self.detached.into_iter().for_each(|it| cache.release(it));
        cache.take_back(&self.lent).unwrap();
        assert_eq!((cache.num_held(), cache.check_integrity()), (0, Ok(())));
        cache.reset().unwrap();
        assert_eq!((cache.num_idle(), cache.check_integrity()), (0, Ok(())));
    }
}

fn group(input: &mut Unstructured, num_scratch: usize) -> Result<Group> {
    let span = input.int_in_range(1..=12)?;
    let window = Window {
        reach: span,
        margin: num_scratch,
    };
    let kinds = [
        LayerKind::FullAttention,
        LayerKind::PromptAndWindow { window: span },
        LayerKind::SlidingWindow(window),
        LayerKind::ChunkedLocal { chunk: 8 * span },
        LayerKind::Fixed { num_blocks: 1 },
        LayerKind::State {
            num_scratch,
            checkpoint_stride: (span % 2 == 0).then_some(HASH_SIZE),
        },
    ];
    let mut group = Group::new(*input.choose(&kinds)?, *input.choose(&[2, 4, 8])?);
    group.is_cached = !matches!(group.kind, LayerKind::Fixed { .. });
    group.is_zeroed = input.arbitrary()?;
    Ok(group)
}

fn take<T>(items: &mut Vec<T>, index: usize) -> Option<T> {
    let index = index.checked_rem(items.len())?;
    Some(items.remove(index))
}
