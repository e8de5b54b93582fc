//! The parts of `gpuguard-adopt`, the program sshd runs as its `ForceCommand`.

pub mod keys;
