//! Getting records out: to the job's owner and to the spool. Whatever touches such a path is a short-lived
//! child that has given up root.

pub mod collect;
pub mod courier;
pub mod folder;
mod intake;
pub mod pruning;
pub mod queue;
pub mod spool;
mod to_user;

use crate::model::template::PathTemplate;
use crate::report::Format;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Policy {
    pub user_dir: PathTemplate,
    pub folder_limits: FolderLimits,
    pub formats: Vec<Format>,
    pub ascii: bool,
    pub append_to_output: bool,
    pub array_reports_max: usize,
    pub spool: Option<spool::Spool>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FolderLimits {
    pub jobs: usize,
    pub age_ms: i64,
}
