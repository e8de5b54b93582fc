//! Distinct types for numbers that must never be taken for one another.

use std::collections::BTreeSet;
use std::fmt::{self, Display};

pub use gpuguard_root::record::JobId;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::fail;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uid(pub u32);

impl Uid {
    pub const ROOT: Self = Self(0);
}

/// A GPU's position in the scheduler's list for this node. It is not a device minor.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Idx(pub u32);

pub type IdxSet = BTreeSet<Idx>;

/// A character device as the kernel knows it, written `major:minor`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct DeviceNumber {
    pub major: u32,
    pub minor: u32,
}

impl DeviceNumber {
    /// The number of the character device that `stat` describes, if it describes one.
    pub fn of(stat: &rustix::fs::Stat) -> Option<Self> {
        use rustix::fs::{FileType, major, minor};
        (FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice)
            .then(|| Self { major: major(stat.st_rdev), minor: minor(stat.st_rdev) })
    }
}

impl TryFrom<String> for DeviceNumber {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        match text.split_once(':').map(|(major, minor)| (major.parse(), minor.parse())) {
            Some((Ok(major), Ok(minor))) => Ok(Self { major, minor }),
            _ => fail!("{text:?} is not major:minor"),
        }
    }
}

impl From<DeviceNumber> for String {
    fn from(number: DeviceNumber) -> Self {
        number.to_string()
    }
}

impl Display for DeviceNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.major, self.minor)
    }
}

macro_rules! display_as_inner {
    ($($name:ty),*) => {$(
        impl Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}
display_as_inner!(Uid, Idx);

pub fn comma_list(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_device_number_is_read_back(major: u32, minor: u32) {
            prop_assert_eq!(format!("{major}:{minor}").try_into(), Ok(DeviceNumber { major, minor }));
        }
    }
}
