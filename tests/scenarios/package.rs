//! The packages: what they hold, and upgrading and removing them on a node in use.

use std::path::Path;
use std::process::Command;

use gpuguard_lab::{Mode, Node, Output, PACKAGE, gpus, package, repository};

use crate::login::start_bob_and_alice;
use crate::runner::Scenario;
use crate::scenario;
use crate::setup::{ALL, SNAPSHOT, on_stock, snapshot, undo_afterwards};

pub fn all() -> Vec<Scenario> {
    let once = |cell: gpuguard_lab::Cell| cell.name == "24.11";
    vec![
        scenario!(both_hold_the_same_files_for_glibc_2_28).only(once),
        scenario!(an_upgrade_loses_nothing).quick_on_v1().modes(&[Mode::Pam, Mode::ForceCommand]),
        scenario!(an_unknown_release_stops_no_job).full_only(),
        on_stock(scenario!(removal_leaves_nothing_pointing_at_it).quick_on_v1()),
        on_stock(scenario!(removal_takes_down_a_fence_that_was_raised_by_hand)).full_only(),
        scenario!(removal_follows_a_sites_own_files).modes(&[Mode::Off]).full_only(),
        on_stock(scenario!(removal_works_in_an_image)).full_only(),
        on_stock(scenario!(removal_after_an_interrupted_upgrade_can_be_mended)).full_only(),
        on_stock(scenario!(make_install_works_without_its_checkout)).only(once).full_only(),
    ]
}

fn on_host(directory: &Path, script: &str) -> String {
    let mut bash = Command::new("bash");
    bash.args(["-euo", "pipefail", "-c", script]).current_dir(directory);
    Output::of(
        bash.env("DEB", package("deb")).env("RPM", package("rpm")).env("SOURCE", repository()),
        &[],
    )
    .ok()
}

/// Each file's mode and path, with the directories that differ between distributions made alike.
fn listing(modes_and_paths: &str) -> Vec<String> {
    let alike = |line: &str| {
        line.replace("/usr/local/", "/usr/")
            .replace("lib64", "lib/x86_64-linux-gnu")
            .replace("site-functions", "vendor-completions")
    };
    let mut files: Vec<String> =
        modes_and_paths.lines().filter(|line| !line.starts_with('d')).map(alike).collect();
    files.sort();
    files
}

const LIST: &str = "find . -printf '%M /%P\\n'";

fn both_hold_the_same_files_for_glibc_2_28(node: &Node) {
    let directory = tempfile::tempdir().unwrap();
    let run = |script: &str| on_host(directory.path(), script);
    let deb = listing(&run(&format!("dpkg-deb -x $DEB .; {LIST}")));
    assert_eq!(listing(&run("rpm -qp --qf '[%{FILEMODES:perms} %{FILENAMES}\\n]' $RPM")), deb);
    let scripts = run("rpm -qp --scripts $RPM");
    assert!(
        scripts.contains("gpuguard package installed")
            && scripts.contains("gpuguard package removing")
    );
    assert!(deb.iter().all(|file| file.contains(" /usr/") && !file.starts_with("-rws")), "{deb:?}");
    assert_eq!(
        deb.iter().filter(|file| file.contains("/man/man") || file.contains("completions")).count(),
        7
    );

    let needed = run(
        "objdump -T usr/bin/* $(find usr -type f -name '*.so') | grep -o 'GLIBC_[0-9.]*' | sort -V | tail -n 1",
    );
    assert!(
        needed.strip_prefix("GLIBC_2.").unwrap().split('.').next().unwrap().parse::<u32>().unwrap()
            <= 28,
        "{needed}"
    );
    for release in ["22.05", "23.02", "23.11", "24.05", "24.11", "25.05", "25.11", "26.05"] {
        let stamp = run(&format!(
            "file=usr/lib/gpuguard/plugins/{release}/spank_gpuguard.so; at=0x$(nm -D $file | awk '/ plugin_version$/ {{ print $1 }}')
             objdump -s --start-address=$at --stop-address=$((at + 4)) $file | awk 'END {{ print $2 }}'"
        ));
        let [year, month] =
            [&release[..2], &release[3..]].map(|number| number.parse::<u8>().unwrap());
        assert_eq!(stamp, format!("00{month:02x}{year:02x}00"));
    }
    let version = env!("CARGO_PKG_VERSION");
    let said = node.user("alice", "for program in gpuguard gpuguard-adopt; do $program --version; $program --help | grep -c Usage; done");
    assert_eq!(said.quiet(), format!("gpuguard {version}\n1\ngpuguard-adopt {version}\n1"));
}

fn an_upgrade_loses_nothing(node: &Node) {
    node.root("note_leftovers");
    let [_, job] = start_bob_and_alice(node);
    let (files, record) = (snapshot(node), node.record(&job.id));
    let mut login = node.ssh_in_background("alice", "cat; gpus >/run/lab/out/after");
    node.wait_for("pgrep -xu alice cat");
    node.root(&format!(
        "dpkg-deb -R {PACKAGE} /run/next; sed -i 's/^Version: .*/&+next/' /run/next/DEBIAN/control
         dpkg-deb -Znone -b /run/next /var/tmp/next.deb; rm -r /run/next; dpkg --force-unsafe-io -i /var/tmp/next.deb; gpuguard fence status"
    ));
    assert_eq!((snapshot(node), node.record(&job.id)), (files, record));
    assert!(login.wait().unwrap().success());
    assert_eq!(
        [node.root("cat /run/lab/out/after"), node.view("alice")],
        ["5,6,7", "5,6,7 cuda=0,1,2"]
    );
    node.start("carol", gpus(0));
    assert_eq!(node.view("carol"), "none cuda=");
    assert!(node.try_root("gpuguard doctor").stdout.contains("from before an upgrade"));
    node.root("systemctl restart slurmd; await 'scontrol show slurmd' >/dev/null; await_watchers");
    node.end_jobs();
    node.root("await_no_new_leftovers");
}

fn an_unknown_release_stops_no_job(node: &Node) {
    let release = node.cell().release;
    let (plugin, restart) = (
        format!("/usr/lib/gpuguard/plugins/{release}"),
        "systemctl restart slurmd; await 'scontrol show slurmd' >/dev/null",
    );
    node.undo_later(&format!("[ -d {plugin} ] || {{ mv /var/tmp/plugin {plugin}; {restart}; }}"));
    node.root(&format!("mv {plugin} /var/tmp/plugin; {restart}"));
    let job = node.start("alice", gpus(1));
    let advice = format!("make install-plugin SLURM_RELEASE={release}");
    node.wait_for(&format!(
        "journalctl -q -n 60 -u slurmd | grep -q 'no plugin for Slurm {release}.*{advice}'"
    ));
    let doctor = node.try_root("gpuguard doctor");
    assert!(
        doctor.status == 1
            && doctor.stdout.contains("PROBLEM release")
            && doctor.stdout.contains(&advice),
        "{doctor:?}"
    );

    node.root(&format!("mv /var/tmp/plugin {plugin}; {restart}"));
    node.record(&job.id);
    assert_eq!(node.view("alice"), "0 cuda=0");
}

fn removal_leaves_nothing_pointing_at_it(node: &Node) {
    let install = format!("dpkg --force-unsafe-io -i {PACKAGE}");
    node.undo_later(&format!(
        "rm -f /etc/ssh/sshd_config.d/by-hand.conf; [ -e /usr/bin/gpuguard ] || {install}"
    ));
    let before = snapshot(node);
    node.root("gpuguard setup --apply; cp /etc/ssh/sshd_config.d/{gpuguard,by-hand}.conf");
    let refused = node.try_root("dpkg -r gpuguard");
    assert!(
        refused.status != 0 && refused.stderr.contains("by-hand.conf still uses gpuguard"),
        "{refused:?}"
    );
    node.ssh("carol", "true").refused("you have no running job");

    // A typing mistake keeps sshd from reloading, so the first removal stops half way.
    node.root(
        "file=/etc/ssh/sshd_config.d/by-hand.conf
         echo Nonsense >$file; dpkg -r gpuguard && exit 1; rm $file
         dpkg -r gpuguard; [ ! -e /usr/bin/gpuguard-adopt ] && [ ! -e /var/lib/gpuguard ]",
    );
    assert_eq!(node.view("carol"), ALL);
    node.root(&install);
    assert_eq!([snapshot(node), node.view("carol")], [&*before, ALL]);
}

fn removal_takes_down_a_fence_that_was_raised_by_hand(node: &Node) {
    node.undo_later(&format!("dpkg --force-unsafe-io -i {PACKAGE}; gpuguard fence down"));
    node.root("systemctl start gpuguard-fence");
    assert_eq!(node.view("carol"), "none cuda=unset");
    node.root("dpkg -r gpuguard");
    assert_eq!(node.view("carol"), ALL);
}

fn removal_follows_a_sites_own_files(node: &Node) {
    node.undo_later(&format!(
        "rm -f /etc/ssh/sshd_config.d/by-hand.conf /etc/pam.d/{{site,site.conf}}; systemctl restart ssh
         dpkg --force-unsafe-io -i {PACKAGE}"
    ));
    node.root(
        "examples=/usr/share/doc/gpuguard/slurm-conf-examples
         cp $examples/sshd-force-command.conf /etc/ssh/sshd_config.d/by-hand.conf; chmod u+s /usr/bin/gpuguard-adopt; systemctl restart ssh
         rm /etc/ssh/sshd_config.d/by-hand.conf
         cp $examples/pam-account.conf /etc/pam.d/site.conf; echo @include site.conf >/etc/pam.d/site",
    );
    node.ssh("carol", "true").refused("you have no running job");
    let refused = node.try_root("dpkg -r gpuguard");
    assert!(refused.stderr.contains("site.conf still uses gpuguard"), "{refused:?}");
    node.root("rm /etc/pam.d/site; dpkg -r gpuguard");
    assert_eq!(node.view("carol"), ALL);
}

/// An image has no systemd of its own, and its sshd may have no host keys.
fn removal_works_in_an_image(node: &Node) {
    undo_afterwards(node);
    let before = snapshot(node);
    node.root("gpuguard setup --apply");
    for shared in ["dev proc sys", "dev proc sys run"] {
        let image = node.root(&format!(
            "unshare -m bash -ec '
                 mount -t tmpfs none /mnt; cd /mnt; mkdir upper work image
                 mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work none image; cd image
                 for directory in {shared}; do mount --rbind /$directory $directory; done
                 mv etc/ssh/ssh_host_* /mnt; chroot . dpkg -r gpuguard >&2
                 grep -rE \"^(# BEGIN |[^#]*)gpuguard\" etc/ssh etc/pam.d etc/slurm && exit 1
                 mv /mnt/ssh_host_* etc/ssh; dpkg --root=$PWD --force-unsafe-io -i {PACKAGE} >&2
                 chroot . bash <&3' 3<<'SNAPSHOT'\n{SNAPSHOT}\nSNAPSHOT
             gpuguard fence status >&2"
        ));
        assert_eq!(image, before, "with {shared} shared");
    }
    node.ssh("carol", "true").refused("you have no running job");
}

fn removal_after_an_interrupted_upgrade_can_be_mended(node: &Node) {
    let install = format!("dpkg --force-unsafe-io -i {PACKAGE}");
    node.undo_later(&install);
    let before = snapshot(node);
    node.root(&format!("gpuguard setup --apply; dpkg --force-unsafe-io --unpack {PACKAGE}"));
    let removed = node.try_root("dpkg -r gpuguard");
    assert!(removed.stderr.contains("install the package again"), "{removed:?}");
    node.root(&install);
    node.ssh("carol", "true").refused("you have no running job");
    node.root(&format!("dpkg -r gpuguard; {install}"));
    assert_eq!([snapshot(node), node.view("carol")], [&*before, ALL]);
}

/// It builds what is committed, in a clone of its own.
fn make_install_works_without_its_checkout(node: &Node) {
    let directory = tempfile::tempdir().unwrap();
    let run = |script: &str| on_host(directory.path(), script);
    let made = run(&format!(
        "git clone -q $SOURCE clone; make -s -C clone install PREFIX=/usr/local DESTDIR=$PWD/made 2>/dev/null
         make -s -C clone install-plugin SLURM_RELEASE=99.11 DESTDIR=$PWD/more &>/dev/null; test -f more/usr/lib/gpuguard/plugins/99.11/*.so
         rm -rf clone; cd made; {LIST}"
    ));
    assert_eq!(listing(&made), listing(&run(&format!("dpkg-deb -x $DEB deb; cd deb; {LIST}"))));

    let files = run("cd made; find . ! -type d -printf '/%P '");
    node.undo_later(&format!("rm -f {files}; dpkg --force-unsafe-io -i {PACKAGE}"));
    undo_afterwards(node);
    node.root("dpkg -r gpuguard");
    node.unpack(&directory.path().join("made"));
    node.root("systemctl daemon-reload; gpuguard setup --apply; grep -q /usr/local/bin/gpuguard-adopt /etc/ssh/sshd_config.d/gpuguard.conf");
    node.start("alice", gpus(1));
    assert_eq!(node.view("alice"), "0 cuda=0");
}
