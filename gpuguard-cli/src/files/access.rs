//! Whose access changes between two PAM account stacks, and by which line.
//!
//! What a site's own modules answer is unknown, so both stacks are run, as pam.conf(5) describes,
//! for every combination of answers that matters.

use std::collections::BTreeMap;

use gpuguard_core::{NoJobPolicy, Result, Settings, fail};

use super::pam::{Located, MODULE, Rule};
use crate::SCHEDULER;

const SUCCESS: &str = "success";
const IGNORE: &str = "ignore";
const FAILURE: &str = "perm_denied";
const MAX_RUNS: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Visitor {
    WithJob,
    WithoutJob,
    ExemptWithJob,
}

#[derive(Clone, Copy)]
pub struct Door<'a> {
    pub stack: &'a [Located],
    pub service: &'a str,
    pub settings: &'a Settings,
    /// Whether gpuguard-adopt comes after PAM, and has its own say.
    pub has_helper: bool,
}

#[derive(Debug, Default)]
pub struct Changes<'a> {
    /// The lines that admit somebody now who would be refused.
    pub lost: Vec<&'a Located>,
    /// The lines that refuse somebody now who would be admitted.
    pub gained: Vec<&'a Located>,
}

/// What each module, with its arguments, says of one visitor.
type Answers<'a> = BTreeMap<(&'a str, &'a [String]), &'a str>;

struct Verdict<'a> {
    admits: bool,
    by: Option<&'a Located>,
}

pub fn changes<'a>(before: Door<'a>, after: Door<'a>, visitor: Visitor) -> Result<Changes<'a>> {
    let (mut changes, mut open) = (Changes::default(), vec![Answers::new()]);
    for _ in 0..MAX_RUNS {
        let Some(answers) = open.pop() else { return Ok(changes) };
        let run = |door: Door<'a>| door.run(visitor, &answers);
        match run(before).and_then(|before| Ok((before, run(after)?))) {
            Err(unknown) => open.extend(possible_answers(unknown).map(|answer| {
                answers.clone().into_iter().chain([(key(unknown), answer)]).collect()
            })),
            Ok((before, after)) if before.admits != after.admits => {
                let lines = if before.admits { &mut changes.lost } else { &mut changes.gained };
                let is_new =
                    |line: &&Located| !lines.iter().any(|known| std::ptr::eq(*known, *line));
                lines.extend(before.by.filter(is_new));
            }
            Ok(_) => {}
        }
    }
    fail!("PAM's account stack has over {MAX_RUNS} paths, which is too many to check")
}

impl<'a> Door<'a> {
    /// Whether any line asks for a job.
    pub fn is_guarded(&self) -> bool {
        self.account_lines().iter().any(|line| self.is_gate(&line.rule))
    }

    fn is_gate(&self, rule: &Rule) -> bool {
        rule.is_peer_in(self.service)
            || rule.runs(&format!("{}.so", SCHEDULER.admitting_module))
            || rule.runs(MODULE) && rule.control != "optional"
    }

    fn account_lines(&self) -> Vec<&'a Located> {
        self.stack.iter().filter(|line| line.rule.kind == "account").collect()
    }

    /// The error is the first rule whose answer is needed and is not among `answers`.
    fn run(
        &self,
        visitor: Visitor,
        answers: &Answers<'a>,
    ) -> std::result::Result<Verdict<'a>, &'a Rule> {
        let lines = self.account_lines();
        let can_reset = lines.iter().any(|line| line.rule.control.contains("=reset"));
        let (mut admits, mut by, mut is_past_a_gate, mut next) = (None, None, false, 0);
        while let Some(&line) = lines.get(next) {
            next += 1;
            if line.rule.control == "substack" {
                continue;
            }
            let answer =
                self.known_answer(&line.rule, visitor).or(answers.get(&key(&line.rule)).copied());
            let answer = answer.ok_or(&line.rule)?;
            let action = action(&line.rule, answer);
            let level_ends = |from: usize| {
                (from..lines.len()).find(|&at| lines[at].level < line.level).unwrap_or(lines.len())
            };
            // The line to name is the one that jumps a gate, else the last that had a choice.
            let is_fixed = line.rule.runs("pam_permit.so") || line.rule.runs("pam_deny.so");
            if !is_past_a_gate && admits != Some(false) && (by.is_none() || !is_fixed) {
                by = Some(line);
            }
            match action {
                "ignore" => {}
                "reset" => admits = None,
                "ok" | "done" if answer == IGNORE => {}
                "ok" | "done" => {
                    admits = Some(admits != Some(false) && answer == SUCCESS);
                    if action == "done" && admits == Some(true) {
                        next = level_ends(next);
                    }
                }
                _ => match action.parse::<usize>() {
                    Ok(count) => {
                        let end = level_ends(next);
                        let landing = (next..end)
                            .filter(|&at| lines[at].level == line.level)
                            .nth(count)
                            .unwrap_or(end);
                        is_past_a_gate |=
                            lines[next..landing].iter().any(|line| self.is_gate(&line.rule));
                        next = landing;
                    }
                    Err(_) => {
                        by = if admits == Some(false) || is_fixed { by } else { Some(line) };
                        admits = Some(false);
                        if action == "die" {
                            next = level_ends(next);
                        }
                    }
                },
            }
            if admits == Some(false) && !can_reset {
                break;
            }
        }
        let helper_refuses = self.has_helper
            && visitor == Visitor::WithoutJob
            && self.settings.no_job == NoJobPolicy::Refuse;
        Ok(Verdict { admits: admits == Some(true) && !helper_refuses, by })
    }

    fn known_answer(&self, rule: &Rule, visitor: Visitor) -> Option<&'static str> {
        let (has_job, is_exempt) =
            (visitor != Visitor::WithoutJob, visitor == Visitor::ExemptWithJob);
        let passes = |condition: bool| Some(if condition { SUCCESS } else { FAILURE });
        match () {
            () if rule.runs("pam_permit.so") => passes(true),
            () if rule.runs("pam_deny.so") => passes(false),
            () if rule.passes_only_the_exempt(self.settings) => passes(is_exempt),
            () if rule.runs(MODULE) && is_exempt => Some(IGNORE),
            () if self.is_gate(rule) && !has_job && rule.ignores_no_job() => Some(IGNORE),
            () if self.is_gate(rule) => {
                passes(has_job || rule.runs(MODULE) && self.settings.no_job == NoJobPolicy::Admit)
            }
            () if rule.runs_peer() || rule.runs(MODULE) => Some(IGNORE),
            () => None,
        }
    }
}

fn key(rule: &Rule) -> (&str, &[String]) {
    (&rule.module, &rule.arguments)
}

/// An expired password admits nobody until it is changed, whatever the line does about it.
fn possible_answers(rule: &Rule) -> impl Iterator<Item = &str> {
    let named = rule.actions().filter(|&(answer, action)| {
        ![SUCCESS, FAILURE, "default", "new_authtok_reqd"].contains(&answer)
            && (answer, action) != (IGNORE, "ignore")
    });
    [SUCCESS, FAILURE].into_iter().chain(named.map(|(answer, _)| answer))
}

fn action<'a>(rule: &'a Rule, answer: &str) -> &'a str {
    let given = |wanted: &str| rule.actions().find(|&(its, _)| its == wanted);
    given(answer).or(given("default")).map_or("bad", |(_, action)| action)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::pam::lines_of;

    const DEBIAN: &str = "[success=1 new_authtok_reqd=done default=ignore] pam_unix.so; requisite pam_deny.so; required pam_permit.so";

    /// The numbers of the lines by which `visitor` loses access, and gains it. `>` deepens a line.
    fn changed(before: &str, after: &str, visitor: Visitor) -> [Vec<usize>; 2] {
        let [before, after] = [before, after].map(|stack| {
            let text =
                format!("account {}", stack.replace("DEBIAN", DEBIAN).replace("; ", "\naccount "));
            let mut lines = lines_of("sshd".as_ref(), &text.replace('>', ""));
            for (line, text) in lines.iter_mut().zip(text.lines()) {
                line.level = text.matches('>').count();
            }
            lines
        });
        let settings = Settings::default();
        let door = |stack| Door { stack, service: "sshd", settings: &settings, has_helper: false };
        let Changes { lost, gained } = changes(door(&before), door(&after), visitor).unwrap();
        [lost, gained].map(|lines| {
            let mut numbers: Vec<usize> = lines.iter().map(|line| line.line).collect();
            numbers.sort();
            numbers
        })
    }

    #[test]
    fn each_line_that_admits_without_a_job_is_found() {
        let cases: [(&str, &[usize]); 9] = [
            ("DEBIAN; required pam_slurm_adopt.so", &[]),
            ("sufficient pam_succeed_if.so uid eq 0; required pam_slurm.so", &[]),
            ("DEBIAN; sufficient pam_access.so; required pam_slurm.so", &[4]),
            ("DEBIAN; sufficient pam_slurm_adopt.so; required pam_access.so", &[5]),
            ("DEBIAN; optional pam_slurm_adopt.so", &[4]),
            ("[success=1 default=ignore] pam_access.so; required pam_slurm_adopt.so; DEBIAN", &[1]),
            (
                "sufficient pam_localuser.so; sufficient pam_usertype.so issystem; required pam_slurm_adopt.so",
                &[1, 2],
            ),
            (
                "substack x; >sufficient pam_access.so; >required pam_sss.so; required pam_slurm_adopt.so",
                &[],
            ),
            (
                "[success=2 default=ignore] pam_access.so; substack x; >required pam_sss.so; required pam_slurm_adopt.so; required pam_permit.so",
                &[1],
            ),
        ];
        for (stack, lines) in cases {
            let guarded = format!("required pam_gpuguard.so; {stack}");
            assert_eq!(changed(stack, &guarded, Visitor::WithoutJob), [lines, &[]], "{stack}");
            assert_eq!(changed(stack, &guarded, Visitor::WithJob), [[0; 0]; 2], "{stack}");
        }
    }

    #[test]
    fn a_refusal_that_is_lost_is_found() {
        let before = "DEBIAN; sufficient pam_listfile.so; required pam_slurm_adopt.so";
        let after =
            "required pam_gpuguard.so action_no_jobs=ignore; DEBIAN; sufficient pam_listfile.so";
        assert_eq!(changed(before, after, Visitor::WithoutJob), [vec![], vec![5]]);
        let listed = "sufficient pam_listfile.so";
        assert_eq!(
            changed(listed, &format!("required pam_gpuguard.so; {listed}"), Visitor::WithJob),
            [vec![], vec![1]]
        );
    }
}
