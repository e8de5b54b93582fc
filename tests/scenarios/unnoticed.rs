//! The same client commands against plain sshd and against each mode. All that the user sees must
//! be the same, but for what docs/users.md lists.

use gpuguard_lab::{Mode, Node, free_ports, gpus, repository, write};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(each_mode_looks_like_plain_sshd).neutral().quick_on_v2().modes(&[Mode::Off])]
}

/// Each shell's start-up files, the first of which it reads for any command from sshd.
const SHELLS: [(&str, &str, &[&str]); 3] = [
    ("alice", "bash", &[".bashrc", ".profile"]),
    ("bob", "tcsh", &[".cshrc", ".login"]),
    ("carol", "zsh", &[".zshenv", ".zprofile", ".zshrc", ".zlogin"]),
];

fn each_mode_looks_like_plain_sshd(node: &Node) {
    // PBS runs a job through the login shell that `prepare` cuts short, and confines none before setup.
    node.set_mode(if node.cell().pbs.is_some() { Mode::Pam } else { Mode::Off });
    node.start_all([("alice", gpus(1).with_megabytes(900)), ("bob", gpus(1)), ("carol", gpus(1))]);
    node.set_mode(Mode::Off);
    prepare(node);
    let directory = tempfile::tempdir().unwrap();
    let [first, second] = free_ports();
    let script = format!("{}/tests/host/client-commands {first} {second}", repository().display());
    let seen = || node.as_client(directory.path(), &script).ok();

    let plain = seen();
    let signs_of_life = [
        "today's message",
        "started by -bash",
        "read .zlogin",
        "LD_LIBRARY_PATH=/opt/lib",
        "rtype exit-signal",
        "interrupted",
        "=== rsync\nstatus 0",
        "41 133",
        "50 133",
        "first\nstatus 0",
        "SSH-2.0-status 0",
        "(ED25519)",
        "the second exited 3",
        "start 42 end\nSSH-2.0-status 5",
        "[MIT-MAGIC-COOKIE-1] and 32 digits",
        "/run/lab/out/made 600",
        "pane: 0",
        "container: 0",
    ];
    for sign in signs_of_life {
        assert!(plain.contains(sign), "{sign:?} is not in\n{plain}");
    }
    assert!(!plain.contains("status 1\n") && !plain.contains("status 255"), "{plain}");

    for mode in [Mode::ForceCommand, Mode::Pam] {
        node.set_mode(mode);
        let guarded = seen();
        assert!(guarded.contains("CUDA_VISIBLE_DEVICES=0"), "{guarded}");
        let (expected, got) = (comparable(&plain, mode, false), comparable(&guarded, mode, true));
        let difference = similar::TextDiff::from_lines(&expected, &got).unified_diff().to_string();
        assert!(difference.is_empty(), "{mode:?} differs from plain sshd:\n{difference}");
    }
}

/// Takes out the differences that the docs list, and no other.
fn comparable(seen: &str, mode: Mode, is_guarded: bool) -> String {
    let (mut kept, mut has_read_a_file) = (String::new(), false);
    for line in seen.split_inclusive('\n') {
        let is_jobs = [
            "SLURM_JOB_ID=",
            "SLURM_JOB_GPUS=",
            "PBS_JOBID=",
            "GPUGUARD_GPUS=",
            "CUDA_VISIBLE_DEVICES=",
        ]
        .iter()
        .any(|name| line.starts_with(name));
        let is_first_file = line.starts_with("read .") && !has_read_a_file;
        has_read_a_file = line.starts_with("read .");
        if is_guarded && mode == Mode::ForceCommand && is_first_file {
            assert!(
                SHELLS.iter().any(|(.., files)| line.trim_end() == format!("read {}", files[0])),
                "{line}"
            );
        } else if line.starts_with("Last login: ") {
            kept += if mode == Mode::Pam { "Last login\n" } else { "" };
        } else if !(is_guarded && is_jobs) {
            kept += line;
        }
    }
    kept
}

fn prepare(node: &Node) {
    let mut script = String::new();
    for (user, shell, files) in SHELLS {
        script += &format!(
            "cp -a /home/{user} /var/tmp/{user}; sed -i '/^{user}:/s|/bin/bash|/bin/{shell}|' /etc/passwd\n"
        );
        for file in files {
            script +=
                &write(&format!("/home/{user}/{file}"), &format!("echo read {file} >>~/trace\n"));
        }
        // A login shell reports and ends by itself, so that no typing races its output.
        script += &format!(
            "echo 'exec facts `tr -d \"\\\\0\" </proc/$$/cmdline`' >>/home/{user}/{}\n",
            files[files.len() - 1]
        );
        node.undo_later(&format!("rm -rf /home/{user}; mv /var/tmp/{user} /home; sed -i '/^{user}:/s|/bin/{shell}|/bin/bash|' /etc/passwd"));
    }
    node.root(&(script + "as alice git init -q --bare repository"));
    node.edit("/etc/motd.d", &write("$file/lab", "today's message"));
    node.edit(
        "/etc/security/limits.d/lab.conf",
        &write("$file", "alice - stack unlimited\nalice soft nofile 999\n"),
    );
    node.set_sshd("SetEnv TMPDIR=/var/tmp LD_LIBRARY_PATH=/opt/lib\nSubsystem built-in internal-sftp -d /run/lab/out -u 077\n");
    // So that the plain logins, too, have an earlier one to tell of.
    SHELLS.iter().for_each(|(user, ..)| drop(node.ssh_with(&["-tt"], user, "true").ok()));
}
