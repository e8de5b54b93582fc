//! What root asks of any scheduler.

use std::io::Result;
use std::os::fd::OwnedFd;

pub trait Adopter {
    fn is_running(&mut self) -> Result<bool>;
    /// Success does not prove that the process has moved.
    fn adopt(&mut self, pid: u32) -> Result<()>;
    /// The number of the display that the scheduler forwards, and its authority file.
    fn x11(&mut self) -> Result<Option<(i32, Option<String>)>>;
    /// The job's own namespaces, each with its `CLONE_NEW*` flag, in the order for entering them.
    fn namespaces(&mut self) -> Result<Vec<(i32, OwnedFd)>>;
}
