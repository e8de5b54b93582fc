//! `make test-hardware`: the inventory and the device filter against a real NVIDIA driver.
//!
//! It needs root and no Slurm. It changes no GPU setting, and filters only cgroups that it makes.

mod cuda;

use std::error::Error;
use std::process::{Command, ExitCode};

use gpuguard_core::gpu::driver::Drivers;
use gpuguard_core::gpu::variables;
use gpuguard_core::{
    Cgroup, Device, Exemptions, Filter, Gpu, GpuIds, Idx, Inventory, Tree, Version, devices_root,
};
use gpuguard_guard::{v1, v2};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<ExitCode> {
    if std::env::args().nth(1).as_deref() == Some("--cuda") {
        cuda::usable_devices()?.iter().for_each(|uuid| println!("{uuid}"));
        return Ok(ExitCode::SUCCESS);
    }
    // Asked first, since the driver may not know a UUID before something has woken the GPU.
    let query = ["--query-gpu=uuid,pci.bus_id", "--format=csv,noheader"];
    let smi = Command::new("nvidia-smi")
        .args(query)
        .output()
        .map_err(|error| format!("cannot run nvidia-smi: {error}"))?;
    let inventory = inventory();
    if inventory.gpus.is_empty() {
        return Err("no NVIDIA GPU can be opened here".into());
    }
    let (mut passed, mut failed) = (0, 0);
    let mut check = |what: String, mut seen: Vec<String>, mut expected: Vec<String>| {
        seen.sort();
        expected.sort();
        if seen == expected {
            passed += 1;
            println!("ok      {what}: {seen:?}");
        } else {
            failed += 1;
            println!("FAILED  {what}: {seen:?} instead of {expected:?}");
        }
    };

    let uuid = |gpu: &Gpu| gpu.uuid.clone().unwrap_or_default();
    // nvidia-smi pads the PCI domain to eight digits.
    let ours = inventory
        .gpus
        .iter()
        .map(|gpu| format!("{}, {:0>16}", uuid(gpu), gpu.pci.clone().unwrap_or_default()));
    let theirs = String::from_utf8_lossy(&smi.stdout).to_lowercase();
    check(
        "inventory".into(),
        ours.map(|line| line.to_lowercase()).collect(),
        theirs.lines().map(Into::into).collect(),
    );

    for allowed in inventory.gpus.chunks(1).chain([&[][..]]) {
        let cage = Cage::new(&Filter::deny_all_gpus(&inventory).except(allowed))?;
        let expected: Vec<String> = allowed.iter().map(uuid).collect();
        let behind = allowed
            .first()
            .map_or("no GPU".into(), |gpu| gpu.devices[0].path.display().to_string());
        let smi = cage.uuids_from(cage.command("nvidia-smi").args(query))?;
        check(format!("nvidia-smi with {behind}"), smi, expected.clone());
        // With no mask, only the kernel stands between CUDA and the other cards.
        let masks = [GpuIds::Ordinal, GpuIds::Uuid]
            .map(|ids| variables::masks(allowed, &inventory.vendors(), ids));
        for masks in [Vec::new()].into_iter().chain(masks) {
            let mut probe = cage.command(&std::env::current_exe()?.to_string_lossy());
            probe.arg("--cuda").env_remove("CUDA_VISIBLE_DEVICES").envs(masks.clone());
            check(
                format!("CUDA with {behind} and {masks:?}"),
                cage.uuids_from(&mut probe)?,
                expected.clone(),
            );
        }
    }
    println!("{passed} passed, {failed} failed");
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The cards that this process may open, described as the plugin would describe them.
fn inventory() -> Inventory {
    let drivers = Drivers::of_this_node();
    let cards = drivers.nvidia_cards().into_iter();
    let devices =
        cards.filter_map(|card| Device::at(format!("/dev/nvidia{}", card.minor).as_ref()));
    let mut gpus: Vec<Gpu> = devices
        .filter(Device::is_reachable)
        .zip(0..)
        .map(|(device, idx)| Gpu::new(Idx(idx), vec![device]))
        .collect();
    drivers.describe(&mut gpus);
    Inventory { gpus, ..Inventory::default() }
}

/// A filtered cgroup below this process's own, removed when it is dropped.
struct Cage(Cgroup);

impl Cage {
    fn new(filter: &Filter) -> Result<Self> {
        let root = devices_root();
        let own = Cgroup::all_of("self")?
            .into_iter()
            .find(|cgroup| cgroup.hierarchy == root.hierarchy)
            .filter(|own| own.directory().exists());
        // A container may see its own cgroup as the root.
        let cgroup = own.unwrap_or(root).child(format!("gpuguard-test-{}", std::process::id()));
        cgroup.create()?;
        let cage = Self(cgroup);
        match Version::of_this_node() {
            Version::V1 => v1::apply(&cage.0, filter)?,
            Version::V2 => v2::apply(&cage.0, filter, &Exemptions::default())?,
        }
        Ok(cage)
    }

    fn command(&self, program: &str) -> Command {
        let mut shell = Command::new("sh");
        shell
            .args(["-c", r#"echo $$ >"$0/cgroup.procs" || exit 125; exec "$@""#])
            .arg(self.0.directory())
            .arg(program);
        shell
    }

    /// nvidia-smi fails when it sees no GPU, so only a failure to enter the cage is an error.
    fn uuids_from(&self, command: &mut Command) -> Result<Vec<String>> {
        let output = command.stderr(std::process::Stdio::inherit()).output()?;
        if output.status.code() == Some(125) {
            return Err(format!("cannot enter {}", self.0.directory().display()).into());
        }
        let text = String::from_utf8_lossy(&output.stdout);
        Ok(text
            .split([',', '\n'])
            .filter(|word| word.starts_with("GPU-"))
            .map(Into::into)
            .collect())
    }
}

impl Drop for Cage {
    fn drop(&mut self) {
        self.0.remove().unwrap_or_else(|error| eprintln!("{error}"));
    }
}
