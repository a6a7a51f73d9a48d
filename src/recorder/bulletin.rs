//! What the sampler publishes of running jobs: checkpoints and the node's state to the spool, and metrics.

use super::engine::Engine;
use super::supervisor::Setup;
use crate::deliver::queue::Queue;
use crate::deliver::spool::SpoolFile;
use crate::model::node_state::NodeState;
use crate::model::record::Record;
use crate::os::{files, log};
use crate::report::prometheus;
use anyhow::Result;
use std::collections::BTreeMap;
use std::path::PathBuf;

const TICKS_A_BULLETIN: i64 = 3;
const LONGEST_BULLETIN_MS: i64 = 30_000;

#[derive(Clone, Debug)]
pub struct Textfile {
    pub path: PathBuf,
    pub job_labels: bool,
}

#[derive(Default)]
pub struct Bulletin {
    /// By job id.
    checkpoints: BTreeMap<String, Record>,
    due_ms: i64,
    count: u64,
    /// Something has started or ended since the last bulletin.
    has_news: bool,
    has_failed: bool,
}

impl Bulletin {
    pub fn on_checkpoint(&mut self, record: Record) {
        self.checkpoints.insert(record.job.id.clone(), record);
        self.has_news = true;
    }

    pub fn on_finish(&mut self, record: &Record) {
        self.checkpoints.remove(&record.job.id);
        self.has_news = true;
    }

    /// The backlog has changed, and there may be no later bulletin.
    pub fn on_delivery(&mut self) {
        self.has_news = true;
    }

    /// Returns when to call again, if the sampler has anything left to say.
    pub fn publish(&mut self, engine: &Engine, setup: &Setup, queue: &mut Queue, now_ms: i64) -> Option<i64> {
        if setup.policy.spool.is_none() && setup.textfile.is_none() {
            self.checkpoints.clear();
            return None;
        }
        let has_runs = engine.runs().next().is_some();
        let period_ms = (TICKS_A_BULLETIN * setup.settings.interval_ms).clamp(500, LONGEST_BULLETIN_MS);
        // News waits a little on a busy node, but an exiting sampler must say that the node is free.
        let is_due =
            now_ms >= self.due_ms || (self.has_news && (!has_runs || now_ms >= self.due_ms - period_ms + 1000));
        if is_due {
            let written = self.write(engine, setup, queue, now_ms);
            if let (Err(error), false) = (&written, self.has_failed) {
                log::warn(error);
            }
            (self.has_failed, self.due_ms, self.count) = (written.is_err(), now_ms + period_ms, self.count + 1);
        }
        if has_runs { Some(self.due_ms) } else { queue.is_dropping_off().then_some(i64::MAX) }
    }

    fn write(&mut self, engine: &Engine, setup: &Setup, queue: &mut Queue, now_ms: i64) -> Result<()> {
        let has_news = std::mem::take(&mut self.has_news);
        let records = engine.records(|run| run.end_ms.is_none(), now_ms)?;
        let now = chrono::Utc::now();
        if let Some(spool) = setup.policy.spool.as_ref().filter(|_| has_news || self.count.is_multiple_of(2)) {
            let checkpoints =
                std::mem::take(&mut self.checkpoints).into_values().map(|record| SpoolFile::record(&record));
            let state = SpoolFile::state(&NodeState::of(&setup.node, &records, now));
            queue.drop_off(spool, checkpoints.chain([state]).collect::<Result<_>>()?);
        }
        if let Some(textfile) = &setup.textfile {
            let text = prometheus::render(&records, engine.store.backlog()?, now, textfile.job_labels);
            files::write_atomic(&textfile.path, text.as_bytes(), files::Readers::All)?;
        }
        Ok(())
    }
}
