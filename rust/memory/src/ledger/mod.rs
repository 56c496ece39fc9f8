//! The ledger, through which engines share a device's KV memory with no daemon.
//!
//! The ledger is a folder. Each worker process of an engine joins it as a *member* on its device,
//! by opening an [`Account`]. The other members on that device are its *neighbours*. A member
//! writes one file, its [`Record`], and reads its neighbours' records. The ledger only counts
//! bytes: a member *charges* them before it maps pages, and *credits* them after it unmaps pages. A
//! *pool* is a named group of engines with one budget.
//!
//! # How memory passes between two engines
//!
//! No member takes memory from another. Each polls its own target, and shrinks itself to it.
//!
//! 1. The engine that is short of memory reports what its requests need.
//! 2. Each engine computes the same [`fair_shares`] from the same records. Its share is its target.
//! 3. The engine that is above its target evicts cached blocks, unmaps their pages and credits
//!    them.
//! 4. The first engine's charge now fits in the budget, so it maps new pages.
//!
//! ```
//! use kvtide_memory::ledger::{Account, Usage};
//!
//! # let parent = tempfile::tempdir()?;
//! # let folder = parent.path().join("ledger");
//! let join = |name| Account::join(&folder, "cpu", "default", name, Some(160), None);
//! let (chat, code) = (join("chat")?, join("code")?);
//! assert!(chat.charge(160)); // The idle engine's cache fills the budget.
//!
//! code.poll(Usage { needed: 40, wanted: 50, is_busy: true, ..Usage::default() });
//! assert!(!code.charge(40));
//!
//! // The busy engine gets what its requests need, and what they are about to fill.
//! assert_eq!((chat.target(), code.target()), (110, 50));
//! chat.credit(50)?;
//! assert!(code.charge(40));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where each part is explained
//!
//! | File | Subject |
//! |---|---|
//! | `account.rs` | The charge protocol, which keeps racing members within the budget |
//! | `state.rs` | A member's own record, its name, and its snapshots of the others |
//! | `bounds.rs` | The most that a member may map |
//! | `fair_share.rs` | How much each member should map |
//! | `claims.rs` | How long requests take turns, and why each of them ends |
//! | `room.rs` | How a member makes room for its weights |
//! | `liveness.rs` | The file locks that tell live members from dead ones |
//! | `device_lock.rs` | How a starting engine stops its neighbours from growing |
//! | `sleep.rs`, `waking.rs` | How a sleeping engine lends its room, and gets it back |
//! | `nudge.rs` | How a neighbour makes an idle engine poll at once |
//! | `record.rs`, `format.rs`, `folder.rs` | The record, and the format on disk |
//! | `operator.rs` | What `kvtide status`, `limit` and `budget` call |

mod account;
mod bounds;
mod claims;
mod device_lock;
mod error;
mod fair_share;
mod folder;
mod format;
mod handle;
mod liveness;
mod member_id;
mod names;
mod nudge;
mod operator;
mod record;
mod room;
mod sleep;
mod state;
mod sys;
mod waking;

pub use account::{Account, Allowance};
pub use claims::Turn;
pub use error::Error;
pub use fair_share::fair_shares;
pub use folder::default_folder;
pub use nudge::NudgeListener;
pub use operator::{Member, check_budget, list_engines, set_budget, set_limit};
pub use record::{Claim, Claims, DeviceLock, Loan, Quota, Record, Sleep, Start, UNLIMITED, Usage};
pub use sleep::SleepRequest;
