//! slurmd's command line.

use std::ffi::OsString;
use std::path::PathBuf;

use lexopt::Arg::{Long, Short};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Options {
    /// Those that decide which node slurmd is, and so which GPUs it has.
    pub of_the_node: Vec<OsString>,
    pub configuration: Option<PathBuf>,
    pub names_a_server: bool,
    /// `-F`: only the controller knows the node's name.
    pub is_future_node: bool,
    pub stays_in_foreground: bool,
}

impl Options {
    pub fn of_this_process() -> Self {
        Self::parse(std::env::args_os().skip(1))
    }

    /// slurmd has accepted them, so whatever is unknown here is passed over.
    pub fn parse(arguments: impl IntoIterator<Item = OsString>) -> Self {
        let (mut options, mut parser) = (Self::default(), lexopt::Parser::from_args(arguments));
        while let Ok(Some(argument)) = parser.next() {
            match argument {
                Short('Z') => options.of_the_node.push("-Z".into()),
                Short('N') => options.keep("-N".into(), &mut parser),
                Long(name @ ("conf" | "authinfo" | "parameters" | "ca-cert-file")) => {
                    options.keep(format!("--{name}"), &mut parser);
                }
                Short('f') => options.configuration = parser.value().ok().map(Into::into),
                Long(name) if name.starts_with("conf-") => {
                    options.names_a_server = parser.value().is_ok()
                }
                Short('F') => {
                    options.is_future_node = true;
                    parser.optional_value();
                }
                Short('D') | Long("systemd") => options.stays_in_foreground = true,
                Short('d' | 'L' | 'n') | Long("extra" | "instance-id" | "instance-type") => {
                    drop(parser.value())
                }
                Long(_) => drop(parser.optional_value()),
                _ => {}
            }
        }
        options
    }

    fn keep(&mut self, option: String, parser: &mut lexopt::Parser) {
        self.of_the_node
            .extend(parser.value().into_iter().flat_map(|value| [option.clone().into(), value]));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(line: &str) -> Options {
        Options::parse(line.split(' ').map(Into::into))
    }

    #[test]
    fn only_what_names_the_node_is_kept() {
        let options = parsed(
            "-DvNn1 -bc --conf-server ctl --new=1 --extra -Z -L -N -Z --conf=Gres=gpu:2 -f/c -FNvidia",
        );
        assert_eq!(options.of_the_node, ["-N", "n1", "-Z", "--conf", "Gres=gpu:2"]);
        assert_eq!(options.configuration, Some("/c".into()));
        assert!(options.names_a_server && options.is_future_node && options.stays_in_foreground);
        assert_eq!(parsed("-s -d /x/slurmstepd"), Options::default());
    }
}
