//! The systemd units that the fence covers.

use gpuguard_core::{Dialect, Result, fail};

/// Where users' code runs on Debian and on RHEL. A unit that a node lacks costs nothing.
const BUILT_IN: [&str; 10] = [
    "user.slice",
    "ssh.service",
    "sshd.service",
    "ssh@.service",
    "sshd@.service",
    "cron.service",
    "crond.service",
    "atd.service",
    "getty@.service",
    "serial-getty@.service",
];

/// A service, a template of services, or a slice.
#[derive(Debug, Clone, PartialEq)]
pub struct Unit(String);

impl Unit {
    pub fn built_in() -> Vec<Self> {
        BUILT_IN.map(|name| Self(name.to_owned())).into()
    }

    /// As with systemctl, a name with no suffix is a service.
    pub fn parse(typed: &str, dialect: &Dialect) -> Result<Self> {
        let typed = typed.trim();
        let name = match typed.rsplit_once('.') {
            Some((_, "service" | "slice")) => typed.to_owned(),
            None => format!("{typed}.service"),
            Some(_) => {
                fail!("`fence_units` has {typed:?}, which is neither a .service nor a .slice")
            }
        };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c);
        if name.starts_with(['.', '-', '@']) || name.len() > 255 || !name.chars().all(is_plain) {
            fail!("`fence_units` has {typed:?}, which is not a unit's name");
        }
        if name == "system.slice" || name.starts_with(dialect.unit_prefix) {
            let scheduler = dialect.name;
            fail!(
                "`fence_units` has {typed:?}, and fencing that would take the GPUs from {scheduler}'s jobs"
            );
        }
        Ok(Self(name))
    }

    pub fn name(&self) -> &str {
        &self.0
    }

    pub fn is_slice(&self) -> bool {
        self.0.ends_with(".slice")
    }

    pub(crate) fn has_cgroup_called(&self, name: &str) -> bool {
        match self.0.strip_suffix("@.service") {
            Some(template) => {
                name.ends_with(".service")
                    && name.split_once('@').is_some_and(|(of, _)| of == template)
            }
            None => name == self.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use gpuguard_core::fixtures::DIALECT;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_template_covers_its_instances_and_no_other() {
        let getty = Unit::parse("getty@.service", &DIALECT).unwrap();
        assert!(getty.has_cgroup_called("getty@tty1.service"));
        assert!(!getty.has_cgroup_called("serial-getty@ttyS0.service"));
        assert_eq!(Unit::parse(" jupyterhub ", &DIALECT).unwrap().name(), "jupyterhub.service");
    }

    #[test]
    fn units_that_hold_jobs_are_refused() {
        for name in ["-.slice", "system.slice", "batchd", "session-1.scope", ""] {
            assert!(Unit::parse(name, &DIALECT).is_err(), "{name}");
        }
    }

    proptest! {
        #[test]
        fn an_accepted_name_is_one_plain_file_name(typed in "[a-c/.@ \n%$-]{0,8}(\\.service|\\.slice)?") {
            if let Ok(unit) = Unit::parse(&typed, &DIALECT) {
                prop_assert!(!unit.name().contains(['/', ' ', '\n', '%', '$']) && !unit.name().starts_with(['.', '-']));
            }
        }
    }
}
