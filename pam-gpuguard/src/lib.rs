//! `pam_gpuguard.so`. Its account phase decides who may log in. Its session phase adopts the whole
//! connection, or with the option `fence` lets exempt accounts out of the fence.
//!
//! The move waits for the session phase because that runs in sshd's lasting process for every way
//! of authenticating, and can come after pam_systemd, which would undo an earlier move.

#[allow(unsafe_code)]
mod handle;
#[allow(unsafe_code)]
mod hooks;
mod options;

use gpuguard_core::account::{Account, Exemptions};
use gpuguard_core::error::Error;
use gpuguard_core::fence;
use gpuguard_core::login::{ADMITTED, OpenJob, Placement, Refusal};
use gpuguard_core::settings::{NoJobPolicy, Settings};
use pam::constants::PamResultCode::{self, PAM_IGNORE, PAM_SUCCESS};

use handle::Handle;
use options::Options;

type Phase = fn(&mut Handle<'_>, &Account, &Options) -> Result<PamResultCode, Refusal>;

fn account(
    pam: &mut Handle<'_>,
    account: &Account,
    options: &Options,
) -> Result<PamResultCode, Refusal> {
    let settings = Settings::load().map_err(Refusal::Broken)?;
    if Exemptions::cover(account, &settings) {
        return Ok(PAM_IGNORE);
    }
    match OpenJob::find(account.uid, None, settings.stepd_timeout()) {
        Ok(_) => pam.set(ADMITTED, &options.for_session()).map(|()| PAM_SUCCESS),
        Err(refusal) if refusal.means_no_job() && options.ignore_no_job => Ok(PAM_IGNORE),
        Err(refusal) if refusal.means_no_job() && settings.no_job == NoJobPolicy::Admit => {
            Ok(PAM_SUCCESS)
        }
        Err(refusal) => Err(refusal),
    }
}

fn session(
    pam: &mut Handle<'_>,
    account: &Account,
    options: &Options,
) -> Result<PamResultCode, Refusal> {
    let settings = Settings::load().map_err(Refusal::Broken)?;
    if Exemptions::cover(account, &settings) {
        return fence::release_this_process().map(|()| PAM_SUCCESS).map_err(Refusal::Broken);
    }
    if options.fence_only {
        return Ok(PAM_SUCCESS);
    }
    let admitted = pam.take(ADMITTED);
    let options = options.with(admitted.as_deref().unwrap_or_default());
    let placement = match OpenJob::find(account.uid, None, settings.stepd_timeout()) {
        Ok(mut job) => {
            let placement = job.adopt(&settings)?;
            if let Some(x11) = job.x11()?.filter(|_| options.x11) {
                pam.set("DISPLAY", &x11.display)?;
                x11.authority.iter().try_for_each(|path| pam.set("XAUTHORITY", path))?;
            }
            if options.join_container {
                job.enter_namespaces()?;
            }
            placement
        }
        // The account stack let this user in without a job, by our policy or by another module.
        Err(refusal)
            if refusal.means_no_job()
                && (admitted.is_none() || settings.no_job == NoJobPolicy::Admit) =>
        {
            Placement::outside_jobs(account, &settings)?
        }
        Err(refusal) => return Err(refusal),
    };
    gpuguard_core::gpu::variables::MASKS.iter().for_each(|name| drop(pam.take(name)));
    placement.variables.iter().try_for_each(|(name, value)| pam.set(name, value))?;
    placement.notice.iter().for_each(|notice| pam.inform(&format!("gpuguard: {notice}")));
    placement.log(account);
    Ok(PAM_SUCCESS)
}

/// Runs `phase`, and turns a refusal into `denied`, a sentence for the user and a line in the log.
fn run(
    mut pam: Handle<'_>,
    arguments: &[String],
    phase: Phase,
    denied: PamResultCode,
) -> PamResultCode {
    gpuguard_core::log::install(|level, line| {
        gpuguard_core::sys::syslog::write(level, &format!("pam_gpuguard: {line}"))
    });
    let user = pam.user().unwrap_or_default();
    let outcome = Account::by_name(&user).map_err(Refusal::Broken).and_then(|account| {
        // Before anything that can be misconfigured, so that root is never locked out.
        if account.uid == gpuguard_core::ids::Uid::ROOT {
            if denied == PamResultCode::PAM_SESSION_ERR {
                fence::release_this_process().unwrap_or_else(|error| tracing::error!("{error}"));
                return Ok(PAM_SUCCESS);
            }
            return Ok(PAM_IGNORE);
        }
        let options = Options::parse(arguments).map_err(|cause| Refusal::Broken(Error(cause)))?;
        if options.applies_to(&pam.service().unwrap_or_default()) {
            phase(&mut pam, &account, &options)
        } else {
            Ok(PAM_IGNORE)
        }
    });
    outcome.unwrap_or_else(|refusal| {
        refusal.log(user.as_ref());
        pam.complain(&refusal.sentence());
        denied
    })
}
