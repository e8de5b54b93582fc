//! What setup and doctor read of PAM's, sshd's and Slurm's files, and the marks around our edits.
#![no_main]

use gpuguard_cli::files::{access, marked, pam, sshd, unit};
use gpuguard_core::Settings;
use gpuguard_slurm::keys::{Keys, StackLine};
use gpuguard_slurm::options::Options;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (settings, stack) = (Settings::default(), pam::lines_of("sshd".as_ref(), text));
    let door =
        access::Door { stack: &stack, service: "sshd", settings: &settings, has_helper: false };
    if let Ok(same) = access::changes(door, door, access::Visitor::WithoutJob) {
        assert!(same.lost.is_empty() && same.gained.is_empty());
    }
    let _ = (
        Keys::parse(text),
        StackLine::parse(text),
        sshd::Directives::parse(text).conflicts_with("x", &settings),
        unit::command(text, &|_| Some(text.into())),
        Options::parse(text.split(' ').map(Into::into)),
    );
    let _ = pam::Rule::parse(text).map(|rule| rule.longest_jump(&settings));
    if marked::without_blocks(text).as_deref() == Some(text) && text.ends_with('\n') {
        let edited = marked::append(&marked::prepend(text, "first\n"), "last\n");
        assert_eq!(marked::without_blocks(&edited).as_deref(), Some(text));
    }
});
