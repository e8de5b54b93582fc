//! The output of `slurmd -G`: Slurm's own answer to which files each IDX means.
//!
//! Its lines come in IDX order. Their `Index=` field is only the digits of a file name.

use std::collections::BTreeMap;
use std::path::Path;

use gpuguard_core::{Device, Error, Gpu, Idx, Inventory, Result, Vendor, fail};

use crate::hostlist;

/// The resources that hand out parts of GPUs.
const SHARING: [&str; 2] = ["shard", "mps"];

/// `device_at` gives the device behind a path. A listed file that is no character device keeps its
/// IDX, as it does in Slurm, and has nothing to open.
pub fn parse(report: &str, device_at: impl Fn(&Path) -> Option<Device>) -> Result<Inventory> {
    let mut units: BTreeMap<String, Vec<Unit<'_>>> = BTreeMap::new();
    for line in
        report.lines().filter_map(|line| line.split_once("Gres Name=")).map(|(_, line)| line)
    {
        let name = line.split(' ').next().unwrap_or_default().to_lowercase();
        if name == "gpu" || SHARING.contains(&name.as_str()) {
            let of_this_name = units.entry(name.clone()).or_default();
            of_this_name.extend(Unit::all_in(line, name == "gpu")?);
        }
    }
    let cards = units.remove("gpu").unwrap_or_default();
    let idx_of = |share: &Unit<'_>| {
        cards.iter().zip(0..).find(|(card, _)| card.files == share.files).map(|(_, idx)| Idx(idx))
    };
    let gpu = |(unit, idx): (&Unit<'_>, u32)| Gpu {
        kind: field(unit.line, "Type=").map(str::to_owned),
        vendor: unit.vendor_by_flags(),
        uuid: unit.unique_id(report),
        ..Gpu::new(
            Idx(idx),
            unit.files.iter().filter_map(|file| device_at(Path::new(file))).collect(),
        )
    };
    let shares = units.iter().map(|(name, its)| (name.clone(), its.iter().map(idx_of).collect()));
    Ok(Inventory {
        shares: shares.collect(),
        gpus: cards.iter().zip(0..).map(gpu).collect(),
        constrained: None,
    })
}

/// What takes one index.
struct Unit<'a> {
    line: &'a str,
    files: Vec<String>,
}

impl<'a> Unit<'a> {
    fn all_in(line: &'a str, is_gpu: bool) -> Result<Vec<Self>> {
        let Some(list) = field(line, "File=") else { return Ok(Vec::new()) };
        let files = hostlist::expand(list)?;
        let count = field(line, "Count=").and_then(|count| count.parse::<usize>().ok());
        let count = count.ok_or_else(|| Error(format!("slurmd -G gave no count in {line:?}")))?;
        // Older releases print no flag for MultipleFiles. Slurm gives each share a line of its own.
        if !is_gpu || count == 1 {
            return Ok(vec![Self { line, files }]);
        }
        if count != files.len() {
            fail!("slurmd -G gave {count} GPUs for the {} files {list}", files.len());
        }
        Ok(files.into_iter().map(|file| Self { line, files: vec![file] }).collect())
    }

    /// Without AutoDetect or `Flags=` every vendor's flag is on, which says nothing.
    fn vendor_by_flags(&self) -> Option<Vendor> {
        let flags = field(self.line, "Flags=")?;
        let known = [
            ("ENV_NVML", Vendor::Nvidia),
            ("ENV_RSMI", Vendor::Amd),
            ("ENV_ONEAPI", Vendor::Intel),
        ];
        let mut named = known.into_iter().filter(|(flag, _)| flags.contains(flag));
        named.next().filter(|_| named.next().is_none()).map(|(_, vendor)| vendor)
    }

    /// Only NVML knows a MIG instance's UUID, and the verbose report passes it on.
    fn unique_id(&self, report: &str) -> Option<String> {
        let files = field(self.line, "File=");
        let mut details = report
            .lines()
            .filter(|line| line.contains("GRES[gpu]") && field(line, "File:") == files);
        details.find_map(|line| field(line, "UniqueId:")).map(str::to_owned)
    }
}

fn field<'a>(line: &'a str, key: &str) -> Option<&'a str> {
    line.split(' ').find_map(|word| word.strip_prefix(key)).filter(|value| *value != "(null)")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use gpuguard_core::fixtures::device;

    fn parsed(report: &str) -> Result<Inventory> {
        parse(report, |path| Some(device(path.to_str()?, 195, 0)))
    }

    fn files(inventory: &Inventory) -> Vec<Vec<String>> {
        let paths = |gpu: &Gpu| {
            gpu.devices.iter().map(|device| device.path.display().to_string()).collect()
        };
        inventory.gpus.iter().map(paths).collect()
    }

    #[test]
    fn other_resources_take_no_idx_and_multiple_files_take_one() {
        let inventory = parsed(
            "slurmd: Gres Name=gpu_mem Type=(null) Count=80 ID=1 Links=(null) Flags=CountOnly\n\
             slurmd:     GRES[gpu] Type:1g Count:1 Cores(2):(null)  Links:(null) Flags:X File:/a,/b UniqueId:MIG-x\n\
             slurmd: Gres Name=gpu Type=1g Count=1 Index=9 ID=2 File=/a,/b Links=(null) Flags=HAS_FILE,ENV_NVML\n\
             slurmd: Gres Name=gpu Type=(null) Count=2 ID=2 File=/c[7,2] Links=(null) Flags=ENV_NVML,ENV_RSMI\n\
             slurmd: Gres Name=shard Type=(null) Count=4 Index=2 ID=3 File=/c2 Links=(null) Flags=HAS_FILE\n",
        )
        .unwrap();
        assert_eq!(files(&inventory), [vec!["/a", "/b"], vec!["/c7"], vec!["/c2"]]);
        assert_eq!(inventory.gpus[0].uuid.as_deref(), Some("MIG-x"));
        assert_eq!(
            (inventory.gpus[0].vendor, inventory.gpus[1].vendor),
            (Some(Vendor::Nvidia), None)
        );
        assert_eq!(inventory.shares["shard"], [Some(Idx(2))]);
    }

    #[test]
    fn a_line_that_cannot_be_counted_fails_the_whole_report() {
        assert!(parsed("Gres Name=gpu Type=a Count=2 File=/c[0-2]").is_err());
        assert!(parsed("Gres Name=gpu Type=a File=/c0").is_err());
    }

    proptest! {
        #[test]
        fn idx_is_the_position_and_never_the_minor(minors in Just((0..16).collect::<Vec<u32>>()).prop_shuffle()) {
            let line = |minor: &u32| format!("Gres Name=gpu Type=t Count=1 Index={minor} File=/dev/nvidia{minor}\n");
            let inventory = parsed(&minors.iter().map(line).collect::<String>()).unwrap();
            let expected: Vec<_> = minors.iter().map(|minor| vec![format!("/dev/nvidia{minor}")]).collect();
            prop_assert_eq!(files(&inventory), expected);
            prop_assert!(inventory.gpus.iter().zip(0..).all(|(gpu, position)| gpu.idx == Idx(position)));
        }
    }
}
