//! The parts of `gpuguard-adopt` that only parse, apart so that they can be fuzzed.

pub mod environment;
pub mod keys;
pub mod sftp;
