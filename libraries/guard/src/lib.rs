//! What makes the kernel the guard: the device filters, the fence, and a record's start and end.

#[allow(unsafe_code)]
mod bpf;
pub mod ending;
pub mod events;
pub mod fence;
pub mod notices;
mod program;
mod publish;
pub mod terminals;
pub mod units;
pub mod v1;
pub mod v2;

pub use publish::{publish, put_up};
