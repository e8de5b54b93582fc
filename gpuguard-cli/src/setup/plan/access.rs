//! Says whose access the plan changes, and by which line of PAM's, before anything is changed.

use gpuguard_cli::files::access::{self, Changes, Door, Visitor};
use gpuguard_cli::files::pam;
use gpuguard_core::settings::PATH;
use gpuguard_core::{NoJobPolicy, Result, Settings};

use super::{Mode, Planner, USE_PAM};

impl Planner<'_> {
    /// Call it once PAM's edits are planned. It compares with the stack as it is now, so each
    /// change is told once.
    pub(super) fn compare_access(&mut self, service: &str, settings: &Settings) -> Result<()> {
        let (now, planned) =
            (pam::stack(service, self.files)?, pam::stack(service, &self.planned())?);
        let helps = |mode| mode == Some(Mode::ForceCommand);
        let door = |stack, mode| Door { stack, service, settings, has_helper: helps(mode) };
        let (before, after) = (door(&now, self.node.earlier_mode), door(&planned, Some(self.mode)));
        let is_enforcing = self.node.earlier_mode.is_some_and(|mode| mode != Mode::Audit);

        let Changes { lost, gained } = access::changes(before, after, Visitor::WithoutJob)?;
        let without_helper =
            || access::changes(before, Door { has_helper: false, ..after }, Visitor::WithoutJob);
        if !lost.is_empty() && !before.is_guarded() {
            self.remarks.push(format!(
                "No line of PAM's stack for {service} asks for a job yet. With gpuguard, only the exempt get in without one."
            ));
        } else {
            let only_here = !lost.is_empty() && !is_enforcing && without_helper()?.lost.is_empty();
            for line in lost {
                let effect = format!(
                    "{line} admits users who have no job, and gpuguard will admit only the exempt"
                );
                match only_here {
                    true => self.obstacles.push(effect + USE_PAM),
                    false => self.tell(
                        is_enforcing || self.has_own_exemptions,
                        effect,
                        &format!("name them in exempt_groups or exempt_users in {PATH}"),
                    ),
                }
            }
        }
        let binding = "make that line required, or end the stack with pam_deny.so";
        for line in gained {
            let effect = format!(
                "{line} refuses users who have no job, and some of them will get in, with no GPU"
            );
            self.tell(is_enforcing || settings.no_job == NoJobPolicy::Admit, effect, binding);
        }

        let Changes { lost, gained } = access::changes(before, after, Visitor::WithJob)?;
        for line in lost {
            let effect =
                format!("{line} admits users who have a job, and some of them would be refused");
            self.tell(is_enforcing, effect, "simplify the account stack");
        }
        for line in gained {
            let effect = format!("{line} refuses some users who have a job, and they would get in");
            self.tell(is_enforcing, effect, binding);
        }
        for line in access::changes(before, after, Visitor::ExemptWithJob)?.lost {
            self.remarks.push(format!(
                "Warning: a job gets an exempt account in by {line}, and from now on the lines after it must admit that account."
            ));
        }
        Ok(())
    }

    /// A change that the administrator has chosen is a warning, and any other stops setup.
    fn tell(&mut self, is_chosen: bool, effect: String, remedy: &str) {
        match is_chosen {
            true => self.remarks.push(format!("Warning: {effect}.")),
            false => self.obstacles.push(format!("{effect}; {remedy}")),
        }
    }
}
