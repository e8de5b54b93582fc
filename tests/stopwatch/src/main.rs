//! What the benchmark cannot do from a shell.

use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use gpuguard_root::adopter::Adopter;
use gpuguard_root::serve::serve;
use gpuguard_root::slurm::Address;
use gpuguard_root::sys::User;

const OPENS: u32 = 20_000;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["nothing"] => {}
        // The floor: the least that any guard does which has slurmstepd adopt a login.
        ["adopt", socket, pid] => {
            let stepd = Address { pid: pid.parse()?, socket: socket.into() };
            stepd.connect(Duration::from_secs(5))?.adopt(std::process::id())?;
        }
        // What it costs to keep a login's deciding out of root's process: a child that decides nothing.
        ["child"] => {
            drop(serve(User { uid: 1000, gid: 1000, owns_groups: false }, |_| String::new())?)
        }
        ["nanoseconds-per-open"] => {
            let started = Instant::now();
            (0..OPENS).try_for_each(|_| std::fs::File::open("/dev/null").map(drop))?;
            println!("{}", (started.elapsed() / OPENS).as_nanos());
        }
        ["peak-kib", program, ref arguments @ ..] => {
            assert!(Command::new(program).args(arguments).status()?.success());
            // SAFETY: the struct is plain numbers, and the call fills it in.
            let usage = unsafe {
                let mut usage: libc::rusage = std::mem::zeroed();
                libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
                usage
            };
            println!("{}", usage.ru_maxrss);
        }
        _ => {
            return Err(
                "usage: nothing | child | adopt SOCKET PID | nanoseconds-per-open | peak-kib COMMAND..."
                    .into(),
            );
        }
    }
    Ok(())
}
