//! The other programs' files that setup and doctor read and edit, apart so that they can be fuzzed.

pub mod files {
    pub mod access;
    pub mod marked;
    pub mod pam;
    pub mod sshd;
    pub mod unit;
}
