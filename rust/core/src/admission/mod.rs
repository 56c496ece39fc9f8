//! Admission: which waiting request the scheduler tries next, if any.
//!
//! The order is shortest job first with ageing, where a job is the load of a request's hit and the
//! prefill that it leaves. Among the most urgent requests near the head of the queue, the lowest of
//! these goes first:
//!
//! ```text
//! rank = seconds of load and prefill + AGEING * time of arrival
//! ```
//!
//! Three things can make a request wait although its turn has come:
//!
//! 1. It shares a [prefix](prefixes) that a running prefill is computing, and will hit that.
//! 2. It is *held*. It has little cached, and would displace [contexts] that are about to return.
//! 3. It does not fit yet. Much smaller requests may then pass it for a while.
//!
//! Both passing and holding are bounded. A request that is [due](deadlines) goes first, a
//! [hold](holds) ends by itself, and neither happens to a [retry](retries) or to a request that was
//! preempted.
//!
//! For example, three agents of 90,000 tokens take turns in a pool of 300,000, and a fourth
//! arrives. Let in at once, it would evict the first, which would evict the second, and every turn
//! would be a full prefill. Held, it starts once one of the three pauses for long, and they all
//! keep hitting.
//!
//! Admission also makes room: in a step [for short prefills](sharing), and in the pool
//! [for urgent requests](preemption).

mod choice;
mod concurrency;
mod contexts;
mod cost;
mod deadlines;
mod holds;
mod preemption;
mod prefixes;
mod queue;
mod retries;
mod saved;
mod sharing;
mod state;

pub use cost::CostModel;
pub use queue::Arrival;
pub use saved::SavedAdmission;
pub use state::{Admission, AdmissionSettings, AdmissionState, AdmissionStats};

/// A time or a duration in seconds, on a clock that the engine chooses.
pub type Seconds = f64;
