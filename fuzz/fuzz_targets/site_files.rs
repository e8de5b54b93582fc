//! What setup and doctor read of PAM's, sshd's and Slurm's files, and the marks around our edits.
#![no_main]

use gpuguard_cli::files::{marked, pam, sshd};
use gpuguard_core::slurm::site::{Keys, StackLine};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = (
        Keys::parse(text),
        StackLine::parse(text),
        sshd::Directives::parse(text).conflicts_with("x"),
    );
    let _ = pam::Rule::parse(text).map(|rule| rule.longest_jump());
    if marked::without_blocks(text).as_deref() == Some(text) && text.ends_with('\n') {
        let edited = marked::append(&marked::prepend(text, "first\n"), "last\n");
        assert_eq!(marked::without_blocks(&edited).as_deref(), Some(text));
    }
});
