//! A job as the scheduler's controller describes it, wherever in the cluster it is.

use crate::record::Named;

#[derive(Debug, Clone, PartialEq)]
pub struct QueuedJob {
    pub id: String,
    pub member: Option<String>,
    pub name: String,
    pub phase: Phase,
    /// Whether it is a part of a job of several parts, and not the first.
    pub is_later_part: bool,
    pub nodes: Vec<String>,
    /// Where its script runs, else the first of `nodes`.
    pub first_node: Option<String>,
    pub time_left: String,
    /// The most GPUs that its request can mean on one node, where that can be told.
    pub gpus_asked: Option<usize>,
}

/// Each text is the scheduler's own, such as `pending (Resources)` or `cancelled`.
#[derive(Debug, Clone, PartialEq)]
pub enum Phase {
    /// It does not run now, and may later.
    Waiting(String),
    /// It has its nodes, on which a prolog is still at work.
    Starting,
    Running,
    /// A controller remembers a job for a few minutes after its end.
    Ended(String),
}

impl QueuedJob {
    pub fn has_its_nodes(&self) -> bool {
        matches!(self.phase, Phase::Starting | Phase::Running)
    }

    pub fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended(_))
    }

    /// The user's text is in it: escape it.
    pub fn whereabouts(&self) -> String {
        let (job, node) = (self.label(), self.first_node.as_deref().unwrap_or("another node"));
        match &self.phase {
            Phase::Waiting(state) => {
                format!("job {job} is {state}, and can be reached once it runs")
            }
            Phase::Starting => format!("job {job} is starting on {node}"),
            Phase::Running => format!("job {job} is running on {node}"),
            Phase::Ended(state) => format!("job {job} has ended ({state})"),
        }
    }
}

impl Named for QueuedJob {
    fn id(&self) -> &str {
        &self.id
    }
    fn member(&self) -> Option<&str> {
        self.member.as_deref()
    }
    fn name(&self) -> Option<&str> {
        Some(&self.name)
    }
}
