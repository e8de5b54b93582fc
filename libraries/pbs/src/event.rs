//! An event, from the file that pbs_mom writes for a hook.
//!
//! That file has a line for each attribute, and the user's own text stands in it unescaped. So any
//! line may be forged, and PBS's own reader takes the last. But a user can only add lines, and never
//! remove the true one: a field that has a single line is true.

use gpuguard_core::{Context, Error, JobId, Result, fail};

use crate::installation::short;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Kind {
    Begin,
    Launch,
    Suspend,
    Resume,
    End,
    Periodic,
    #[default]
    Other,
}

const KINDS: [(&str, Kind); 8] = [
    ("execjob_begin", Kind::Begin),
    ("execjob_launch", Kind::Launch),
    ("execjob_postsuspend", Kind::Suspend),
    ("execjob_preresume", Kind::Resume),
    ("execjob_epilogue", Kind::End),
    ("execjob_end", Kind::End),
    ("execjob_abort", Kind::End),
    ("exechost_periodic", Kind::Periodic),
];

/// Each text is PBS's own, or empty where it has none.
#[derive(Debug, Default)]
pub struct Event {
    pub kind: Kind,
    pub id: String,
    pub euser: String,
    pub name: String,
    pub run_version: String,
    pub exec_vnode: String,
    pub exec_host2: String,
    pub walltime: String,
    pub exit_status: String,
    /// PBS's name for this node.
    pub node: String,
    /// At a periodic event, the jobs that pbs_mom has, and any that a user has made up.
    pub jobs: Vec<String>,
}

impl Event {
    /// The file is called `hook_EVENT_HOOK_PID.in`. A forged line refuses a job's begin or launch.
    /// Its other events go on without that field, so that nobody can put off their job's end.
    pub fn parse(file_name: &str, text: &str) -> Result<Self> {
        let is_named = |(event, _): &(&str, Kind)| file_name.starts_with(&format!("hook_{event}_"));
        let kind = KINDS.into_iter().find(is_named).map_or(Kind::Other, |(_, kind)| kind);
        let values = |key: &str| -> Vec<&str> {
            text.split('\n').filter_map(|line| line.strip_prefix(key)?.strip_prefix('=')).collect()
        };
        let only = |key: &str| -> Result<String> {
            match values(key)[..] {
                [value] => Ok(value.into()),
                [_, ..] if matches!(kind, Kind::Begin | Kind::Launch) => {
                    fail!("some text of the job's has a line that imitates PBS's own {key}")
                }
                // Only at a launch does any text of the user's come before it.
                [first, ..] if key.ends_with(".id") => Ok(first.into()),
                _ => Ok(String::new()),
            }
        };
        let attribute = |name: &str| only(&format!("pbs.event().job.{name}"));
        only("pbs.event().type")?;
        let mut words = text.lines().take_while(|line| !line.starts_with("pbs.event().env="));
        if kind == Kind::Launch && words.any(|line| !line.starts_with("pbs.event().")) {
            fail!("an argument of this task has a line break, at which PBS would cut it short");
        }
        let listed = |line: &str| {
            Some(line.strip_prefix("pbs.event().job_list[\"")?.split('"').next()?.to_owned())
        };
        let mut jobs: Vec<String> = text.lines().filter_map(listed).collect();
        jobs.dedup();
        Ok(Self {
            kind,
            id: attribute("id")?,
            euser: attribute("euser")?,
            name: attribute("Job_Name")?,
            run_version: attribute("run_version")?,
            exec_vnode: attribute("exec_vnode")?,
            exec_host2: attribute("exec_host2")?,
            walltime: attribute("Resource_List[walltime]")?,
            exit_status: attribute("Exit_status")?,
            node: only("pbs.get_local_nodename()")?,
            jobs,
        })
    }

    pub fn job(&self) -> Result<JobId> {
        self.id.clone().try_into()
    }

    pub fn run(&self) -> Option<u32> {
        self.run_version.parse().ok()
    }

    pub fn spans_nodes(&self) -> bool {
        self.hosts().any(|host| Some(host) != self.hosts().next())
    }

    /// The sum over this node's chunks of `(gpu01:ncpus=1:ngpus=2)+(gpu02[0]:ngpus=1+gpu02[1]:ngpus=1)`.
    /// A vnode can have any name, so the host in the same place of `exec_host2` counts too.
    pub fn gpus_promised(&self) -> Result<usize> {
        let (node, mut hosts, mut promised) = (short(&self.node), self.hosts(), None);
        for chunk in self.exec_vnode.trim_matches(['(', ')']).split(")+(") {
            let is_this_host = hosts.next() == Some(node);
            for vnode in chunk.split('+') {
                let name = vnode.split([':', '[']).next().unwrap_or_default();
                if is_this_host || short(name) == node {
                    let count =
                        vnode.split(':').find_map(|it| it.strip_prefix("ngpus=")).unwrap_or("0");
                    let count: u16 =
                        count.parse().cannot(format_args!("count the GPUs in {vnode}"))?;
                    *promised.get_or_insert(0) += usize::from(count);
                }
            }
        }
        promised.ok_or_else(|| Error(format!("no chunk of {:.200} is on {node}", self.exec_vnode)))
    }

    fn hosts(&self) -> impl Iterator<Item = &str> {
        self.exec_host2
            .split_terminator('+')
            .filter_map(|it| it.split([':', '/']).next())
            .map(short)
    }
}

/// Reads `HOURS:MINUTES:SECONDS`, or plain seconds.
pub fn seconds(duration: &str) -> Option<u64> {
    let add =
        |sum: u64, part: &str| sum.checked_mul(60)?.checked_add(part.parse::<u32>().ok()?.into());
    duration.splitn(3, ':').try_fold(0, add)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_nodes_chunks_add_up() {
        for (vnodes, hosts, expected) in [
            ("(n1:ncpus=2)", "n1.lab:15002/0*2", Some(0)),
            ("(n1:ncpus=1:ngpus=2)+(n1:ngpus=2)", "", Some(4)),
            ("(n10:ngpus=5)+(n1[0]:ngpus=1+n1[1]:ngpus=2)", "n10:15002/0+n1:15002/0", Some(3)),
            ("(left:ngpus=5)+(right:ngpus=1:myngpus=7)", "n2.lab:15002/0+n1.lab:15002/0", Some(1)),
            ("(n2:ngpus=1)", "n2:15002/0", None),
            ("(n1:ngpus=-1)", "", None),
        ] {
            let (exec_vnode, exec_host2) = (vnodes.into(), hosts.into());
            let event = Event { exec_vnode, exec_host2, node: "n1".into(), ..Event::default() };
            assert_eq!(event.gpus_promised().ok(), expected, "{vnodes}");
            assert_eq!(event.spans_nodes(), hosts.contains('+'));
        }
    }

    #[test]
    fn a_forged_line_refuses_a_start_and_does_not_change_an_end() {
        let sound = "pbs.event().job.id=1.s\npbs.event().job.run_version=2\npbs.event().job.Account_Name=x\n";
        let forged = format!("{sound}pbs.event().job.id=9.s\npbs.event().job.run_version=0\n");
        let read = |event: &str, text: &str| {
            let event = Event::parse(&format!("hook_{event}_gpuguard_7.in"), text).ok()?;
            Some((event.kind, event.run(), event.id))
        };
        assert_eq!(read("execjob_begin", sound), Some((Kind::Begin, Some(2), "1.s".into())));
        assert_eq!([read("execjob_begin", &forged), read("execjob_launch", &forged)], [None, None]);
        assert_eq!(read("execjob_end", &forged), Some((Kind::End, None, "1.s".into())));
        assert_eq!(read("execjob_resize", sound).unwrap().0, Kind::Other);
    }

    #[test]
    fn a_duration_is_read() {
        assert_eq!(["100:01:05", "60", ""].map(seconds), [Some(360_065), Some(60), None]);
    }
}
