//! The PAM module's options: its own `fence`, and those of the module whose line it replaces.
//! One that would let a login through unconfined is refused by name. docs/pam.md has the table.

#[derive(Debug, Clone, PartialEq)]
pub struct Options {
    pub fence_only: bool,
    pub ignore_no_job: bool,
    pub x11: bool,
    pub join_container: bool,
}

impl Options {
    pub fn parse(arguments: &[String]) -> Result<Self, String> {
        let mut options =
            Self { fence_only: false, ignore_no_job: false, x11: true, join_container: true };
        for argument in arguments {
            let lower = argument.to_lowercase();
            let refused =
                |why: &str| Err(format!("pam_gpuguard refuses the option {argument}, as {why}"));
            match lower.split_once('=').unwrap_or((&lower, "")) {
                ("fence", "") => options.fence_only = true,
                ("action_no_jobs", value @ ("deny" | "ignore")) => {
                    options.ignore_no_job = value == "ignore"
                }
                ("disable_x11", value @ ("0" | "1")) => options.x11 = value == "0",
                ("join_container", value @ ("true" | "false")) => {
                    options.join_container = value == "true"
                }
                // Root has acted on it, in `pam_line_applies`.
                ("service", value) if !value.is_empty() => {}
                // What gpuguard does in any case.
                ("action_unknown", "newest")
                | ("action_adopt_failure" | "action_generic_failure", "deny")
                | ("ignore_root" | "single_job_skip_rpc", "1")
                | ("nodename" | "log_level", _) => {}
                ("action_unknown" | "action_adopt_failure" | "action_generic_failure", "allow")
                | ("action_generic_failure", "ignore") => {
                    return refused("it would admit logins unconfined");
                }
                ("action_unknown", "deny") | ("single_job_skip_rpc", "0") => {
                    return refused("it always chooses among the user's own jobs");
                }
                ("ignore_root", "0") => return refused("root always gets in"),
                _ => return refused("it does not know it"),
            }
        }
        Ok(options)
    }

    /// The options of an account line that take effect in the session phase.
    pub fn for_session(&self) -> String {
        format!("disable_x11={} join_container={}", u8::from(!self.x11), self.join_container)
    }

    /// These options, less whatever [`Self::for_session`] turned off.
    pub fn with(&self, carried: &str) -> Self {
        let has = |option: &str| carried.split(' ').any(|word| word == option);
        Self {
            x11: self.x11 && !has("disable_x11=1"),
            join_container: self.join_container && !has("join_container=false"),
            ..self.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn parsed(line: &str) -> Result<Options, String> {
        Options::parse(&line.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
    }

    #[test]
    fn the_replaced_modules_options_keep_their_meaning() {
        let options = parsed("Action_No_Jobs=IGNORE disable_x11=1 join_container=false service=login log_level=debug5").unwrap();
        assert!(options.ignore_no_job);
        let session = parsed("").unwrap().with(&options.for_session());
        assert!(!session.x11 && !session.join_container);
        assert_eq!(
            parsed("action_unknown=newest action_adopt_failure=deny ignore_root=1 nodename=x"),
            parsed("")
        );
    }

    proptest! {
        #[test]
        fn an_unsafe_or_unknown_option_is_refused_by_name(
            option in "(?i-u)(action_(unknown|adopt_failure|generic_failure)=(allow|ignore)|ignore_root=0|x[a-z_=]{0,9})",
        ) {
            let error = parsed(&format!("disable_x11=1 {option}")).unwrap_err();
            prop_assert!(error.contains(&option), "{}", error);
        }
    }
}
