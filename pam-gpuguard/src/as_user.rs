//! What the module decides, in a child that runs as the user.

use std::sync::Mutex;

use gpuguard_core::gpu::variables::MASKS;
use gpuguard_core::{Account, Context, Dialect, Error, Exemptions, Result, logging};
use gpuguard_login::pam_options::Options;
use gpuguard_login::{ADMITTED, Choice, Connection, Hints, Login, Refusal, Visitor, Why};
use gpuguard_root::serve::{Request, Root, send};

use crate::DIALECTS;
use crate::verdict::{Answer, Call, Verdict};

/// Root writes the lines, so that the journal shows them as root's and under sshd's pid.
static LOG: Mutex<Vec<(i32, String)>> = Mutex::new(Vec::new());

/// Gives a [`Verdict`] as JSON.
pub fn decide(root: Root<'_>, call: &Call, settings: Result<Vec<u8>>) -> String {
    logging::install(|level, line| {
        if let (Some(priority), Ok(mut log)) = (logging::priority(level), LOG.lock()) {
            log.push((priority, line.into()));
        }
    });
    let connection = call.connection.as_deref().and_then(Connection::parse);
    let source = connection.map(|connection| connection.from.ip());
    let dialect = Dialect::in_force(DIALECTS);
    let visitor = Visitor { user: (&call.user).into(), source, dialect };
    let decide = || {
        let account = Account::by_name(&call.user)?;
        let options = Options::parse(&call.arguments).map_err(Error)?;
        let socket = root.socket;
        let login = Login::new(root, dialect, account, settings)?;
        let is_exempt = Exemptions::cover(&login.account, &login.settings);
        // Said either way, so that nothing which is read later can claim it.
        send(socket, &Request::Exempt(is_exempt)).cannot("tell the login's root process")?;
        if is_exempt {
            return Ok(Answer::Ignore.into());
        }
        match call.is_session {
            false if login.settings.audit => {
                visitor.audited(login.choose(Hints::default()));
                Ok(Answer::Ignore.into())
            }
            false => admit(&login, &options),
            true if login.settings.audit || options.fence_only => Ok(Answer::Admit.into()),
            true => adopt(&login, &options, call.admitted.as_deref(), connection, &visitor),
        }
    };
    let mut verdict = decide().unwrap_or_else(|refusal| {
        visitor.refused(&refusal);
        Verdict { messages: vec![refusal.sentence(dialect)], ..Answer::Refuse.into() }
    });
    verdict.log = LOG.lock().map(|log| log.clone()).unwrap_or_default();
    serde_json::to_string(&verdict).unwrap_or_default()
}

fn admit(login: &Login<'_>, options: &Options) -> Result<Verdict, Refusal> {
    match login.choose(Hints::default()) {
        Ok(Choice { why: Why::NoJob, .. }) if options.ignore_no_job => Ok(Answer::Ignore.into()),
        Ok(Choice { why: Why::NoJob, .. }) => Ok(Answer::Admit.into()),
        Ok(_) => {
            let variables = vec![format!("{ADMITTED}={}", options.for_session())];
            Ok(Verdict { variables, ..Answer::Admit.into() })
        }
        Err(refusal) if refusal.means_no_job() && options.ignore_no_job => {
            Ok(Answer::Ignore.into())
        }
        Err(refusal) => Err(refusal),
    }
}

fn adopt(
    login: &Login<'_>,
    options: &Options,
    admitted: Option<&str>,
    connection: Option<Connection>,
    visitor: &Visitor,
) -> Result<Verdict, Refusal> {
    let options = options.with(admitted.unwrap_or_default());
    let choice = match login.choose(Hints { connection, ..Hints::default() }) {
        // Another module of the account stack let this user in without a job.
        Err(refusal) if refusal.means_no_job() && admitted.is_none() => {
            Choice::outside_jobs(Why::NoJob)
        }
        choice => choice?,
    };
    let placement = login.enter(choice, options.join_container)?;
    let removed = MASKS.into_iter().chain([ADMITTED]).map(str::to_owned);
    let set = placement.x11.iter().filter(|_| options.x11).chain(&placement.variables);
    let variables = removed.chain(set.map(|(name, value)| format!("{name}={value}"))).collect();
    log::info!("{}", visitor.admitted(&placement));
    // sshd shows PAM's messages only to a login that has no command.
    let messages = placement.greeting(login, false).into_iter().chain(placement.notice).collect();
    Ok(Verdict { variables, messages, ..Answer::Admit.into() })
}

impl From<Answer> for Verdict {
    fn from(answer: Answer) -> Self {
        Self { answer, ..Self::default() }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use gpuguard_core::Uid;

    use super::*;

    #[test]
    fn the_first_request_says_whether_the_account_is_exempt() {
        let user = Account::by_uid(Uid(65534)).unwrap().name.into_string().unwrap();
        for (exempt, first) in [(&*user, "{\"Exempt\":true}\n"), ("", "{\"Exempt\":false}\n")] {
            let (mut roots, childs) = UnixStream::pair().unwrap();
            let (user, arguments) = (user.clone(), vec!["fence".into()]);
            let call = Call { user, arguments, is_session: true, connection: None, admitted: None };
            let root = Root { socket: &childs, oom_score: None };
            decide(root, &call, Ok(format!("exempt_users = ['{exempt}']").into()));
            drop(childs);
            let mut said = String::new();
            roots.read_to_string(&mut said).unwrap();
            assert_eq!(said, first);
        }
    }
}
