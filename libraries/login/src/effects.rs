//! One login's effects: reading the user's records, waiting for a job, and asking root.

use std::cell::OnceCell;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::time::{Duration, Instant};

use gpuguard_core::{
    Account, Context, Dialect, Filter, JobId, JobRecord, NoJobPolicy, Result, Settings, Store,
    now_ms,
};
use gpuguard_root::job::{Failure, Inside};
use gpuguard_root::serve::{Reply, Request, Root, send};

use crate::choice::{Choice, Chooser, Hints, Jobs, Miss};
use crate::{Connection, Placement, Refusal, selector};

const LOOK_AGAIN: Duration = Duration::from_millis(100);

pub struct Login<'a> {
    pub account: Account,
    pub settings: Settings,
    pub dialect: &'static Dialect,
    root: Root<'a>,
    traced_caller: OnceCell<Option<String>>,
}

impl<'a> Login<'a> {
    /// `settings` is the file as root has read it.
    pub fn new(
        root: Root<'a>,
        dialect: &'static Dialect,
        account: Account,
        settings: Result<Vec<u8>>,
    ) -> Result<Self> {
        let settings = Settings::from_bytes(settings?)?;
        Ok(Self { account, settings, dialect, root, traced_caller: OnceCell::new() })
    }

    /// Waits for a job that is starting, but only where there is one.
    pub fn choose(&self, hints: Hints<'_>) -> Result<Choice, Refusal> {
        if hints.wanted.is_some_and(|wanted| wanted.len() > selector::MAX_BYTES) {
            let limit = selector::MAX_BYTES;
            return Err(Refusal::Request(format!(
                "a job's id or name takes at most {limit} bytes."
            )));
        }
        let deadline = Instant::now() + self.settings.start_wait();
        loop {
            let listing = Store::of_this_node().listing(self.account.uid);
            let chooser = Chooser {
                listing: &listing.map_err(Failure::Damaged)?,
                jobs: self,
                hints,
                dialect: self.dialect,
                admits_without_job: self.settings.no_job == NoJobPolicy::Admit,
                may_wait: Instant::now() < deadline,
                now_ms: now_ms(),
            };
            match chooser.choose() {
                Ok(choice) => return Ok(choice),
                Err(Miss::ForNow(_)) if chooser.may_wait => std::thread::sleep(LOOK_AGAIN),
                Err(Miss::ForNow(refusal) | Miss::Final(refusal)) => return Err(refusal),
            }
        }
    }

    /// Has root's process enter the chosen job, or show that the fence closes the GPUs outside it.
    pub fn enter(&self, choice: Choice, namespaces: bool) -> Result<Placement, Refusal> {
        let gpu_ids = self.settings.gpu_ids;
        if let Some(job) = &choice.job {
            // Before the move, since the job may be at its limit already.
            if self.settings.oom_kills_logins_first {
                self.offer_to_the_oom_killer().unwrap_or_else(|error| log::warn!("{error}"));
            }
            let inside = self.ask(&Request::Enter { job: job.id.clone(), namespaces })?;
            inside.warning.iter().for_each(|warning| log::warn!("{warning}"));
            return Ok(Placement::inside(job, &choice, inside, self.dialect, gpu_ids));
        }
        let inventory = Store::of_this_node().inventory()?.unwrap_or_default();
        let files = Filter::deny_all_gpus(&inventory).closed_files(&inventory).into_iter();
        self.ask(&Request::StayOutside { gpu_files: files.map(|file| file.path).collect() })?;
        Ok(Placement::outside_jobs(&choice, &inventory, gpu_ids))
    }

    /// With this score, the kernel prefers any process of the login to any that has the usual 0.
    fn offer_to_the_oom_killer(&self) -> Result<()> {
        let score = self.root.oom_score.as_ref().ok_or(ErrorKind::PermissionDenied.into());
        score.and_then(|mut score| score.write_all(b"1000")).cannot("raise the login's OOM score")
    }

    fn ask(&self, request: &Request) -> Result<Inside, Refusal> {
        let (socket, mut line) = (self.root.socket, String::new());
        let heard =
            send(socket, request).and_then(|()| BufReader::new(socket).read_line(&mut line));
        // Root's process is the one that enters the job, so whatever kills the job kills it too.
        if let (Ok(0), Request::Enter { job, .. }) = (&heard, request) {
            return Err(Refusal::Killed(job.clone()));
        }
        let answer = heard.and_then(|_| Ok(serde_json::from_str::<Reply>(&line)?));
        Ok(answer.cannot("ask the login's root process")??)
    }
}

impl Jobs for Login<'_> {
    fn record(&self, id: &JobId) -> Result<Option<JobRecord>> {
        Store::of_this_node().job(self.account.uid, id)
    }

    fn check(&self, id: &JobId) -> Result<(), Refusal> {
        self.ask(&Request::Check { job: id.clone(), seconds: self.settings.answer_seconds })
            .map(drop)
    }

    fn traced_caller(&self, Connection { from, to }: Connection) -> Option<String> {
        let trace = || (self.dialect.calling_job)([from, to], self.settings.caller_wait());
        self.traced_caller.get_or_init(trace).clone()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use gpuguard_core::Uid;
    use gpuguard_core::fixtures::{DIALECT, job};

    use super::*;
    use crate::Why;

    #[test]
    fn a_login_that_is_killed_in_its_job_is_no_fault_of_the_node() {
        let (roots, childs) = UnixStream::pair().unwrap();
        roots.shutdown(Shutdown::Write).unwrap();
        let root = Root { socket: &childs, oom_score: None };
        let account = Account::by_uid(Uid(0)).unwrap();
        let login = Login::new(root, &DIALECT, account, Ok(Vec::new())).unwrap();
        assert!(login.check(&7.into()).unwrap_err().cause().is_some());

        let choice = Choice { job: Some(job(7, 0, &[0])), ..Choice::outside_jobs(Why::NoJob) };
        let refusal = login.enter(choice, true).err().unwrap();
        assert_eq!(refusal.cause(), None);
        assert!(refusal.reason(&DIALECT).contains("killed as it entered job 7"));
    }
}
