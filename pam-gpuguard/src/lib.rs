//! `pam_gpuguard.so`. Its account phase decides who may log in. Its session phase adopts the whole
//! connection, or with the option `fence` lets exempt accounts out of the fence.
//!
//! The move waits for the session phase because that runs in sshd's lasting process for every way
//! of authenticating, and can come after pam_systemd, which would undo an earlier move.

#[allow(unsafe_code)]
mod handle;
#[allow(unsafe_code)]
mod hooks;

use gpuguard_core::account::{Account, Exemptions};
use gpuguard_core::error::Error;
use gpuguard_core::fence;
use gpuguard_core::gpu::variables::MASKS;
use gpuguard_core::ids::Uid;
use gpuguard_core::login::pam_options::Options;
use gpuguard_core::login::{ADMITTED, Choice, Connection, Hints, Refusal, Visitor, Why, choose};
use gpuguard_core::settings::Settings;
use pam::constants::PamResultCode::{
    self, PAM_IGNORE, PAM_PERM_DENIED, PAM_SESSION_ERR, PAM_SUCCESS,
};

use handle::Handle;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Account,
    Session,
}

/// An ordinary user's login, to which this line applies.
struct Login<'a> {
    visitor: &'a Visitor,
    connection: Option<Connection>,
    account: Account,
    options: Options,
    settings: Settings,
}

/// Runs `phase`, and turns a refusal into a sentence for the user and a line in the log.
fn run(mut pam: Handle<'_>, arguments: &[String], phase: Phase) -> PamResultCode {
    gpuguard_core::log::install(|level, line| {
        gpuguard_core::sys::syslog::write(level, &format!("pam_gpuguard: {line}"))
    });
    let connection = pam.get(Connection::VARIABLE).and_then(|text| Connection::parse(&text));
    let user = pam.user().unwrap_or_default().into();
    let visitor = Visitor { user, source: connection.map(|connection| connection.from.ip()) };
    decide(&mut pam, arguments, phase, &visitor, connection).unwrap_or_else(|refusal| {
        visitor.refused(&refusal);
        pam.complain(&refusal.sentence());
        if phase == Phase::Account { PAM_PERM_DENIED } else { PAM_SESSION_ERR }
    })
}

fn decide(
    pam: &mut Handle<'_>,
    arguments: &[String],
    phase: Phase,
    visitor: &Visitor,
    connection: Option<Connection>,
) -> Result<PamResultCode, Refusal> {
    let account = Account::by_name(&visitor.user.to_string_lossy()).map_err(Refusal::Broken)?;
    // Before anything that can be misconfigured, so that root is never locked out.
    if account.uid == Uid::ROOT {
        return Ok(exempt(phase));
    }
    let options = Options::parse(arguments).map_err(|cause| Refusal::Broken(Error(cause)))?;
    if !options.applies_to(&pam.service().unwrap_or_default()) {
        return Ok(PAM_IGNORE);
    }
    let settings = Settings::load().map_err(Refusal::Broken)?;
    if Exemptions::cover(&account, &settings) {
        return Ok(exempt(phase));
    }
    let login = Login { visitor, connection, account, options, settings };
    match phase {
        Phase::Account if login.settings.audit => {
            visitor.audit(&login.account, Hints::default(), &login.settings);
            Ok(PAM_IGNORE)
        }
        Phase::Account => login.admit(pam),
        Phase::Session if login.settings.audit || login.options.fence_only => Ok(PAM_SUCCESS),
        Phase::Session => login.adopt(pam).map(|()| PAM_SUCCESS),
    }
}

fn exempt(phase: Phase) -> PamResultCode {
    if phase == Phase::Account {
        return PAM_IGNORE;
    }
    fence::release_this_process().unwrap_or_else(|error| tracing::error!("{error}"));
    PAM_SUCCESS
}

impl Login<'_> {
    fn admit(&self, pam: &mut Handle<'_>) -> Result<PamResultCode, Refusal> {
        match choose(&self.account, Hints::default(), &self.settings) {
            Ok(Choice { why: Why::NoJob, .. }) if self.options.ignore_no_job => Ok(PAM_IGNORE),
            Ok(Choice { why: Why::NoJob, .. }) => Ok(PAM_SUCCESS),
            Ok(_) => pam.set(ADMITTED, &self.options.for_session()).map(|()| PAM_SUCCESS),
            Err(refusal) if refusal.means_no_job() && self.options.ignore_no_job => Ok(PAM_IGNORE),
            Err(refusal) => Err(refusal),
        }
    }

    fn adopt(&self, pam: &mut Handle<'_>) -> Result<(), Refusal> {
        let admitted = pam.take(ADMITTED);
        let options = self.options.with(admitted.as_deref().unwrap_or_default());
        let hints = Hints { connection: self.connection, ..Hints::default() };
        let mut choice = match choose(&self.account, hints, &self.settings) {
            // Another module of the account stack let this user in without a job.
            Err(refusal) if refusal.means_no_job() && admitted.is_none() => {
                Choice::outside_jobs(Why::NoJob)
            }
            choice => choice?,
        };
        let placement = choice.enter(&self.account, &self.settings)?;
        // sshd shows PAM's messages only to a login that has no command.
        let greeting = placement.greeting(self.account.uid, false);
        if let Some(mut job) = choice.job {
            if let Some(x11) = job.x11()?.filter(|_| options.x11) {
                pam.set("DISPLAY", &x11.display)?;
                x11.authority.iter().try_for_each(|path| pam.set("XAUTHORITY", path))?;
            }
            if options.join_container {
                job.enter_namespaces()?;
            }
        }
        MASKS.iter().for_each(|name| drop(pam.take(name)));
        placement.variables.iter().try_for_each(|(name, value)| pam.set(name, value))?;
        greeting.iter().for_each(|line| pam.inform(line));
        placement.notice.iter().for_each(|notice| pam.inform(&format!("gpuguard: {notice}")));
        self.visitor.admitted(&placement);
        Ok(())
    }
}
