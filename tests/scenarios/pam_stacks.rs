//! Setup changes nobody's access in silence, whatever PAM's account stack held.

use gpuguard_lab::{Mode, Node, gpus, quote, write};

use crate::runner::Scenario;
use crate::scenario;
use crate::setup::undo_afterwards;

pub fn all() -> Vec<Scenario> {
    let with_the_peer =
        |scenario: Scenario| scenario.modes(&[Mode::Off]).only(|cell| cell.own_slurm.is_none());
    [
        scenario!(a_stack_that_ignores_and_then_refuses_still_refuses).quick_on_v2(),
        scenario!(the_stacks_of_cluster_installers).full_only(),
        scenario!(a_stack_that_leaves_it_to_the_site_goes_on_doing_so).full_only(),
        scenario!(a_line_that_is_not_ours_to_replace_is_named).full_only(),
    ]
    .map(with_the_peer)
    .into()
}

const LISTED: &str = "pam_listfile.so item=user sense=allow onerr=fail file=/run/lab/out/listed";

/// Alice has a job. Bob has none, but is on the site's lists. Carol has neither.
fn prepare(node: &Node) {
    node.taint();
    node.start("alice", gpus(1));
    node.edit("/etc/pam.d/sshd", "echo bob >/run/lab/out/listed");
    node.edit("/etc/security/access.conf", &write("$file", "+:root bob:ALL\n-:ALL:ALL\n"));
    node.edit("/etc/gpuguard", "true");
    undo_afterwards(node);
}

/// Appends account `lines` to Debian's stack, on a node with no settings. Gives the first one's number.
fn use_stack(node: &Node, lines: &[&str]) -> usize {
    let text: String = lines.iter().map(|line| format!("account {line}\n")).collect();
    let before = node.root(&format!(
        "gpuguard setup --undo >/dev/null; rm -rf /etc/gpuguard; cd /etc/pam.d; cp ../pam.d.stock/sshd .; wc -l <sshd; printf %s {} >>sshd",
        quote(&text)
    ));
    before.parse::<usize>().unwrap() + 1
}

fn admitted(node: &Node) -> Vec<&'static str> {
    ["alice", "bob", "carol", "root"]
        .into_iter()
        .filter(|user| node.ssh(user, "true").status == 0)
        .collect()
}

/// Setup must name the line `bypass` of `lines` and stop, until the settings say who is exempt.
#[track_caller]
fn assert_nobodys_access_changes(node: &Node, lines: &[&str], bypass: usize) {
    let named = format!("/etc/pam.d/sshd line {} (", use_stack(node, lines) + bypass);
    let before = admitted(node);
    assert_eq!(before, ["alice", "bob", "root"], "{lines:?}");
    let stopped = node
        .try_root(&(write("/etc/gpuguard/gpuguard.toml", "# mine\n") + "gpuguard setup --apply"));
    assert!(stopped.status == 1 && stopped.stderr.contains(&named), "{stopped:?}");
    let said = node.root("echo 'exempt_users = [\"bob\"]' >>/etc/gpuguard/gpuguard.toml; gpuguard setup --apply --mode pam");
    assert!(said.contains(&format!("Warning: {named}")), "{said}");
    assert_eq!(admitted(node), before, "{lines:?}");
    assert_eq!(node.view("alice"), "0 cuda=0");
    let again = node.root("gpuguard setup");
    assert!(!again.contains("Warning"), "{again}");
}

/// As DeepOps has it.
fn a_stack_that_ignores_and_then_refuses_still_refuses(node: &Node) {
    prepare(node);
    let lines = [
        "sufficient pam_slurm_adopt.so action_no_jobs=ignore",
        &format!("sufficient {LISTED}"),
        "required pam_slurm_adopt.so",
    ];
    assert_nobodys_access_changes(node, &lines, 1);
}

fn the_stacks_of_cluster_installers(node: &Node) {
    prepare(node);
    // A list ahead of the module, as in the cloud installers; Slurm's own guide; and a jump.
    let lists = ["sufficient pam_access.so", "required pam_slurm_adopt.so action_no_jobs=deny"];
    assert_nobodys_access_changes(node, &lists, 0);
    assert_nobodys_access_changes(
        node,
        &["sufficient pam_slurm_adopt.so", "required pam_access.so"],
        1,
    );
    let jump = [
        &format!("[success=1 default=ignore] {LISTED}"),
        "required pam_slurm_adopt.so",
        "required pam_permit.so",
    ];
    assert_nobodys_access_changes(node, &jump, 0);

    // The module alone admits nobody without a job, so there is nothing to ask.
    use_stack(node, &["required pam_slurm_adopt.so"]);
    let said = node.root("gpuguard setup --apply");
    assert!(!said.contains("Warning"), "{said}");
    assert_eq!(admitted(node), ["alice", "root"]);
}

fn a_stack_that_leaves_it_to_the_site_goes_on_doing_so(node: &Node) {
    prepare(node);
    use_stack(
        node,
        &[
            "[success=done ignore=ignore default=die] pam_slurm_adopt.so action_no_jobs=ignore",
            "required pam_access.so",
        ],
    );
    assert_eq!(admitted(node), ["alice", "bob", "root"]);
    let said = node.root("gpuguard setup --apply");
    assert!(
        said.contains("Taking PAM mode")
            && said.contains("(pam_access.so) admits users who have no job"),
        "{said}"
    );
    assert_eq!(admitted(node), ["alice", "bob", "root"]);
    assert_eq!([node.view("alice"), node.view("bob")], ["0 cuda=0", "none cuda="]);
}

fn a_line_that_is_not_ours_to_replace_is_named(node: &Node) {
    prepare(node);
    let refusal = |line: &str, place: &str| {
        node.edit(place, &write("$file", line));
        node.edit("/etc/pam.d/shared", &format!("ln -sf {place} $file"));
        use_stack(node, &["include shared"]);
        node.try_root("gpuguard setup --apply").stderr
    };
    let named = "/etc/pam.d/shared line 1 (pam_slurm_adopt.so)";
    let generated =
        refusal("account required pam_slurm_adopt.so\n", "/etc/authselect/password-auth");
    assert!(generated.contains(&format!("{named} is authselect's")), "{generated}");
    let shared = refusal("account required pam_slurm_adopt.so service=*\n", "/etc/pam.d/site");
    assert!(
        shared.contains(&format!("{named} keeps users with no job out of other services")),
        "{shared}"
    );
    assert_eq!(refusal("account required pam_slurm_adopt.so\n", "/etc/pam.d/site"), "");
    node.root("gpuguard setup --undo");
}
