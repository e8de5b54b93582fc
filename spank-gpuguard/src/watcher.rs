//! A thread of slurmd's that warns the terminals of logins of the time limit, and tells an exempt
//! account that it is outside its job. With no terminal on the node, it only lists a few directories.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpuguard_core::{JobId, JobRecord, Settings, Store, now_ms};
use gpuguard_guard::notices;
use gpuguard_guard::terminals::Terminal;
use gpuguard_slurm::{DIALECT, controller};

pub const ROUND: Duration = Duration::from_secs(2);
const CONTROLLER_PATIENCE: Duration = Duration::from_secs(5);
/// How old a job's known end may grow, since a limit can be changed; and near that end.
const ASK_AGAIN: Duration = Duration::from_secs(600);
const ASK_AGAIN_NEAR_THE_END: Duration = Duration::from_secs(60);
/// A greeting tells the time left. The controller is not asked about each task of a large array.
const JOBS_WITH_A_GREETING: std::ops::RangeInclusive<usize> = 2..=16;

#[derive(Default)]
pub struct Watcher {
    /// By id and start, since a requeue brings the same id.
    jobs: BTreeMap<(JobId, u64), Watched>,
    greeted: BTreeSet<Terminal>,
    /// One question a round, so that a silent controller holds up little else.
    may_ask: bool,
}

struct Watched {
    asked: Option<Instant>,
    /// Each terminal, with the end that it was warned of.
    warned: BTreeSet<(Terminal, Option<u64>)>,
}

impl Watcher {
    /// It leaves it to the caretaker to report what is wrong with the store.
    pub fn work(&mut self, store: &Store) {
        let (terminals, mut earlier) = (Terminal::all(), std::mem::take(&mut self.jobs));
        let settings = std::cell::LazyCell::new(|| Settings::load().unwrap_or_default());
        self.may_ask = true;
        self.greeted.retain(|terminal| terminals.contains(terminal));
        for owner in store.owners().unwrap_or_default() {
            let theirs: Vec<_> = terminals.iter().filter(|it| it.owner == owner).copied().collect();
            let count = store.listing(owner).map_or(0, |listing| listing.jobs.len());
            let has_greetings = JOBS_WITH_A_GREETING.contains(&count);
            if theirs.is_empty() && !has_greetings || settings.audit {
                continue;
            }
            let jobs = store.readable_jobs_of(owner).unwrap_or_default();
            for mut job in jobs.iter().cloned() {
                let key = (job.id.clone(), job.started_ms);
                let mut watched = earlier.remove(&key).unwrap_or_else(|| Watched::new(&job));
                let its =
                    if theirs.is_empty() { Vec::new() } else { Terminal::of_logins(&job, &theirs) };
                self.greeted.extend(&its);
                if !its.is_empty() {
                    self.warn_in_time(store, &mut watched, &mut job, its, settings.warning_ms());
                } else if has_greetings && job.ends_ms.is_none_or(|end| end < now_ms()) {
                    self.learn_end(store, &mut watched, &mut job, ASK_AGAIN);
                }
                self.jobs.insert(key, watched);
            }
            for terminal in theirs.into_iter().filter(Terminal::is_new) {
                if !self.greeted.contains(&terminal)
                    && notices::tell_if_exempt(terminal, &jobs, &settings, &DIALECT)
                {
                    self.greeted.insert(terminal);
                }
            }
        }
    }

    fn warn_in_time(
        &mut self,
        store: &Store,
        watched: &mut Watched,
        job: &mut JobRecord,
        mut terminals: Vec<Terminal>,
        warning_ms: u64,
    ) {
        let is_near = |job: &JobRecord| job.ends_ms.is_some_and(|end| end <= now_ms() + warning_ms);
        let is_due = |job: &JobRecord, warned: &BTreeSet<_>, terminal: &Terminal| {
            is_near(job)
                && job.time_left_ms(now_ms()).is_some()
                && !warned.contains(&(*terminal, job.ends_ms))
        };
        // The limit may have been extended a moment ago.
        let max_age = match terminals.iter().any(|it| is_due(job, &watched.warned, it)) {
            true => Duration::ZERO,
            false if is_near(job) => ASK_AGAIN_NEAR_THE_END,
            false => ASK_AGAIN,
        };
        if warning_ms == 0 || !self.learn_end(store, watched, job, max_age) {
            return;
        }
        terminals.retain(|terminal| is_due(job, &watched.warned, terminal));
        if let Some(left_ms) = job.time_left_ms(now_ms()) {
            notices::warn(job, &terminals, left_ms);
        }
        watched.warned.extend(terminals.into_iter().map(|terminal| (terminal, job.ends_ms)));
    }

    /// Gives `false` where the question must wait for another round. With no answer, what was known stays.
    fn learn_end(
        &mut self,
        store: &Store,
        watched: &mut Watched,
        job: &mut JobRecord,
        max_age: Duration,
    ) -> bool {
        if watched.asked.is_some_and(|asked| asked.elapsed() < max_age) {
            return true;
        }
        if !std::mem::take(&mut self.may_ask) {
            return false;
        }
        watched.asked = Some(Instant::now());
        let learned = controller::end_of(&job.id, CONTROLLER_PATIENCE).and_then(|end| {
            if job.ends_ms.replace(end) != Some(end) {
                store.lock(job.owner)?.update(&job.id, |record| record.ends_ms = Some(end))?;
            }
            Ok(())
        });
        learned.unwrap_or_else(|error| log::debug!("the end of job {} is unsure: {error}", job.id));
        true
    }
}

impl Watched {
    /// An end that the prolog has told counts as fresh, so that a short login asks nothing.
    fn new(job: &JobRecord) -> Self {
        let asked = job.ends_ms.filter(|&end| end > now_ms()).map(|_| Instant::now());
        Self { asked, warned: BTreeSet::new() }
    }
}
