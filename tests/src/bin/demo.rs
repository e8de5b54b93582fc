//! `make demo`: Alice's ssh login to a shared node, without gpuguard and with it.

use std::process::ExitCode;

use gpuguard_lab::{CELLS, Cluster, Mode, Node, Setup, Terminal, gpus};

const COMMANDS: [&str; 4] = [
    "gpus  # those I may open",
    "echo $CUDA_VISIBLE_DEVICES",
    "echo $SLURM_JOB_ID",
    "test -r /dev/nvidia0 && echo open || echo denied",
];
const COLUMN: usize = 54;

fn main() -> ExitCode {
    let stay = match std::env::args().nth(1).as_deref() {
        None => false,
        Some("--shell") => true,
        Some(other) => {
            eprintln!("unknown option {other}; the only one is --shell");
            return ExitCode::from(2);
        }
    };
    let [cell, ..] = CELLS;
    cell.build_image();
    println!(
        "Booting a node with Slurm {} and eight stand-in GPUs (about a minute)...",
        cell.release
    );
    let node = Node::boot(cell, false);
    node.set_up(&Setup { cluster: Cluster::default(), mode: Mode::Off });

    println!("Starting two jobs...");
    let [bob, alice] = node.start_all([("bob", gpus(5)), ("alice", gpus(3))]);
    println!("  Bob's job {} holds GPUs {}", bob.id, bob.batch_gpus);
    println!("  Alice's job {} holds GPUs {}", alice.id, alice.batch_gpus);

    println!("Alice logs in, gpuguard is turned on, and she logs in again...\n");
    let before = transcript(&node);
    node.set_mode(Mode::ForceCommand);
    let after = transcript(&node);
    println!(
        "{:COLUMN$}| ssh gpu01, with gpuguard\n{}",
        "ssh gpu01, without gpuguard",
        "-".repeat(2 * COLUMN)
    );
    before.iter().zip(&after).for_each(|(left, right)| println!("{left:COLUMN$}| {right}"));

    println!("\nBob has a terminal open when his job is cancelled. Its last line is:");
    let terminal = Terminal::open(&node, &["bob@node"]);
    node.root(&format!("await 'terminal_is_watched {0}'; scancel {0}", bob.id));
    terminal.told_by_the_end().iter().for_each(|line| println!("  gpuguard: {line}"));

    if stay {
        println!(
            "\nYou are Alice. Try gpus, squeue or srun --overlap gpus. The node ends when you exit."
        );
        let mut ssh = std::process::Command::new("ssh");
        ssh.arg("-F").arg(node.ssh_config()).args(["-t", "alice@node"]).status().unwrap();
    }
    ExitCode::SUCCESS
}

fn transcript(node: &Node) -> Vec<String> {
    COMMANDS
        .iter()
        .flat_map(|command| [format!("$ {command}"), node.ssh("alice", command).ok()])
        .collect()
}
