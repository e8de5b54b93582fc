//! Everything that knows Slurm.

pub mod allocation;
pub mod callerid;
pub mod command;
pub mod controller;
pub mod extern_step;
pub mod gres_report;
pub mod hostlist;
pub mod queue;
pub mod recorder;
pub mod site;
pub mod slurmd;
pub mod stepd;
pub mod variables;
