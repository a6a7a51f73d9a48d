//! A job as people name it.

use std::fmt;
use std::str::FromStr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum JobRef {
    /// `123`: a job, a whole array or a heterogeneous job. Also `run-4711`, from `gpueff run`.
    Id(String),
    /// `123_7`.
    Task(u32, u32),
    /// `123+1`.
    Component(u32, u32),
}

impl FromStr for JobRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let pair = |separator| {
            let (job, index) = text.split_once(separator)?;
            Some((job.parse().ok()?, index.parse().ok()?))
        };
        if let Some((job, task)) = pair('_') {
            Ok(Self::Task(job, task))
        } else if let Some((job, offset)) = pair('+') {
            Ok(Self::Component(job, offset))
        } else if let Ok(id) = text.parse::<u32>() {
            Ok(Self::Id(id.to_string()))
        } else if text.strip_prefix("run-").is_some_and(|pid| pid.parse::<u32>().is_ok()) {
            Ok(Self::Id(text.to_owned()))
        } else {
            Err("write a job as 123, an array task as 123_7, or a component as 123+1".into())
        }
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Id(id) => f.write_str(id),
            Self::Task(job, task) => write!(f, "{job}_{task}"),
            Self::Component(job, offset) => write!(f, "{job}+{offset}"),
        }
    }
}

impl JobRef {
    /// The array or heterogeneous job that this is a part of.
    pub fn parent_id(&self) -> Option<u32> {
        match self {
            Self::Id(_) => None,
            Self::Task(job, _) | Self::Component(job, _) => Some(*job),
        }
    }
}
