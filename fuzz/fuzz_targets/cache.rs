//! The core under the property tests' engine, with libFuzzer choosing the layout and the calls.

#![no_main]

#[path = "../../rust/core/tests/model/device.rs"]
mod device;
#[path = "../../rust/core/tests/model/engine.rs"]
mod engine;

use engine::{Call, Engine};
use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    if let Some((&setup, calls)) = input.split_first_chunk()
        && let Some(mut engine) = Engine::new(setup)
    {
        for &bytes in calls.as_chunks().0 {
            engine.call(Call::from_bytes(bytes));
        }
        engine.shut_down();
    }
});
