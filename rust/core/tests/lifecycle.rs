//! A block's life in small stories. Above all: one that returns to the allocator has no hash.

use std::cell::Cell;

use kvtide_core::{
    AdmissionSettings, AllocRequest, Arrival, BlockHash, BlockId, Cache, Chain, Ending, Error,
    Group, LayerKind, Layout, LoadStatus, LookupCursor, Movable, Settings, Tier,
};

const BLOCK_SIZE: usize = 4;

fn cache_of(usable_blocks: usize) -> Cache {
    Cache::new(Layout::dense(usable_blocks + 1, BLOCK_SIZE).unwrap())
}

/// One block for each letter. A hash spells out its prefix.
fn chain(text: &str) -> Vec<BlockHash> {
    let mut hash = BlockHash::default();
    let hashes = text.bytes().enumerate().map(|(depth, letter)| {
        hash[depth] = letter;
        hash
    });
    hashes.collect()
}

/// Admits `text` under its own name, reusing what is cached, and publishes it.
fn start(cache: &mut Cache, text: &str) -> Vec<BlockId> {
    let num_tokens = text.len() * BLOCK_SIZE;
    let asked = AllocRequest::tokens(found(cache, text).len() * BLOCK_SIZE, num_tokens);
    cache.allocate(text, &asked, &chain(text)).unwrap();
    cache.publish(text, num_tokens, &chain(text)).unwrap();
    cache.blocks(text).unwrap()[0].to_vec()
}

fn serve(cache: &mut Cache, text: &str) -> Vec<BlockId> {
    let blocks = start(cache, text);
    cache.free(text).unwrap();
    blocks
}

fn found(cache: &Cache, text: &str) -> Vec<BlockId> {
    cache.lookup(&chain(text), usize::MAX, 0).unwrap().blocks[0].clone()
}

/// Writes other text over the whole pool. A block that kept its hash would be found under both.
fn assert_forgotten(mut cache: Cache, text: &str) {
    assert_eq!(found(&cache, text), []);
    let other = "z".repeat(cache.usage().free());
    let blocks = serve(&mut cache, &other);
    assert_eq!(found(&cache, text), []);
    assert_eq!(found(&cache, &other), blocks);
    assert_eq!(cache.check_integrity(), Ok(()));
}

#[test]
fn a_block_evicted_under_pressure_has_no_hash() {
    let mut cache = cache_of(2);
    serve(&mut cache, "ab");
    let asked = AllocRequest::tokens(0, 2 * BLOCK_SIZE);
    cache.allocate("other", &asked, &[]).unwrap();
    cache.free("other").unwrap();
    assert_forgotten(cache, "ab");
}

#[test]
fn an_evictable_block_evicted_by_id_has_no_hash() {
    let mut cache = cache_of(2);
    let blocks = serve(&mut cache, "ab");
    cache.evict(&[blocks[0] as usize]).unwrap();
    assert_eq!((cache.usage().free(), cache.usage().evictable), (2, 1));
    assert_forgotten(cache, "ab");
}

#[test]
fn a_block_in_use_evicted_by_id_has_no_hash_when_it_is_freed() {
    let mut cache = cache_of(2);
    let blocks = start(&mut cache, "a");
    cache.evict(&[blocks[0] as usize]).unwrap();
    assert_eq!(cache.blocks("a").unwrap(), [blocks]);
    cache.free("a").unwrap();
    assert_forgotten(cache, "a");
}

#[test]
fn an_uncached_block_has_no_hash_when_it_is_freed() {
    let mut cache = cache_of(2);
    start(&mut cache, "ab");
    cache.withdraw("ab", 0).unwrap();
    cache.free("ab").unwrap();
    assert_eq!((cache.usage().free(), cache.usage().evictable), (2, 0));
    assert_forgotten(cache, "ab");
}

#[test]
fn no_block_has_a_hash_after_a_reset() {
    let mut cache = cache_of(3);
    serve(&mut cache, "ab");
    serve(&mut cache, "ac");
    cache.reset().unwrap();
    assert_eq!((cache.usage().free(), cache.usage().evictable), (3, 0));
    assert_forgotten(cache, "ab");
}

#[test]
fn empty_blocks_go_first_then_the_tail_of_the_coldest_prefix() {
    let mut cache = cache_of(5);
    let (cold, warm) = (serve(&mut cache, "ab"), serve(&mut cache, "cd"));
    assert_eq!(serve(&mut cache, "xy"), [5, cold[1]]);
    assert_eq!(found(&cache, "ab"), cold[..1]);
    assert_eq!(found(&cache, "cd"), warm);
}

#[test]
fn a_prefix_is_whole_again_once_its_missing_block_is_recomputed() {
    let mut cache = cache_of(4);
    let blocks = serve(&mut cache, "abc");
    cache.evict(&[blocks[1] as usize]).unwrap();
    assert_eq!(found(&cache, "abc"), blocks[..1]);
    let recomputed = serve(&mut cache, "ab")[1];
    assert_eq!(found(&cache, "abc"), [blocks[0], recomputed, blocks[2]]);
}

#[test]
fn a_deferred_free_keeps_its_blocks_out_of_reach_until_it_is_finished() {
    let mut cache = cache_of(2);
    start(&mut cache, "ab");
    let deferred = cache.defer_free("ab", Ending::default()).unwrap();
    let (needed, available) = (1, 0);
    let refusal = cache
        .allocate("next", &AllocRequest::tokens(0, 1), &[])
        .err();
    assert_eq!(refusal, Some(Error::OutOfBlocks { needed, available }));
    assert_eq!(cache.reset(), Err(Error::BlocksInUse(2)));
    cache.finish_free(deferred);
    assert_eq!(cache.usage().free(), 2);
}

#[test]
fn one_groups_new_blocks_never_evict_another_groups_hit() {
    let group = Group::new(LayerKind::FullAttention, BLOCK_SIZE);
    let mut cache = Cache::new(Layout::new(5, vec![group; 2], Settings::new(BLOCK_SIZE)).unwrap());
    serve(&mut cache, "a");
    serve(&mut cache, "x");
    let hit = cache.lookup(&chain("a"), usize::MAX, 0).unwrap().blocks;
    start(&mut cache, "ab");
    let tables = cache.blocks("ab").unwrap();
    assert_eq!([&tables[0][..1], &tables[1][..1]], hit[..]);
    assert_eq!(cache.check_integrity(), Ok(()));
}

struct CountedReads(Vec<BlockHash>, Cell<usize>);

impl Chain for CountedReads {
    fn num_hashes(&self) -> usize {
        self.0.len()
    }

    fn hash_at(&self, index: usize) -> Result<BlockHash, Error> {
        self.1.update(|reads| reads + 1);
        Ok(self.0[index])
    }
}

#[test]
fn an_estimate_follows_the_end_of_a_hit_and_is_cheap_while_that_stands_still() {
    let (mut cache, mut last) = (cache_of(6), LookupCursor::default());
    let waiting = CountedReads(chain("abcdef"), Cell::new(0));
    let stories = [
        ("a", 1),
        ("abcde", 5),
        ("abcdx", 5),
        ("y", 4),
        ("zzzzzz", 0),
        ("abcdef", 6),
    ];
    for (served, num_blocks) in stories {
        serve(&mut cache, served);
        for _ in 0..2 {
            waiting.1.set(0);
            let estimate = cache.estimate_hit(&waiting, usize::MAX, &mut last);
            assert_eq!(estimate, Ok(num_blocks * BLOCK_SIZE), "after {served}");
        }
        assert!(waiting.1.get() <= 2);
    }
    cache.reset().unwrap();
    assert_eq!(cache.estimate_hit(&waiting, usize::MAX, &mut last), Ok(0));
}

#[test]
fn a_load_that_outlives_the_devices_memory_is_never_found() {
    let mut cache = Cache::new(
        Layout::dense(2, BLOCK_SIZE)
            .unwrap()
            .with_tier(Tier::Host, 4)
            .unwrap(),
    );
    for text in ["a", "b"] {
        serve(&mut cache, text);
        let mut tiers = cache.tiers().unwrap();
        let store = tiers.take_transfers(0.0).remove(0);
        tiers.end(store.number, true).unwrap();
    }
    let mut tiers = cache.tiers().unwrap();
    tiers
        .load("a", &chain("a")[..], (BLOCK_SIZE, BLOCK_SIZE), None)
        .unwrap();
    let load = tiers.take_transfers(0.0).remove(0);
    cache.reset_device().unwrap();
    cache.tiers().unwrap().end(load.number, true).unwrap();
    assert_eq!(found(&cache, "a"), []);
    cache.check_integrity().unwrap();
}

#[test]
fn a_moved_blocks_source_is_neither_unmapped_nor_reused_before_its_step_has_run() {
    let mut cache = cache_of(7);
    cache.elastic().enable(4).unwrap();
    cache.elastic().set_movable(Movable::Cached);
    let map = cache.elastic().grow(1).remove(0);
    cache.elastic().complete(map.number, true).unwrap();
    serve(&mut cache, "abc");
    serve(&mut cache, "wxyz");
    cache.elastic().shrink_to(1);
    let step = cache.begin_step();
    assert!(cache.worker_ops().take_copies().is_some());

    assert!(cache.elastic().take_unmaps(true).is_empty());
    cache.elastic().grow(1);
    assert_eq!(cache.elastic().num_mapped(), 1);
    cache.ack(step);
    assert_eq!(cache.elastic().take_unmaps(true).len(), 1);
    assert_eq!(found(&cache, "wxyz").len(), 3);
}

#[test]
fn a_flush_waits_for_the_room_that_stores_under_way_are_about_to_leave() {
    let mut cache = Cache::new(
        Layout::dense(9, BLOCK_SIZE)
            .unwrap()
            .with_tier(Tier::Host, 2)
            .unwrap(),
    );
    serve(&mut cache, "ab");
    let mut stores = cache.tiers().unwrap().take_transfers(0.0);
    serve(&mut cache, "cd");
    serve(&mut cache, "ef");
    let mut tiers = cache.tiers().unwrap();
    tiers.flush();
    while tiers.has_work() {
        let started = tiers.take_transfers(0.0);
        (stores.iter()).for_each(|it| tiers.end(it.number, true).unwrap());
        stores = started;
    }
    cache.reset_device().unwrap();
    assert_eq!(cache.tiers().unwrap().stats(Tier::Host).usage.evictable, 2);
}

/// A cache whose host has "a" and "b", and whose blocks each take 10 seconds on the slowest link.
fn with_two_on_the_host() -> Cache {
    let layout = Layout::dense(3, BLOCK_SIZE).unwrap();
    let mut cache = Cache::new(layout.with_tier(Tier::Host, 8).unwrap());
    cache.tiers().unwrap().configure(0, None, 40_000_000_000);
    for text in ["a", "b", "c", "d"] {
        serve(&mut cache, text);
        cache.tiers().unwrap().copy_at_once().unwrap();
    }
    cache
}

#[test]
fn a_steps_loads_are_overdue_together_once_their_time_and_their_steps_have_passed() {
    for (num_steps, now, is_overdue) in [(17, 21.5, true), (17, 20.5, false), (16, 1e6, false)] {
        let mut cache = with_two_on_the_host();
        let mut tiers = cache.tiers().unwrap();
        for text in ["a", "b"] {
            let status = tiers.load(text, &chain(text)[..], (BLOCK_SIZE, BLOCK_SIZE), None);
            assert_eq!(status, Ok(LoadStatus::Loading));
        }
        let loads = tiers.take_transfers(0.0);
        assert_eq!((loads.len(), tiers.due_time()), (2, Some(21.0)));
        (0..num_steps).for_each(|_| assert_eq!(tiers.take_transfers(now), []));
        assert_eq!(tiers.is_stalled(), is_overdue);
        (loads.iter()).for_each(|load| tiers.end(load.number, true).unwrap());
        assert!(!tiers.is_stalled());
        cache.check_integrity().unwrap();
    }
}

#[test]
fn a_prefetch_is_tried_ten_times_a_second_and_never_past_a_refused_request() {
    let mut cache = with_two_on_the_host();
    let mut tiers = cache.tiers().unwrap();
    let turns = [0.0, 0.05, 0.1].map(|now| tiers.take_prefetch_turn(now));
    assert_eq!(turns, [true, false, true]);
    let too_long = AllocRequest::tokens(0, 3 * BLOCK_SIZE);
    assert!(cache.allocate("long", &too_long, &[]).is_err());
    assert!(!cache.tiers().unwrap().take_prefetch_turn(1.0));
    cache.begin_step();
    assert!(cache.tiers().unwrap().take_prefetch_turn(1.0));
}

#[test]
fn a_hit_on_the_device_passes_one_on_the_host_only_if_that_takes_long_to_load() {
    for (block_bytes, first) in [(40_000_000_000, "d"), (40_000, "a")] {
        let mut cache = with_two_on_the_host();
        cache.tiers().unwrap().configure(0, None, block_bytes);
        cache.enable_admission(AdmissionSettings::default());
        let mut admission = cache.admission().unwrap();
        for text in ["a", "d"] {
            let arrival = Arrival {
                length: BLOCK_SIZE + 1,
                priority: 0,
                order: None,
                has_run: false,
                is_prefilled: false,
                time: 0.0,
            };
            admission.add(text, arrival, &chain(text)[..]).unwrap();
        }
        assert_eq!(admission.choose(false).as_deref(), Some(first));
    }
}
