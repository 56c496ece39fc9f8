//! Every feature at once, on random layouts, with a model of the device that checks each read.

use std::cell::RefCell;
use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::{Strategy, any};

use crate::engine::{Call, Engine};
use crate::runner::check;

#[test]
fn no_order_of_calls_gives_a_wrong_read_or_leaks_a_block() {
    let seen = RefCell::new(BTreeSet::new());
    let calls = vec(any::<[u8; 4]>().prop_map(Call::from_bytes), 0..600);
    check(600, (any::<[u8; 16]>(), calls), |(setup, calls)| {
        if let Some(mut engine) = Engine::new(setup) {
            calls.into_iter().for_each(|call| engine.call(call));
            seen.borrow_mut().extend(engine.shut_down());
        }
    });
    // A run that never reached these would prove little.
    let seen = seen.into_inner();
    for event in [
        "adaptive eviction",
        "LRU eviction",
        "hit on a state",
        "copy",
        "detached checkpoint",
        "remap",
        "pin",
        "unmap",
        "move",
        "load",
        "stall",
    ] {
        assert!(seen.contains(event), "no {event:?} in {seen:?}");
    }
}
