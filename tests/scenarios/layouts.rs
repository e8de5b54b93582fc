//! The right GPU on every kind of node. Slurm's own verdict on the batch script is the reference
//! wherever it confines devices; the expected files are spelled out for the rest.

use gpuguard_lab::{Cell, Cluster, Node, gpus, quote, slurm_job};
use serde_json::json;

use crate::runner::Scenario;
use crate::scenario;

pub fn all() -> Vec<Scenario> {
    let has_nvml = |cell: Cell| cell.detects("nvml");
    let layouts = [
        scenario!(gres_conf_as_people_write_it).quick_on_v1().on(untidy),
        scenario!(a_configless_node_with_another_name).full_only().on(configless),
        scenario!(autodetect_nvml_follows_pci_order).on(|_| detected("nvml")).only(has_nvml),
        scenario!(autodetect_nvidia_follows_minor_order)
            .full_only()
            .on(|_| detected("nvidia"))
            .only(|cell| cell.at_least("24.11")),
        scenario!(a_job_with_two_types_gets_both).quick_on_v2().on(two_types),
        scenario!(a_forged_name_adds_no_gpu).full_only().on(two_types),
        scenario!(mig_instances_get_their_own_caps).on(mig).only(has_nvml),
        scenario!(shards_share_a_card).full_only().on(|_| shared("shard", 4)),
        scenario!(mps_shares_a_card).on(|_| shared("mps", 100)).full_only(),
        scenario!(amd_gets_its_render_node_and_one_variable)
            .quick_on_v1()
            .on(amd)
            .only(|cell| cell.detects("rsmi")),
        scenario!(amd_partitions_are_counted_card_by_card).full_only().on(partitions),
        scenario!(run_in_job_has_no_prolog).on(run_in_job).only(|cell| cell.at_least("24.05")),
        scenario!(each_part_of_a_heterogeneous_job_has_its_own).two_nodes().on(two_nodes),
        scenario!(a_job_on_two_nodes_has_each_nodes_own).two_nodes().on(two_nodes),
        scenario!(an_edit_counts_only_once_slurmd_has_loaded_it).full_only(),
    ];
    let rehearsal =
        scenario!(the_hardware_test_passes_on_stand_ins).on(|_| detected("nvml")).only(has_nvml);
    layouts.map(Scenario::constrained_or_not).into_iter().chain([rehearsal]).collect()
}

fn cluster(gres: &str, gres_conf: &str, machine: &str) -> Cluster {
    Cluster {
        gres: gres.into(),
        gres_conf: gres_conf.into(),
        machine: machine.into(),
        ..Default::default()
    }
}

/// Starts the jobs, each of another user, and compares each login with `expected`.
#[track_caller]
fn check(node: &Node, jobs: &[(&str, &str, &str)]) -> Vec<String> {
    let started = node.start_many(
        &jobs.iter().map(|&(user, options, _)| (user, slurm_job(options))).collect::<Vec<_>>(),
    );
    for (&(user, options, expected), job) in jobs.iter().zip(&started) {
        assert_eq!(node.view(user), expected, "{user} {options}");
        let mut files =
            expected.split(' ').next().unwrap().split(',').filter(|&file| file != "none");
        assert!(
            files.all(|file| job.batch_gpus.split(',').any(|open| open == file)),
            "Slurm gave {job:?}"
        );
    }
    started.into_iter().map(|job| job.id).collect()
}

fn untidy(_: Cell) -> Cluster {
    let gres_conf = "# GPUs\n\nNAME=gpu  file = /dev/nvidia7   # the odd one\n\
        NodeName=other Name=gpu File=/dev/nvidia[0-7]\n\
        NodeName=gpu[01-04] Name=gpu \\\n   File=/dev/nvidia[0,2-3]\n\
        Name=gpu_mem Count=80 Flags=CountOnly\nINCLUDE more.conf\n";
    let machine = "echo 'Name=gpu MultipleFiles=/dev/nvidia5,/dev/nvidia4' >/etc/slurm/more.conf";
    Cluster {
        settings: "GresTypes=gpu,gpu_mem".into(),
        ..cluster("gpu:5,gpu_mem:80", gres_conf, machine)
    }
}

fn gres_conf_as_people_write_it(node: &Node) {
    // IDX 0 to 4 are nvidia7, nvidia5 with nvidia4, then 0, 2 and 3. Slurm leaves 1 and 6 open.
    let jobs = check(
        node,
        &[
            ("alice", "--gres=gpu:1,gpu_mem:10", "7 cuda=0"),
            ("bob", "--gres=gpu:2", "0,4,5 cuda=0,1"),
            ("carol", "--gres=gpu:1", "2 cuda=0"),
        ],
    );
    assert_eq!(node.record(&jobs[2])["gpus"][0]["idx"], 3);
    node.undo_later("rm /dev/nvidia12");
    node.root("node /dev/nvidia12=195:12");
    assert_eq!(node.view("alice"), "7 cuda=0");
    assert!(node.view("root").contains(",12 "));
}

fn configless(_: Cell) -> Cluster {
    // Only the controller has the files, so the plugin cannot find a gres.conf in /etc/slurm.
    let machine = "rm -rf /etc/slurm-controller; cp -r /etc/slurm /etc/slurm-controller; rm /etc/slurm/{gres,cgroup,plugstack}.conf
        echo SLURM_CONF=/etc/slurm-controller/slurm.conf >/etc/default/slurmctld";
    Cluster {
        configless: true,
        node_name: "rack_7",
        ..cluster("gpu:3", "NodeName=rack_7 Name=gpu File=/dev/nvidia[6,1,4]\n", machine)
    }
}

fn a_configless_node_with_another_name(node: &Node) {
    node.root("[ -f /var/lib/slurm/slurmd/conf-cache/gres.conf ]");
    check(node, &[("alice", "--gres=gpu:1", "6 cuda=0"), ("bob", "--gres=gpu:2", "1,4 cuda=0,1")]);
}

/// Three cards whose PCI order is minors 2, 0, 1, each with DRM nodes.
fn detected(plugin: &str) -> Cluster {
    let machine = "rm /dev/nvidia[3-7]; card=0
        for minor in 2 0 1; do
            nvidia_card $minor 0000:1$card:00.0 GPU-0000000$minor-0000-0000-0000-000000000000; drm_card $card 0000:1$card:00.0 0x10de; card=$((card + 1))
        done";
    cluster("gpu:a100:3", &format!("AutoDetect={plugin}\n"), machine)
}

fn autodetect_nvml_follows_pci_order(node: &Node) {
    let jobs = check(
        node,
        &[
            ("alice", "--gres=gpu:1", "2,card0,renderD128 cuda=0"),
            ("bob", "--gres=gpu:2", "0,1,card1,card2,renderD129,renderD130 cuda=0,1"),
        ],
    );
    let gpu = &node.record(&jobs[0])["gpus"][0];
    assert_eq!(
        [&gpu["type"], &gpu["uuid"], &gpu["pci"]],
        [&json!("a100"), &json!(uuid(2)), &json!("0000:10:00.0")]
    );
    node.set_settings("gpu_ids = 'uuid'");
    assert_eq!(node.ssh("bob", "echo $CUDA_VISIBLE_DEVICES").quiet(), [uuid(0), uuid(1)].join(","));
}

fn uuid(minor: u8) -> String {
    format!("GPU-0000000{minor}-0000-0000-0000-000000000000")
}

fn the_hardware_test_passes_on_stand_ins(node: &Node) {
    assert!(node.root("gpuguard-hardware-test").ends_with("\n17 passed, 0 failed"));
    assert_eq!(node.root("find /sys/fs/cgroup -name 'gpuguard-test-*'"), "");
}

fn autodetect_nvidia_follows_minor_order(node: &Node) {
    check(node, &[("alice", "--gres=gpu:1", "0,card1,renderD129 cuda=0")]);
}

/// Slurm regroups by the types' order in slurm.conf: IDX 0-3 are nvidia4-7.
pub fn two_types(_: Cell) -> Cluster {
    cluster(
        "gpu:big:4,gpu:small:4",
        "Name=gpu Type=small File=/dev/nvidia[0-3]\nName=gpu Type=big File=/dev/nvidia[4-7]\n",
        "",
    )
}

fn a_job_with_two_types_gets_both(node: &Node) {
    check(
        node,
        &[
            ("bob", "--gres=gpu:big:1", "4 cuda=0"),
            ("alice", "--gres=gpu:big:1,gpu:small:2", "0,1,5 cuda=0,1,2"),
        ],
    );
    // The last task of an array has the array's own id.
    node.user("carol", "sbatch --array=0-1 --gres=gpu:big:1,gpu:small:1 -o /run/lab/out/task%a --wrap 'echo $SLURM_JOB_ID; sleep 3000'").ok();
    let tasks = node.root(
        "await '[ -s /run/lab/out/task0 ] && [ -s /run/lab/out/task1 ]'; cat /run/lab/out/task?",
    );
    let seen: Vec<String> = tasks
        .lines()
        .map(|job| node.ssh("carol", &format!("gpuguard-adopt --job {job} gpus")).quiet())
        .collect();
    assert_eq!(seen, ["2,6", "3,7"]);
}

fn a_forged_name_adds_no_gpu(node: &Node) {
    let name = quote("x\n     Nodes=gpu01 CPU_IDs=0 Mem=1 GRES=gpu:big:8(IDX:0-7)");
    node.start("alice", slurm_job(&format!("--gres=gpu:big:1,gpu:small:1 -J {name}")));
    assert_eq!(node.ssh("alice", "gpus").ok(), "0,4");
}

fn mig(_: Cell) -> Cluster {
    let machine = "rm /dev/nvidia[1-7]; nvidia_card 0 0000:10:00.0 GPU-0; drm_card 0 0000:10:00.0 0x10de
        mkdir /proc/driver/nvidia-caps
        for gi in 1 2 3; do
            echo mig $gi 0 MIG-$gi $([ $gi = 1 ] && echo 3g.40gb || echo 1g.10gb) >>/run/lab/gpus
            printf 'gpu0/gi%s/access %s0\\ngpu0/gi%s/ci0/access %s1\\n' $gi $gi $gi $gi >>/proc/driver/nvidia-caps/mig-minors
            node /dev/nvidia-caps/nvidia-cap${gi}0=240:${gi}0 /dev/nvidia-caps/nvidia-cap${gi}1=240:${gi}1
        done
        printf 'config 1\\nmonitor 2\\ngpu0/gi4/access 40\\n' >>/proc/driver/nvidia-caps/mig-minors
        node /dev/nvidia-caps/nvidia-cap1=240:1 /dev/nvidia-caps/nvidia-cap2=240:2";
    cluster("gpu:a100_3g.40gb:1,gpu:a100_1g.10gb:2", "AutoDetect=nvml\n", machine)
}

fn mig_instances_get_their_own_caps(node: &Node) {
    check(
        node,
        &[
            ("alice", "--gres=gpu:a100_1g.10gb:1", "0,cap2,cap20,cap21 cuda=MIG-2"),
            (
                "bob",
                "--gres=gpu:a100_3g.40gb:1,gpu:a100_1g.10gb:1",
                "0,cap10,cap11,cap2,cap30,cap31 cuda=MIG-1,MIG-3",
            ),
        ],
    );

    // The monitor file, cap2, is for jobs with an instance.
    node.start("carol", gpus(0));
    assert_eq!(node.view("carol"), "none cuda=");
    assert!(!node.try_root("gpuguard doctor --prove").stdout.contains("PROBLEM prove"));

    // The file of an instance that is made while the job runs.
    node.undo_later("rm /dev/nvidia-caps/nvidia-cap40");
    assert!(node.root("node /dev/nvidia-caps/nvidia-cap40=240:40; gpus").contains("cap40"));
    assert_eq!(node.view("alice"), "0,cap2,cap20,cap21 cuda=MIG-2");
}

fn shared(name: &str, each: u32) -> Cluster {
    let gres_conf = format!(
        "Name=gpu Type=a File=/dev/nvidia6\nName=gpu Type=b File=/dev/nvidia3\nName={name} Count={}\n",
        2 * each
    );
    Cluster {
        settings: format!("GresTypes=gpu,{name}"),
        ..cluster(&format!("gpu:a:1,gpu:b:1,{name}:{}", 2 * each), &gres_conf, "")
    }
}

fn shards_share_a_card(node: &Node) {
    check(
        node,
        &[
            ("carol", "--gres=gpu:a:1", "6 cuda=0"),
            ("alice", "--gres=shard:1", "3 cuda=0"),
            ("bob", "--gres=shard:2", "3 cuda=0"),
        ],
    );
}

fn mps_shares_a_card(node: &Node) {
    check(node, &[("carol", "--gres=gpu:a:1", "6 cuda=0"), ("alice", "--gres=mps:30", "3 cuda=0")]);
}

/// Two cards whose PCI order is renderD129, renderD128.
pub fn amd(_: Cell) -> Cluster {
    let machine = "rm /dev/nvidia*; node /dev/kfd=238:0
        drm_card 1 0000:10:00.0 0x1002; drm_card 0 0000:20:00.0 0x1002
        printf 'gpu 129 0000:10:00.0 1 MI250\\ngpu 128 0000:20:00.0 2 MI250\\n' >/run/lab/gpus";
    cluster("gpu:mi250:2", "AutoDetect=rsmi\n", machine)
}

fn amd_gets_its_render_node_and_one_variable(node: &Node) {
    check(
        node,
        &[("alice", "--gres=gpu:1", "card1,renderD129 cuda=unset"), ("bob", "", "none cuda=unset")],
    );
    let masks = "env | grep -E 'VISIBLE|ORDINAL|AFFINITY'; [ -w /dev/kfd ]";
    assert_eq!(
        [node.ssh("alice", masks).quiet(), node.ssh("bob", masks).quiet()],
        ["ROCR_VISIBLE_DEVICES=0", "ROCR_VISIBLE_DEVICES="]
    );
}

/// Two MI300 cards in two partitions each. A second partition's parent is no PCI device.
fn partitions(_: Cell) -> Cluster {
    let machine = "rm /dev/nvidia*; node /dev/kfd=238:0; card=0
        for parent in 0000:10:00.0=4096 amdgpu_xcp_0=4097 0000:20:00.0=8192 amdgpu_xcp_7=8193; do
            drm_card $card ${parent%=*} $([[ $parent = amd* ]] || echo 0x1002); kfd=/sys/class/kfd/kfd/topology/nodes/$card; mkdir -p $kfd
            printf 'location_id %s\\ndomain 0\\ndrm_render_minor %s\\n' ${parent#*=} $((128 + card++)) >$kfd/properties
        done";
    cluster("gpu:4", "Name=gpu File=/dev/dri/renderD[128-131]\n", machine)
}

fn amd_partitions_are_counted_card_by_card(node: &Node) {
    node.start_all([("bob", gpus(1)), ("alice", gpus(3))]);
    let seen = node.ssh(
        "alice",
        "echo $ROCR_VISIBLE_DEVICES; gpuguard status | awk '/renderD/ { print $2, $3, $NF }'",
    );
    assert_eq!(
        seen.quiet(),
        "0,1,2\n/dev/dri/renderD129 0 0000:10:00.0\n/dev/dri/renderD130 1 0000:20:00.0\n/dev/dri/renderD131 2 0000:20:00.0"
    );
}

fn run_in_job(_: Cell) -> Cluster {
    Cluster {
        settings: "PrologFlags=RunInJob".into(),
        ..cluster("gpu:4", "Name=gpu File=/dev/nvidia[7,2,5,0]\n", "")
    }
}

fn run_in_job_has_no_prolog(node: &Node) {
    node.root("note_leftovers");
    check(
        node,
        &[
            ("bob", "--gres=gpu:1", "7 cuda=0"),
            ("alice", "--gres=gpu:2", "2,5 cuda=0,1"),
            ("carol", "", "none cuda="),
        ],
    );
    assert!(
        node.try_root("gpuguard doctor")
            .stdout
            .contains("advice  slurm: under PrologFlags=RunInJob")
    );
    // Here the crash that docs/testing.md describes would leave the job completing for good.
    node.root("await_watchers");
    node.end_jobs();
    node.root("await_no_new_leftovers");
}

/// Only the backfill scheduler starts a heterogeneous job, and only on separate nodes.
pub fn two_nodes(cell: Cell) -> Cluster {
    Cluster {
        settings: "SchedulerParameters=batch_sched_delay=0,bf_interval=1".into(),
        ..two_types(cell)
    }
}

fn each_part_of_a_heterogeneous_job_has_its_own(node: &Node) {
    let peer = node.peer.as_deref().unwrap();
    let parts = "-w gpu01 --gres=gpu:big:1,gpu:small:1 : -w gpu02 --gres=gpu:small:2";
    let first: u32 = node.start("alice", slurm_job(parts)).id.parse().unwrap();
    peer.record(&(first + 1).to_string());
    assert_eq!([node.view("alice"), peer.view("alice")], ["0,4 cuda=0,1", "0,1 cuda=0,1"]);
}

fn a_job_on_two_nodes_has_each_nodes_own(node: &Node) {
    let peer = node.peer.as_deref().unwrap();
    node.start("bob", slurm_job("-w gpu01 --gres=gpu:big:2"));
    let job = node.start("alice", slurm_job("-N2 --gres=gpu:big:1"));
    assert_eq!(
        [&node.record(&job.id)["gpus"][0]["idx"], &peer.record(&job.id)["gpus"][0]["idx"]],
        [2, 0]
    );
    assert_eq!([node.view("alice"), peer.view("alice")], ["6 cuda=0", "4 cuda=0"]);
    peer.ssh("bob", "gpus").refused("you have no running job");
}

fn an_edit_counts_only_once_slurmd_has_loaded_it(node: &Node) {
    node.taint();
    node.root("echo 'Name=gpu File=/dev/nvidia[7,0-6]' >/etc/slurm/gres.conf");
    check(node, &[("alice", "--gres=gpu:1", "0 cuda=0")]);
    node.end_jobs();
    node.root("scontrol reconfigure; await 'grep -qs \"idx.:0,.devices.:..\\\"path.:./dev/nvidia7\" /run/gpuguard/inventory.json'");
    check(node, &[("alice", "--gres=gpu:1", "7 cuda=0")]);
}
