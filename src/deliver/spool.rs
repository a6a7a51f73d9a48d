//! The folder that nodes write and `collect` empties.

use super::folder;
use crate::model::node_state::NodeState;
use crate::model::record::{Record, State};
use crate::os::files::{self, Readers};
use crate::os::user;
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub(super) const FINAL_SUFFIX: &str = ".final.json";
pub(super) const CHECKPOINT_SUFFIX: &str = ".running.json";
const STATES_FOLDER: &str = "nodes";
const LARGEST_STATE_MIB: u64 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Spool {
    pub dir: PathBuf,
    /// Who writes there, since most shared file systems squash root. `None` for whoever runs the sampler.
    pub user: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SpoolFile {
    /// From the spool folder.
    pub name: String,
    content: String,
    is_public: bool,
}

fn state_name(node: &str) -> String {
    format!("{STATES_FOLDER}/{}.json", folder::safe(node))
}

impl SpoolFile {
    /// A checkpoint replaces the one before, but never a final record.
    pub fn record(record: &Record) -> Result<Self> {
        let (job, node) = (&record.job, record.nodes.first().context("a record has no node")?);
        let started_ms = node.started_at.unwrap_or(node.ended_at).timestamp_millis();
        let stage = if job.state == State::Running { CHECKPOINT_SUFFIX } else { FINAL_SUFFIX };
        let (cluster, node) = (folder::safe(job.cluster.as_deref().unwrap_or_default()), folder::safe(&node.name));
        let name = format!("{cluster}.{}.{}.{node}.{started_ms}{stage}", job.id, job.attempt);
        Ok(Self { name, content: serde_json::to_string(record)?, is_public: false })
    }

    pub fn state(state: &NodeState) -> Result<Self> {
        Ok(Self { name: state_name(&state.node), content: serde_json::to_string(state)?, is_public: true })
    }
}

/// Anyone could forge or remove records in a folder that all can write.
pub fn check_folder(folder: &Path) -> Result<()> {
    let found = folder.metadata().with_context(|| format!("cannot reach the spool folder {}", folder.display()))?;
    ensure!(found.is_dir(), "the spool {} is not a folder", folder.display());
    ensure!(found.mode() & 0o002 == 0, "anyone can write in the spool folder {0}; run chmod o-w {0}", folder.display());
    Ok(())
}

impl Spool {
    /// Whose files `collect` believes.
    pub fn writer_uid(&self) -> Result<Option<u32>> {
        self.user.as_deref().map(|name| Ok(user::named(name).context("spool_user")?.0)).transpose()
    }

    /// Gives up root.
    pub(super) fn receive(&self, dropped: &[SpoolFile]) -> Result<()> {
        if let Some(name) = &self.user {
            let (uid, account) = user::named(name).context("spool_user")?;
            user::become_user(uid, account.gid, Some(name))?;
        }
        check_folder(&self.dir)?;
        if dropped.iter().any(|file| file.is_public) {
            files::create_dir(&self.dir.join(STATES_FOLDER), 0o755)?;
            check_folder(&self.dir.join(STATES_FOLDER))?;
        }
        dropped.iter().try_for_each(|file| {
            let readers = if file.is_public { Readers::All } else { Readers::Nobody };
            files::write_atomic(&self.dir.join(&file.name), file.content.as_bytes(), readers)
        })
    }

    /// Checks, as the one who writes there, that the spool can be written.
    pub fn probe(&self) -> Result<()> {
        let state = SpoolFile { name: format!("{STATES_FOLDER}/.probe"), content: String::new(), is_public: true };
        super::courier::send(&super::courier::Parcel::Spool(self.clone(), vec![state])).map(drop)
    }

    /// The final records of a job that have not been collected yet, as far as the caller may read them.
    pub fn waiting_records(&self, job_id: &str) -> Vec<Record> {
        let is_wanted = |name: &str| name.ends_with(FINAL_SUFFIX) && name.split('.').nth(1) == Some(job_id);
        let files = std::fs::read_dir(&self.dir).into_iter().flatten().flatten();
        let wanted = files.filter(|file| file.file_name().to_str().is_some_and(is_wanted));
        wanted.filter_map(|file| folder::read_record(&file.path()).ok()).collect()
    }

    /// `None` if the node has left none.
    pub fn state_of(&self, node: &str) -> Option<NodeState> {
        serde_json::from_slice(&files::read_bounded(&self.dir.join(state_name(node)), LARGEST_STATE_MIB).ok()?).ok()
    }
}
