//! The calls that need `unsafe`, each behind a safe function. No other module of the core has any.

pub mod passwd;
pub mod thread;
