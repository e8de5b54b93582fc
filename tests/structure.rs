//! The shape of the code that SECURITY.md and CONTRIBUTING.md promise, where the compiler cannot hold it.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use gpuguard_lab::{Output, repository};

const CRATES: [&str; 11] = [
    "adopt-helper",
    "gpuguard-cli",
    "libraries/core",
    "libraries/guard",
    "libraries/host",
    "libraries/login",
    "libraries/pbs",
    "libraries/root",
    "libraries/slurm",
    "pam-gpuguard",
    "spank-gpuguard",
];

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap()
}

/// Each source file under `directory`, without its tests.
fn sources(directory: &str) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for entry in std::fs::read_dir(repository().join(directory)).unwrap() {
        let path = format!("{directory}/{}", entry.unwrap().file_name().display());
        if repository().join(&path).is_dir() {
            found.extend(sources(&path));
        } else if path.ends_with(".rs") && !path.contains("/tests") {
            let text = read(&path);
            found.insert(path, text.split("#[cfg(test)]\nmod tests {").next().unwrap().to_owned());
        }
    }
    found
}

fn linked_into(package: &str) -> BTreeSet<String> {
    let mut tree = Command::new(env!("CARGO"));
    tree.args(["tree", "--locked", "--edges=normal", "--prefix=none", "-p", package]);
    let lines = Output::of(tree.current_dir(repository()), &[]).ok();
    lines.lines().map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn the_root_path_is_listed_whole_and_reads_in_one_sitting() {
    let security = read("SECURITY.md");
    let cells = security.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next());
    let listed: Vec<&str> = cells.filter(|cell| cell.ends_with(".rs")).collect();
    for file in sources("libraries/root/src").keys() {
        assert!(listed.contains(&file.as_str()), "SECURITY.md does not list {file}");
    }
    for other_schedulers in ["/pbs.rs", "/slurm.rs"] {
        let files = listed.iter().filter(|file| !file.ends_with(other_schedulers));
        let lines: usize = files.map(|file| read(file).lines().count()).sum();
        assert!(lines <= 1200, "without {other_schedulers} the root path has {lines} lines");
    }
    let ours = linked_into("gpuguard-root").into_iter().filter(|name| name.starts_with("gpuguard"));
    assert_eq!(ours.collect::<Vec<_>>(), ["gpuguard-root"]);
}

#[test]
fn no_login_links_cgroups_rs() {
    let links = |package| linked_into(package).contains("cgroups-rs");
    assert_eq!(["adopt-helper", "pam-gpuguard", "spank-gpuguard"].map(links), [false, false, true]);
}

#[test]
fn only_its_own_code_and_a_line_in_each_front_name_slurm() {
    let is_its_own = |path: &str| path.contains("slurm") || path.starts_with("spank-gpuguard");
    let mut naming = Vec::new();
    for (path, text) in CRATES.iter().flat_map(|name| sources(&format!("{name}/src"))) {
        let names_it = |line: &&str| {
            ["slurm", "stepd", "srun", "sbatch", "squeue"]
                .iter()
                .any(|word| line.to_lowercase().contains(word))
        };
        naming.extend(
            text.lines().filter(names_it).filter(|_| !is_its_own(&path)).map(|_| path.clone()),
        );
    }
    let expected = [
        "adopt-helper/src/dialect.rs",
        "gpuguard-cli/src/lib.rs",
        // A word in the undo data, and a setting, that releases have stored.
        "gpuguard-cli/src/setup/state.rs",
        "libraries/core/src/settings.rs",
        "libraries/core/src/settings.rs",
        // The file for its adoption, and its case among the supervisors.
        "libraries/root/src/lib.rs",
        "libraries/root/src/supervisor.rs",
        "libraries/root/src/supervisor.rs",
        "pam-gpuguard/src/lib.rs",
    ];
    assert_eq!(naming, expected);
}

#[test]
fn no_module_depends_on_itself_through_another() {
    for name in CRATES {
        let mut uses = modules_and_their_uses(&format!("{name}/src"));
        // What is left once every module that needs none of the rest is gone, is a cycle.
        while let Some(leaf) =
            uses.iter().find(|(_, used)| used.iter().all(|it| !uses.contains_key(it)))
        {
            uses.remove(&leaf.0.clone());
        }
        assert!(uses.is_empty(), "in {name}: {uses:?}");
    }
}

/// A folder counts as one module. A name that the crate's root re-exports counts as its module.
fn modules_and_their_uses(directory: &str) -> BTreeMap<String, BTreeSet<String>> {
    let words = |text: &str| -> Vec<String> {
        text.split(|c: char| !c.is_alphanumeric() && c != '_')
            .filter(|word| !word.is_empty())
            .map(Into::into)
            .collect()
    };
    let (mut uses, mut homes) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeMap::new());
    for (path, text) in sources(directory) {
        let inside = &path[directory.len() + 1..];
        let module = words(inside).remove(0);
        if ["lib", "main"].contains(&module.as_str()) {
            for line in text.lines().filter_map(|line| line.strip_prefix("pub use ")) {
                homes.extend(words(line).into_iter().map(|name| (name, words(line).remove(0))));
            }
            continue;
        }
        let is_top = !inside.contains('/') || inside == format!("{module}/mod.rs");
        let text = if is_top { text.replace("super::", "crate::") } else { text };
        let used = text.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
            Some(list) => words(list.split(';').next().unwrap()),
            None => words(rest.lines().next().unwrap()).into_iter().take(1).collect(),
        });
        uses.entry(module).or_default().extend(used);
    }
    for (module, used) in &mut uses {
        *used = used.iter().map(|name| homes.get(name).unwrap_or(name).clone()).collect();
        used.remove(module);
    }
    uses
}
