//! Setup's part for PBS. It changes nothing of PBS's, and restarts nothing.

use gpuguard_core::{Context, Result, Store};
use gpuguard_host::{Files, Findings, Needs, installed, system};

use crate::doctor;
use crate::installation::{ENABLED, Installation, is_enabled};

pub fn needs(_: &dyn Files) -> Result<Needs> {
    let (pbs, mut findings) = (Installation::find().cannot("find PBS")?, Findings::default());
    doctor::examine_what_setup_needs(&mut findings, &pbs)?;
    doctor::examine_count(&mut findings, &pbs);
    let (problems, older) =
        (findings.0.iter().filter(|it| it.is_problem()), doctor::jobs_from_before(&pbs));
    Ok(Needs {
        obstacles: problems.map(|it| format!("{}; {}", it.message, it.fix)).collect(),
        remark: (!older.is_empty())
            .then(|| format!("Note that {}.", doctor::what_they_get(&older))),
        ..needs_offline()
    })
}

pub fn needs_offline() -> Needs {
    let line = "# While this file is there, gpuguard's hook confines PBS's jobs.\n";
    Needs { hook_line: Some((ENABLED.into(), line.into())), ..Needs::default() }
}

/// The hook's periodic work learns the cards, and completes the records from audit mode.
pub fn start_recording() -> Result<()> {
    system::run(&installed::program().to_string_lossy(), &["pbs-tend"]).map(drop)
}

/// A rollback may leave the node protected, as it was before.
pub fn restore() -> Result<()> {
    if is_enabled() { Ok(()) } else { Store::of_this_node().forget_inventory() }
}
