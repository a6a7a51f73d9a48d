//! Finding a job: in a database, in the caller's folder, in this node's sampler, or on the job's nodes.

use super::config::Config;
use super::remote;
use crate::analysis::merge;
use crate::deliver::folder::Listing;
use crate::model::job_ref::JobRef;
use crate::model::record::{Document, Record, State};
use crate::os::{log, user};
use crate::recorder::live;
use crate::slurm::queue::{self, QueuedJob};
use crate::store::database::{Address, Database};
use crate::store::ledger;
use crate::store::node::NodeStore;
use anyhow::{Result, anyhow};
use std::time::{Duration, Instant};

/// As long as an epilog may take.
const EPILOG_WAIT: Duration = Duration::from_secs(5);
const LOOK_EVERY: Duration = Duration::from_millis(40);
const ASK_SLURM_EVERY: Duration = Duration::from_millis(500);

pub struct Lookup<'a> {
    pub config: &'a Config,
    /// `None` for the caller's latest.
    pub job: Option<&'a JobRef>,
}

fn is_final(document: &Document) -> bool {
    match document {
        Document::Job(record) => record.is_complete() && matches!(record.job.state, State::Ended | State::Failed),
        Document::Array(_) => true,
    }
}

fn ended_at(document: &Document) -> Option<chrono::DateTime<chrono::Utc>> {
    match document {
        Document::Job(record) => Some(record.job.ended_at),
        Document::Array(array) => array.tasks.iter().map(|task| task.job.ended_at).max(),
    }
}

impl Lookup<'_> {
    pub fn in_database(&self, address: &Address) -> Result<Document> {
        let found = Database::open(address)?.consistently(|sql| ledger::document(sql, self.job))?;
        found.ok_or_else(|| anyhow!("{address} has no record of {}; `gpueff jobs --db` lists its jobs", self.wanted()))
    }

    fn wanted(&self) -> String {
        self.job.map_or("any job".into(), |job| format!("job {job}"))
    }

    pub fn anywhere(&self) -> Result<Document> {
        if self.job.is_some()
            && let Some(document) = self.stored()?.filter(is_final)
        {
            return Ok(document);
        }
        let here = self.running_here()?;
        let is_all_here =
            self.job.is_some() && here.iter().any(|record| record.is_complete() && record.job.array.is_none());
        let mut queued = if is_all_here { Vec::new() } else { queue::find(self.job, user::current_uid()) };
        let mut stored = self.after_epilogs(&mut queued)?;
        // With no name, a finished job comes before a running one.
        if let Some(document) = stored.take_if(|_| self.job.is_none() && user::current_uid() != 0) {
            return Ok(document);
        }
        let running = queued
            .iter()
            .filter(|job| job.is_running() && (self.job.is_some() || stored.is_none()))
            .max_by_key(|job| job.started_unix_s);
        running.inspect(|task| self.note_if_array(task));
        let live =
            match running.filter(|job| !here.iter().any(|record| record.job.id == job.id && record.is_complete())) {
                Some(job) => match remote::once(self.config, job) {
                    Ok(records) => records,
                    Err(error) if here.is_empty() && stored.is_none() => return Err(error),
                    Err(_) => here,
                },
                None => here,
            };
        let live = merge::document(merge::latest(latest_job(live)), None, false);
        let found = match (stored, live) {
            (Some(Document::Job(earlier)), Some(Document::Job(mut now))) if earlier.job.id == now.job.id => {
                let is_earlier = earlier.job.attempt < now.job.attempt;
                now.earlier_attempts =
                    earlier.earlier_attempts.iter().cloned().chain(is_earlier.then(|| earlier.brief())).collect();
                Some(Document::Job(now))
            }
            (stored, live) => stored.into_iter().chain(live).max_by_key(ended_at),
        };
        found.ok_or_else(|| self.not_found(&queued))
    }

    /// A running array is shown one task at a time.
    pub fn note_if_array(&self, shown: &QueuedJob) {
        let array = shown.name.split_once('_').map(|(array, _)| JobRef::Id(array.into()));
        if let Some(id) = self.job.filter(|job| array.as_ref() == Some(job)) {
            log::to_stderr(format_args!(
                "{id} is an array, and this is its task {}; `report {id}` sums up those that have ended",
                shown.name
            ));
        }
    }

    /// For a job that has just left its nodes, and whose record may be on its way.
    pub fn after_end(&self) -> Result<Document> {
        let began = Instant::now();
        while began.elapsed() < ASK_SLURM_EVERY && !self.stored()?.as_ref().is_some_and(is_final) {
            std::thread::sleep(LOOK_EVERY);
        }
        self.anywhere()
    }

    /// The job's running records on this node.
    pub fn running_here(&self) -> Result<Vec<Record>> {
        let mut records = live::ask(&self.config.state_dir())?;
        records.retain(|record| self.job.is_none_or(|job| record.job.is_named(job)));
        Ok(records)
    }

    /// What has been written down.
    pub fn stored(&self) -> Result<Option<Document>> {
        let mut found = Vec::new();
        if user::current_uid() == 0 {
            let on_node =
                Some(NodeStore::path_in(&self.config.state_dir())).filter(|path| path.exists()).map(Address::File);
            for address in on_node.iter().chain(&self.config.cluster_db) {
                found.extend(Database::open(address)?.consistently(|sql| ledger::document(sql, self.job))?);
            }
        }
        for dir in self.config.user_dirs() {
            found.extend(Listing::read(&dir)?.document(self.job)?);
        }
        // Of copies of one job, the one with more nodes; else the first, since root's shows whose a stranger's process was.
        let nodes = |document: &Document| if let Document::Job(record) = document { record.nodes.len() } else { 0 };
        Ok(found.into_iter().rev().max_by_key(|document| (ended_at(document), nodes(document))))
    }

    /// Nothing waits for a node's epilog, so `salloc` returns before its job's record is written. The records are read
    /// after Slurm was asked, or a job that ended between the two would be in neither.
    fn after_epilogs(&self, queued: &mut Vec<QueuedJob>) -> Result<Option<Document>> {
        let (began, mut asked) = (Instant::now(), Instant::now());
        let mut awaited = queued.clone();
        loop {
            let stored = self.stored()?;
            let has_arrived = |job: &QueuedJob| matches!(&stored, Some(Document::Job(record)) if record.job.id == job.id && record.is_complete());
            let is_completing = |job: &QueuedJob| queued.iter().any(|now| now.id == job.id && now.is_completing());
            awaited.retain(|job| is_completing(job) && !has_arrived(job));
            if awaited.is_empty() || began.elapsed() > EPILOG_WAIT {
                return Ok(stored);
            }
            std::thread::sleep(LOOK_EVERY);
            if asked.elapsed() > ASK_SLURM_EVERY {
                (*queued, asked) = (queue::find(self.job, user::current_uid()), Instant::now());
            }
        }
    }

    fn not_found(&self, queued: &[QueuedJob]) -> anyhow::Error {
        let dirs = self.config.user_dirs();
        let place = dirs.first().map_or("your home".into(), |dir| dir.display().to_string());
        match (self.job, queued.first()) {
            (Some(job), Some(queued)) if queued.state == "PENDING" => {
                anyhow!("job {job} has not started yet; ask again once it runs")
            }
            _ if user::current_uid() == 0 => anyhow!(
                "this node has no record of {}; ask on the job's node, or name a database with --db",
                self.wanted()
            ),
            (Some(job), _) => anyhow!(
                "no record of job {job} in {place}; only your own jobs with GPUs have one, and `gpueff jobs` lists them"
            ),
            (None, _) => anyhow!("no records in {place} yet; run a job with a GPU, or try `gpueff demo`"),
        }
    }
}

/// Of records of several jobs, those of the one that started last.
pub fn latest_job(mut records: Vec<Record>) -> Vec<Record> {
    let latest_id = records.iter().max_by_key(|record| record.job.started_at).map(|record| record.job.id.clone());
    records.retain(|record| Some(&record.job.id) == latest_id.as_ref());
    records
}
