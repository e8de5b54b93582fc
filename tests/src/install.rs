//! Puts the lab's own files and gpuguard's package on a node. Neither enables anything.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::vm::Vm;
use crate::{Output, repository};

/// Where the node keeps the package.
pub const PACKAGE: &str = "/var/tmp/gpuguard.deb";
/// Only where sshd has penalties.
pub const PENALTY_EXEMPTIONS: &str = "/etc/ssh/sshd_config.d/lab-penalties.conf";

/// The file with this extension that `make package` wrote.
pub fn package(extension: &str) -> PathBuf {
    let files = std::fs::read_dir(repository().join("dist")).into_iter().flatten().flatten();
    let mut paths = files.map(|file| file.path());
    paths
        .find(|path| path.extension().is_some_and(|its| its == extension))
        .expect("run make package")
}

/// The .deb of the first release, which is built once from git's history.
pub fn first_release() -> PathBuf {
    static BUILDING: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _alone = BUILDING.lock();
    let file = crate::cell::cache().join("first-release.deb");
    Output::of(
        Command::new(repository().join("tests/host/build-release")).arg("80f8fc2").arg(&file),
        &[],
    )
    .ok();
    file
}

pub fn install(vm: &Vm) {
    let stage = tempfile::tempdir().unwrap();
    let put = |from: &dyn AsRef<Path>, to: &str| {
        let mut install = Command::new("install");
        Output::of(install.arg("-D").arg(repository().join(from)).arg(stage.path().join(to)), &[])
            .ok();
    };
    // To see a scenario fail on an earlier release.
    let other = std::env::var_os("GPUGUARD_LAB_PACKAGE").map(PathBuf::from);
    put(&other.unwrap_or_else(|| package("deb")), &PACKAGE[1..]);
    put(&"tests/guest/lab.sh", "usr/local/lib/lab.sh");
    vm.cell.pbs.into_iter().for_each(|_| put(&"tests/guest/pbs.sh", "usr/local/lib/pbs.sh"));
    for event in ["begin", "launch", "suspend", "resume", "deleted", "out-of-time", "periodic"] {
        put(&format!("tests/pbs-events/{event}"), &format!("usr/local/lib/pbs-events/{event}"));
    }
    put(&"tests/guest/tmpfiles.conf", "etc/tmpfiles.d/lab.conf");
    for script in ["gpus", "nvidia-smi", "facts", "container", "replay"] {
        put(&format!("tests/guest/{script}"), &format!("usr/local/bin/{script}"));
    }
    for program in ["gpuguard-hardware-test", "gpuguard-stopwatch"] {
        put(&format!("target/portable/{program}"), &format!("usr/local/bin/{program}"));
    }
    for library in ["libnvidia-ml.so", "libnvidia-ml.so.1", "librocm_smi64.so", "libcuda.so.1"] {
        put(
            &"target/portable/libvendor_stand_in.so",
            &format!("usr/lib/x86_64-linux-gnu/{library}"),
        );
    }
    unpack(vm, stage.path());
    vm.cell.own_slurm.into_iter().for_each(|prefix| use_own_slurm(vm, prefix));
    vm.cell.pbs.into_iter().for_each(|prefix| {
        if vm.control("[ -e /etc/pbs.conf ]").status != 0 {
            copy_prefix(vm, prefix, &["--exclude=*.a"]);
        }
    });
    // The files as Debian ships them, which each setup starts from.
    vm.control("chmod 644 /etc/tmpfiles.d/lab.conf; [ -d /etc/pam.d.stock ] || cp -a /etc/pam.d /etc/pam.d.stock").ok();
    // As doctor advises: sshd would shut the host out after a scenario's refusals.
    let exempt = "PerSourcePenaltyExemptList=10.0.0.0/8,127.0.0.1,::1";
    vm.control(&format!(
        "! sshd -t -o {exempt} || echo {exempt} >{PENALTY_EXEMPTIONS}; systemctl restart ssh"
    ))
    .ok();
    vm.control(&format!("dpkg --force-unsafe-io -i {PACKAGE}")).ok();
}

fn copy_prefix(vm: &Vm, prefix: &str, exclusions: &[&str]) {
    let mut tar = Command::new("tar");
    let tar = tar
        .args(["-c", "--owner=0", "--group=0"])
        .args(exclusions)
        .args(["-C", prefix, "."])
        .output()
        .unwrap();
    assert!(tar.status.success());
    let prefix = crate::quote(prefix);
    vm.control_with_input(&format!("mkdir -p {prefix}; tar -x -C {prefix}"), &tar.stdout).ok();
}

fn use_own_slurm(vm: &Vm, prefix: &str) {
    copy_prefix(vm, prefix, &["--exclude=./etc", "--exclude=*.a"]);
    let prefix = crate::quote(prefix);
    let notifies = vm.cell.at_least("23.11");
    vm.control(&format!("set -e; . /usr/local/lib/lab.sh; use_own_slurm {prefix} {notifies}")).ok();
}

/// Copies the tree under `directory` onto the node's root.
pub(crate) fn unpack(vm: &Vm, directory: &Path) {
    let mut tar = Command::new("tar");
    let tar =
        tar.args(["-c", "--owner=0", "--group=0", "-C"]).arg(directory).arg(".").output().unwrap();
    assert!(tar.status.success());
    vm.control_with_input("tar -x -C / --no-overwrite-dir", &tar.stdout).ok();
}
