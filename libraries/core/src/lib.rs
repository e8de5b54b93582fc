//! The model that all of gpuguard shares. It knows a job by its id, owner, cgroups and GPUs, and
//! it names no scheduler and runs no program.

mod account;
mod cgroup;
mod dialect;
mod directory;
mod filter;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixtures;
pub mod gpu;
mod ids;
pub mod logging;
pub mod processes;
mod queue;
mod record;
pub mod settings;
pub mod store;
#[allow(unsafe_code)]
pub mod sys;
pub mod text;

pub use account::{Account, Exemptions};
pub use cgroup::{Cgroup, Tree, Version, devices_root, own_devices_cgroups};
pub use dialect::Dialect;
pub use directory::paths_in;
pub use error::{Context, Error, Result, if_present};
pub use filter::{Filter, Range};
pub use gpu::{Device, Gpu, Inventory, Vendor};
pub use gpuguard_root::{error, fail};
pub use ids::{DeviceNumber, Idx, IdxSet, JobId, Uid, comma_list};
pub use processes::Process;
pub use queue::{Phase, QueuedJob};
pub use record::{Cgroups, End, JobRecord, Named, Step, Supervisor, UNLIMITED_MS, now_ms};
pub use settings::{GpuIds, NoJobPolicy, Settings};
pub use store::{SavedChoice, Store};
pub use text::{printable, span};
