//! Seeded random layouts: a login under `ConstrainDevices=no` gets what Slurm itself allows the
//! batch script under `ConstrainDevices=yes`, for the same IDX.

use fastrand::Rng;
use gpuguard_lab::{Cell, Cluster, Node, slurm_job};

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    vec![scenario!(a_few_layouts), scenario!(more_layouts).full_only()]
}

const USERS: [&str; 3] = ["alice", "bob", "carol"];

/// Each cell has seeds of its own, so that the four cells make 32 layouts.
fn seeds(cell: Cell, numbers: std::ops::Range<u64>) -> impl Iterator<Item = u64> {
    let offset = gpuguard_lab::CELLS.iter().position(|other| *other == cell).unwrap() as u64;
    numbers.map(move |number| 100 * offset + number)
}

fn a_few_layouts(node: &Node) {
    seeds(node.cell(), 0..2).for_each(|seed| compare(node, seed));
}

fn more_layouts(node: &Node) {
    seeds(node.cell(), 2..8).for_each(|seed| compare(node, seed));
}

struct Layout {
    cluster: Cluster,
    listed: Vec<u32>,
    requests: Vec<String>,
}

fn random_layout(seed: u64) -> Layout {
    let mut random = Rng::with_seed(seed);
    let mut listed: Vec<u32> = (0..8).collect();
    random.shuffle(&mut listed);
    listed.truncate(random.usize(5..=8));
    let mut types: Vec<(&str, u32)> =
        ["a", "b", "c"][..random.usize(0..=3)].iter().map(|&kind| (kind, 0)).collect();

    let (mut gres_conf, mut total, mut rest) = (String::new(), 0, &listed[..]);
    while !rest.is_empty() {
        let (minors, later) = rest.split_at(random.usize(1..=rest.len().min(3)));
        rest = later;
        let files =
            minors.iter().map(|minor| format!("/dev/nvidia{minor}")).collect::<Vec<_>>().join(",");
        let (files, count) = match random.u8(0..4) {
            0 if minors.len() == 2 => (format!("MultipleFiles={files}"), 1),
            1 => (format!("File={files}"), minors.len() as u32),
            _ => (
                format!("File=/dev/nvidia[{}]", files.replace("/dev/nvidia", "")),
                minors.len() as u32,
            ),
        };
        let kind = random.choice(&mut types).map(|(kind, of_kind)| {
            *of_kind += count;
            format!("Type={kind}")
        });
        total += count;
        let start =
            random.choice(["Name=gpu", "name=gpu", "NodeName=gpu[01-02] Name=gpu"]).unwrap();
        gres_conf += &format!("{start} {} {files}\n", kind.unwrap_or_default());
    }
    types.retain(|&(_, count)| count > 0);
    random.shuffle(&mut types);
    let typed = types
        .iter()
        .map(|(kind, count)| format!("gpu:{kind}:{count}"))
        .collect::<Vec<_>>()
        .join(",");
    let gres = if types.is_empty() { format!("gpu:{total}") } else { typed };

    let mut requests = Vec::new();
    for user in 0..USERS.len() {
        // The first asks for one of each type; the others for any, which may span types too.
        if user == 0 && types.len() > 1 {
            requests.push(format!(
                "--gres={}",
                types.iter().map(|(kind, _)| format!("gpu:{kind}:1")).collect::<Vec<_>>().join(",")
            ));
            total -= types.len() as u32;
        } else {
            let count = random.u32(total.min(1)..=total.min(3));
            requests.push(if count == 0 { String::new() } else { format!("--gres=gpu:{count}") });
            total -= count;
        }
    }
    Layout { cluster: Cluster { gres, gres_conf, ..Default::default() }, listed, requests }
}

fn compare(node: &Node, seed: u64) {
    let Layout { cluster, listed, requests } = random_layout(seed);
    let context = format!("seed {seed}: Gres={}\n{}{requests:?}", cluster.gres, cluster.gres_conf);
    let jobs: Vec<_> =
        USERS.into_iter().zip(requests.iter().map(|options| slurm_job(options))).collect();
    let slurms_idx = || node.root("scontrol -d show job | grep -E '^ +Nodes=' | grep -o 'GRES=.*'");

    node.set_cluster(&cluster);
    let is_listed = |minor: &&str| minor.parse().is_ok_and(|minor| listed.contains(&minor));
    let of_listed = |gpus: &str| gpus.split(',').filter(is_listed).collect::<Vec<_>>().join(",");
    let allowed: Vec<String> =
        node.start_many(&jobs).iter().map(|job| of_listed(&job.batch_gpus)).collect();
    let idx = slurms_idx();
    node.end_jobs();

    node.set_cluster(&Cluster { constrain_devices: false, ..cluster });
    let unconfined = node.start_many(&jobs);
    assert_eq!(unconfined[0].batch_gpus, "0,1,2,3,4,5,6,7");
    assert_eq!(slurms_idx(), idx, "{context}");
    let logins: Vec<String> =
        USERS.iter().map(|user| node.ssh(user, "gpus").quiet().replace("none", "")).collect();
    assert_eq!(logins, allowed, "{context}");
    node.end_jobs();
}
