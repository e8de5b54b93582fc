//! Puts the lab's own files and gpuguard's programs on a node. Neither enables anything.

use std::path::Path;
use std::process::Command;

use crate::vm::Vm;
use crate::{Output, repository};

pub fn install(vm: &Vm) {
    let stage = tempfile::tempdir().unwrap();
    let mut make = Command::new("make");
    make.current_dir(repository())
        .args(["-s", "install-built"])
        .arg(format!("SLURM_RELEASE={}", vm.cell.release));
    Output::of(make.arg(format!("DESTDIR={}", stage.path().display())), &[]).ok();

    let put = |from: &str, to: &str| {
        let mut install = Command::new("install");
        Output::of(install.arg("-D").arg(repository().join(from)).arg(stage.path().join(to)), &[])
            .ok();
    };
    put("tests/guest/lab.sh", "usr/local/lib/lab.sh");
    put("tests/guest/gpus", "usr/local/bin/gpus");
    put("tests/guest/nvidia-smi", "usr/local/bin/nvidia-smi");
    put("target/release/gpuguard-hardware-test", "usr/local/bin/gpuguard-hardware-test");
    put("tests/guest/tmpfiles.conf", "etc/tmpfiles.d/lab.conf");
    for library in ["libnvidia-ml.so", "libnvidia-ml.so.1", "librocm_smi64.so", "libcuda.so.1"] {
        put("target/release/libvendor_stand_in.so", &format!("usr/lib/x86_64-linux-gnu/{library}"));
    }
    vm.control_with_input("tar -x -C / --no-overwrite-dir", &archive(stage.path())).ok();
    // The files as Debian ships them, which each setup starts from.
    vm.control("chmod 644 /etc/tmpfiles.d/lab.conf; [ -d /etc/pam.d.stock ] || cp -a /etc/pam.d /etc/pam.d.stock").ok();
}

fn archive(directory: &Path) -> Vec<u8> {
    let tar = Command::new("tar")
        .args(["-c", "--owner=0", "--group=0", "-C"])
        .arg(directory)
        .arg(".")
        .output()
        .unwrap();
    assert!(tar.status.success());
    tar.stdout
}
