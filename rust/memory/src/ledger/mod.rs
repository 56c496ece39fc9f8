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
//! code.report(Usage { needed: 40, is_busy: true, ..Usage::default() });
//! assert!(!code.charge(40));
//!
//! // The busy engine gets what it needs, and a sixteenth of the budget for its cache.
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
//! | `bounds.rs` | The most that a member may map |
//! | `fair_share.rs` | How much each member should map |
//! | `liveness.rs` | The file locks that tell live members from dead ones |
//! | `device_lock.rs` | How a starting engine stops its neighbours from growing |
//! | `record.rs`, `folder.rs` | The format on disk |
//! | `operator.rs` | What `kvtide status` and `kvtide limit` call |

mod account;
mod bounds;
mod device_lock;
mod error;
mod fair_share;
mod folder;
mod handle;
mod liveness;
mod member_id;
mod names;
mod operator;
mod record;
mod sys;

pub use account::Account;
pub use error::Error;
pub use fair_share::fair_shares;
pub use folder::default_folder;
pub use operator::{Member, list_engines, set_limit};
pub use record::{DeviceLock, Quota, Record, UNLIMITED, Usage};
