//! `make bench`: gpuguard beside pam_slurm_adopt, on one node. docs/performance.md has the method.

mod logins;
mod samples;

use std::process::ExitCode;

use gpuguard_lab::{CELLS, Cell, Cluster, Mode, Node, Setup, gpus};
use samples::{Samples, Spread};

type Part = (&'static str, fn(&Node));

const PARTS: [Part; 10] = [
    ("added", added_time),
    ("crowd", alone_or_among_32),
    ("many", one_job_or_a_hundred),
    ("ssh", logins::one_at_a_time),
    ("burst", logins::all_at_once),
    ("launch", job_and_step_launches),
    ("array", an_array),
    ("steps", a_thousand_steps),
    ("memory", memory),
    ("fence", fence),
];
const ROUNDS: usize = 21;
/// Each mode's name, its way in bench.sh, and the same call with no guard.
const MODES: [(&str, &str, &str); 2] =
    [("PAM mode", "pam", "bare_stack"), ("ForceCommand mode", "force_command", "bare_shell")];

fn main() -> ExitCode {
    let (flags, wanted): (Vec<String>, _) =
        std::env::args().skip(1).partition(|word| word == "--keep");
    if let [option, prefix] = &wanted[..]
        && option == "--pbs"
    {
        let [cell, _] = Cell::with_pbs(prefix.as_ref()).unwrap();
        cell.build_image();
        beside_pbs_attach(&Node::boot(cell, !flags.is_empty()));
        return ExitCode::SUCCESS;
    }
    if let Some(unknown) = wanted.iter().find(|word| PARTS.iter().all(|(name, _)| name != word)) {
        eprintln!(
            "no part is called {unknown}; there are {}",
            PARTS.map(|(name, _)| name).join(", ")
        );
        return ExitCode::from(2);
    }
    let [cell, ..] = CELLS;
    cell.build_image();
    println!(
        "Booting a node with Slurm {}. Figures are medians, with their quartiles.",
        cell.release
    );
    let node = Node::boot(cell, !flags.is_empty());
    node.set_up(&Setup { cluster: Cluster::default(), mode: Mode::ForceCommand });
    bench(&node, "prepare");
    for (_, part) in
        PARTS.iter().filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| word == name))
    {
        part(&node);
        node.tidy();
    }
    ExitCode::SUCCESS
}

#[track_caller]
fn bench(node: &Node, script: &str) -> String {
    node.root(&format!("{}\n{script}", include_str!("../../../guest/bench.sh")))
}

fn added_time(node: &Node) {
    let measure = |title: &str| {
        // A new job each time, since this slurmstepd keeps a thread for each login that it has had.
        let job = bench(node, "add_job; echo $job");
        let stepd = &node.record(&job)["supervisor"];
        let rows = [
            ("the floor", "floor", "bare_program"),
            ("pam_slurm_adopt", "peer", "bare_stack"),
            ("PAM mode", "pam", "bare_stack"),
            ("ForceCommand mode", "force_command", "bare_shell"),
            ("  PAM's account phase", "account", "bare_stack"),
            ("  loading the module", "module", "bare_stack"),
            ("  pam_succeed_if", "exemptions", "bare_stack"),
            ("  one idle child", "child", "bare_program"),
            ("  a second bash", "second_shell", "bare_shell"),
            ("srun --overlap", "srun", "bare_program"),
        ];

        let ways: String = rows.iter().map(|(_, way, _)| format!(" {way}")).collect();
        let samples = Samples::parse(&bench(
            node,
            &format!(
                "job={job} socket={} stepd={}; interleave {ROUNDS} bare_program bare_stack bare_shell{ways}",
                stepd["socket"], stepd["pid"]
            ),
        ));
        node.root(&format!(
            "await_watchers; scancel {job}; await '[ ! -e /run/gpuguard/jobs/1000/{job}.json ]'"
        ));
        println!("\nAdded to a login, {title}: ms, and as a share of pam_slurm_adopt's");
        for (name, way, baseline) in rows {
            let added = samples.added(way, baseline);
            let share = added.median / samples.added("peer", "bare_stack").median;
            println!("  {name:24}{:20}{share:.2}", added.to_string());
        }
    };
    measure("1 job");
    node.root("mount -o remount,favordynmods /sys/fs/cgroup");
    measure("1 job, cgroups mounted with favordynmods");
    node.root("mount -o remount,nsdelegate,memory_recursiveprot --options-mode=ignore /sys/fs/cgroup; ! grep favordynmods /proc/mounts");
}

/// Two users take turns on one node, so that the machine's changing speed is the same for both.
/// pam_slurm_adopt is left out, since among several jobs it needs a real connection.
fn one_job_or_a_hundred(node: &Node) {
    let ways = "bare_stack bare_shell pam force_command pam_for_bob force_command_for_bob";
    let script = format!("add_jobs bob 100; add_jobs alice 1; interleave {} {ways}", 3 * ROUNDS);
    let samples = Samples::parse(&bench(node, &script));
    println!("\nAdded to a login: ms for a user with 1 job, and for one with 100");
    for (name, way, baseline) in MODES {
        let [one, many] = [way, &format!("{way}_for_bob")].map(|way| samples.added(way, baseline));
        print_growth(name, one, many);
    }
}

/// Another user's jobs come and go, so that the machine's changing speed meets both sides alike.
fn alone_or_among_32(node: &Node) {
    let script = "time_crowds 9 bare_stack bare_shell peer pam force_command";
    let samples = Samples::parse(&bench(node, script));
    println!("\nAdded to a login: ms with 1 job on the node, and with 31 more of another user's");
    for (name, way, baseline) in
        [("pam_slurm_adopt", "peer", "bare_stack")].into_iter().chain(MODES)
    {
        let crowded = samples.added(&format!("{way}_crowded"), &format!("{baseline}_crowded"));
        print_growth(name, samples.added(way, baseline), crowded);
    }
}

fn print_growth(name: &str, few: Spread, many: Spread) {
    let more = (many.median / few.median - 1.0) * 100.0;
    println!("  {name:24}{:20}{:20}{more:+.0}%", few.to_string(), many.to_string());
}

fn beside_pbs_attach(node: &Node) {
    node.set_up(&Setup { cluster: Cluster::default(), mode: Mode::ForceCommand });
    let job = node.start("alice", gpus(1)).id;
    let rows = [("pbs_attach alone", "pbs_attach", "bare_true"), MODES[0], MODES[1]];
    let ways: String = rows.iter().map(|(_, way, baseline)| format!(" {way} {baseline}")).collect();
    let samples =
        Samples::parse(&bench(node, &format!("prepare; job={job}; interleave {ROUNDS}{ways}")));
    println!("Added to a login under PBS: ms");
    rows.iter()
        .for_each(|(name, way, baseline)| println!("  {name:24}{}", samples.added(way, baseline)));
    node.tidy();
}

fn job_and_step_launches(node: &Node) {
    let samples = Samples::parse(&bench(node, &format!("time_launches {ROUNDS}")));
    println!("\nUntil the first task runs: ms without the plugin, and ms more with it");
    for launched in ["job", "step"] {
        let [without, with] = ["without", "with"].map(|side| format!("{launched}-{side}"));
        let (own, added) = (samples.of(&without), samples.added(&with, &without));
        let share = added.median / own.median * 100.0;
        println!("  a {launched:22}{:24}{:24}{share:+.1}%", own.to_string(), added.to_string());
    }
}

fn an_array(node: &Node) {
    let samples = Samples::parse(&bench(node, "time_arrays 3"));
    let [without, with] = ["without", "with"].map(|side| samples.of(side));
    let more = (with.median / without.median - 1.0) * 100.0;
    println!(
        "\nUntil all 48 jobs of an array run, in ms: {without} without the plugin, {with} with it, {more:+.1}%"
    );
}

fn a_thousand_steps(node: &Node) {
    let sizes = bench(
        node,
        "add_job; size() { await '! grep -q \"steps.:{.[0-9]\" /run/gpuguard/jobs/1000/$job.json'; stat -c %s /run/gpuguard/jobs/1000/$job.json; }
         size; seq 999 | as alice xargs -P 3 -I N srun --jobid $job --overlap true; size",
    );
    println!("\nThe record's bytes after 1 step, and after 1,000: {}", sizes.replace('\n', ", "));
}

fn memory(node: &Node) {
    let peak =
        bench(node, "add_job; as alice gpuguard-stopwatch peak-kib gpuguard-adopt --job $job true");
    let mut login = node.ssh_in_background("alice", "exec cat");
    node.wait_for("pgrep -xu alice cat");
    let resident = node.try_root("pgrep -c gpuguard").stdout;
    println!(
        "\nThe helper's peak: {peak} KiB. Processes of ours during a login: {}",
        resident.trim()
    );
    login.wait().unwrap();
}

fn fence(node: &Node) {
    let script = format!(
        "cd /sys/fs/cgroup; mkdir -p bench user.slice/bench
         for _ in $(seq {ROUNDS}); do for place in $(shuf -e bench user.slice/bench); do
             (echo $BASHPID >$place/cgroup.procs; echo $place $(as alice gpuguard-stopwatch nanoseconds-per-open))
         done; done; rmdir bench user.slice/bench"
    );
    let samples = Samples::parse(&node.root(&script));
    let (outside, inside) = (samples.of("bench"), samples.of("user.slice/bench"));
    let more = samples.added("user.slice/bench", "bench").median / outside.median * 100.0;
    println!(
        "\nOpening /dev/null, in microseconds: {outside:.1} outside the fence, {inside:.1} inside, {more:+.1}%"
    );
}
