//! The parts of `gpuguard-adopt` that only parse, apart so that they can be fuzzed.

pub mod keys;
pub mod sftp;
