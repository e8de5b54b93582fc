//! One QEMU machine, and ssh to it over the host's loopback.

use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::Output;
use crate::cell::{Cell, Site, cache};

const QEMU: &str = "qemu-system-x86_64";
const BOOT_PATIENCE: Duration = Duration::from_secs(300);

pub struct Vm {
    pub cell: Cell,
    /// Holds the console's log, and the `ssh_config` that has the hosts `control`, `login` and `node`.
    pub directory: PathBuf,
    /// `None` for a machine that is kept running between runs.
    qemu: Option<Child>,
}

impl Vm {
    /// Starts gpu01, or gpu02 or the hard site's head, on a copy of the image that is thrown away. `cable` is the port on
    /// the host's loopback that joins the two.
    pub fn start(cell: Cell, number: u8, cable: Option<u16>, keep: bool) -> Self {
        let name = if keep { "kept".to_owned() } else { std::process::id().to_string() };
        let directory = cache().join(format!("nodes/{}-{number}-{name}", cell.name));
        let mut vm = Self { cell, directory, qemu: None };
        if keep && vm.directory.exists() && vm.control("true").status == 0 {
            return vm;
        }
        // A kept machine leaves its host key behind, and the image may be another by now.
        let _ = std::fs::remove_dir_all(&vm.directory);
        std::fs::create_dir_all(&vm.directory).unwrap();
        let ports = free_ports::<2>();
        vm.write_ssh_config(ports);
        let mut qemu = vm.qemu_command(number, cable, ports, keep);
        let child = qemu
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn()
            .expect("QEMU could not be started");
        vm.qemu = (!keep).then_some(child);
        if let (1, Some(port)) = (number, cable) {
            await_listener(port);
        }
        vm
    }

    fn qemu_command(
        &self,
        number: u8,
        cable: Option<u16>,
        [control, node]: [u16; 2],
        keep: bool,
    ) -> Command {
        let image = self.cell.image_directory();
        let mut qemu = Command::new("setpriv");
        if keep {
            qemu.process_group(0).stderr(Stdio::null());
        } else {
            qemu.args(["--pdeathsig", "KILL"]);
        }
        let accelerator = if kvm_works(self.cell) {
            "-accel kvm -cpu host"
        } else {
            "-accel tcg,thread=multi -cpu qemu64"
        };
        let cgroups = if self.cell.v1 { "systemd.unified_cgroup_hierarchy=0" } else { "" };
        let security = if self.cell.site == Site::Selinux { "security=selinux" } else { "audit=0" };
        let host = match (number, self.cell.site) {
            (2, Site::Hard) => "head".to_owned(),
            _ => format!("gpu0{number}"),
        };
        qemu.arg(QEMU).args(accelerator.split(' '));
        qemu.args("-smp 2 -m 3G -display none -device virtio-rng-pci".split(' '));
        qemu.arg("-kernel").arg(image.join("vmlinuz")).arg("-initrd").arg(image.join("initrd"));
        // "norandmaps": the emulator reuses translated code only at the same address. It halves the time.
        // "panic": an emulated CPU can miss the kernel's patching of its own code, which ends a rare boot.
        qemu.arg("-append").arg(format!(
            "root=/dev/vda rw console=ttyS0 quiet mitigations=off net.ifnames=0 {security} apparmor=0 norandmaps \
             panic=-1 systemd.hostname={host} {cgroups}"
        ));
        qemu.arg("-serial").arg(format!("file:{}/console", self.directory.display()));
        qemu.arg("-drive")
            .arg(format!("file={}/base.img,format=raw,if=virtio,snapshot=on", image.display()));
        // "restrict": the guest reaches nothing outside itself.
        qemu.arg("-nic").arg(format!(
            "user,model=virtio-net-pci,restrict=on,hostfwd=tcp:127.0.0.1:{control}-:2200,hostfwd=tcp:127.0.0.1:{node}-:22"
        ));
        let link = match cable {
            Some(port) => format!(
                "socket,{}=127.0.0.1:{port}",
                if number == 1 { "listen" } else { "connect" }
            ),
            None => "user,restrict=on".to_owned(),
        };
        qemu.arg("-nic").arg(format!("{link},model=virtio-net-pci,mac=52:54:00:00:05:0{number}"));
        qemu
    }

    fn write_ssh_config(&self, [control, node]: [u16; 2]) {
        let (key, directory) = (self.cell.image_directory().join("key"), self.directory.display());
        let config = format!(
            "Host control\n Port {control}\n User root\n ControlMaster auto\n ControlPath {directory}/control\n \
             ControlPersist 600\n ServerAliveInterval 10\nHost login\n Port {control}\nHost *\n HostName 127.0.0.1\n Port {node}\n IdentityFile {}\n \
             IdentitiesOnly yes\n StrictHostKeyChecking no\n UserKnownHostsFile {directory}/known_hosts\n HostKeyAlias lab\n \
             KexAlgorithms curve25519-sha256\n ConnectTimeout 60\n BatchMode yes\n",
            key.display()
        );
        std::fs::write(self.ssh_config(), config).unwrap();
    }

    pub fn ssh_config(&self) -> PathBuf {
        self.directory.join("ssh_config")
    }

    pub fn wait_until(&self, condition: &str) {
        let deadline = Instant::now() + BOOT_PATIENCE;
        while self.control(condition).status != 0 {
            let console =
                || std::fs::read_to_string(self.directory.join("console")).unwrap_or_default();
            assert!(
                Instant::now() < deadline,
                "the node did not come up; its console:\n{}",
                console()
            );
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    /// `program` is ssh, or one that takes `-F` as it does. No call can hang a test for ever.
    pub fn client(&self, program: &str) -> Command {
        let mut command = Command::new("timeout");
        command
            .args(["--foreground", "3000", program, "-F"])
            .arg(self.ssh_config())
            .env_remove("SSH_AUTH_SOCK");
        command
    }

    pub fn control(&self, command: &str) -> Output {
        self.control_with_input(command, &[])
    }

    pub fn control_with_input(&self, command: &str, input: &[u8]) -> Output {
        Output::of(self.client("ssh").args(["control", command]), input)
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        if let Some(qemu) = &mut self.qemu {
            let _ = qemu.kill();
            let _ = qemu.wait();
            let _ = std::fs::remove_dir_all(&self.directory);
        }
    }
}

fn await_listener(port: u16) {
    let listening = format!("0100007F:{port:04X} 00000000:0000 0A");
    let is_listening = || std::fs::read_to_string("/proc/net/tcp").unwrap().contains(&listening);
    let mut tries = (0..600).inspect(|_| std::thread::sleep(Duration::from_millis(100)));
    assert!(tries.any(|_| is_listening()), "gpu01 did not open its end of the cable");
}

pub fn free_ports<const COUNT: usize>() -> [u16; COUNT] {
    [(); COUNT]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|listener| listener.local_addr().unwrap().port())
}

/// /dev/kvm can exist and still not run a guest, so a kernel must boot as far as its root mount.
fn kvm_works(cell: Cell) -> bool {
    static WORKS: OnceLock<bool> = OnceLock::new();
    *WORKS.get_or_init(|| {
        let mut probe = Command::new("timeout");
        probe
            .args(["5", QEMU])
            .args("-accel kvm -cpu host -m 256 -display none -no-reboot -serial stdio".split(' '));
        probe
            .arg("-kernel")
            .arg(cell.image_directory().join("vmlinuz"))
            .args(["-append", "console=ttyS0 panic=-1"]);
        Output::of(&mut probe, &[]).stdout.contains("Unable to mount root")
    })
}
