//! What root reads of a job's record, which is /run/gpuguard/jobs/UID/JOB.json.

use std::fmt;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::error::{Context, Error, Result};
use crate::fail;
use crate::root_owned::{ROOT, RootOwned, Rules};
use crate::supervisor::Supervisor;

pub const STORE: &str = "/run/gpuguard";
pub const STORE_RULES: Rules = Rules { owner: ROOT, follows_links: false };
pub const FORMAT: u32 = 1;
pub const MAX_FILE_BYTES: u64 = 1 << 20;

/// The scheduler's name for a job. It is opaque, and safe to use as a file's name.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct JobId(String);

#[derive(Deserialize)]
pub struct Record {
    pub id: JobId,
    pub owner: u32,
    pub supervisor: Supervisor,
    pub cgroups: Cgroups,
    pub gpus: Vec<Gpu>,
    /// The GPU files that a login must find closed.
    pub closed: Vec<Device>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cgroups {
    /// Adoption puts a login in or below each of these.
    pub adopted: Vec<Cgroup>,
    /// A login enters these itself. Only cgroup v1 has any.
    pub joined: Vec<Cgroup>,
}

#[derive(Deserialize)]
pub struct Gpu {
    pub idx: u32,
    pub devices: Vec<Device>,
}

#[derive(Deserialize)]
pub struct Device {
    pub path: PathBuf,
}

impl Record {
    pub fn load(owner: u32, id: &JobId) -> Result<Option<Self>> {
        let Some(store) = RootOwned::open(STORE.as_ref(), STORE_RULES)? else { return Ok(None) };
        let file = store.below(&["jobs", &owner.to_string(), &format!("{id}.json")])?;
        let Some(file) = file else { return Ok(None) };
        let record: Self = decode(&file.read(MAX_FILE_BYTES)?).cannot_at("read", &file.path)?;
        if record.owner != owner || record.id != *id {
            fail!("{} describes another job", file.path.display());
        }
        Ok(Some(record))
    }
}

/// Reads the format number first, so that a later format is never taken for damage or misread.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        format: u32,
    }
    let damaged = |error: serde_json::Error| Error(format!("it is damaged: {error}"));
    match serde_json::from_slice::<Header>(bytes).map_err(damaged)?.format {
        FORMAT => serde_json::from_slice(bytes).map_err(damaged),
        other => fail!("it has format {other}, and this release of gpuguard reads format {FORMAT}"),
    }
}

impl TryFrom<String> for JobId {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let is_plain = text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'/');
        if !is_plain || !text.starts_with(char::is_alphanumeric) || text.len() > 200 {
            fail!("a job id is a letter or digit, then up to 199 visible characters but /");
        }
        Ok(Self(text))
    }
}

impl From<u32> for JobId {
    fn from(number: u32) -> Self {
        Self(number.to_string())
    }
}

impl JobId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
