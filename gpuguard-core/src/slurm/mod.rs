//! Everything that knows Slurm.

pub mod allocation;
pub mod callerid;
pub mod caretaker;
pub mod command;
pub mod controller;
pub mod discovery;
pub mod ending;
pub mod extern_step;
pub mod gres_report;
pub mod hostlist;
pub mod installation;
pub mod options;
pub mod queue;
pub mod recorder;
pub mod site;
pub mod stepd;
pub mod variables;
