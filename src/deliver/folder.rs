//! A user's record folder: a file for each node of each attempt. The names alone say which job a file is of.

use crate::analysis::merge;
use crate::model::job_ref::JobRef;
use crate::model::record::{Document, Record};
use crate::os::files::{self, Readers};
use crate::os::log;
use anyhow::{Context, Result, anyhow, ensure};
use rayon::prelude::*;
use std::collections::{BTreeMap, HashSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub const LARGEST_RECORD_MIB: u64 = 16;
const MOST_NAMES: usize = 100_000;
const LARGEST_JOB_MIB: u64 = 1024;
const NO_ALIAS: &str = "-";
pub(super) const PRUNED_SUFFIX: &str = ".pruned";

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub job_id: String,
    /// `123_7` or `123+1`.
    pub alias: Option<JobRef>,
    pub ended_ms: i64,
}

impl Entry {
    /// From `<job>.<alias>.<attempt>.<end>.<cluster>.<node>.json`.
    fn parse(name: String) -> Option<Self> {
        let [job_id, alias, _, ended_ms, _, _] = name.strip_suffix(".json")?.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let (job_id, alias, ended_ms) = (job_id.to_owned(), alias.parse().ok(), ended_ms.parse().ok()?);
        Some(Self { name, job_id, alias, ended_ms })
    }

    pub fn array_id(&self) -> Option<u32> {
        match self.alias {
            Some(JobRef::Task(array_id, _)) => Some(array_id),
            _ => None,
        }
    }
}

/// For a part of a file name.
pub fn safe(text: &str) -> String {
    let safe: String =
        text.chars().take(64).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }).collect();
    if safe.is_empty() { "_".into() } else { safe }
}

pub fn read_record(path: &Path) -> Result<Record> {
    Record::parse(&files::read_bounded(path, LARGEST_RECORD_MIB)?)
        .map_err(|error| anyhow!("{}: {error}", path.display()))
}

pub fn save(folder: &Path, record: &Record) -> Result<()> {
    let (job, node) = (&record.job, record.nodes.first().context("a record has no node")?);
    let alias = Some(job.reference())
        .filter(|alias| alias.parent_id().is_some())
        .map_or(NO_ALIAS.into(), |alias| alias.to_string());
    let (cluster, ended_ms) = (safe(job.cluster.as_deref().unwrap_or_default()), job.ended_at.timestamp_millis());
    let name = format!("{}.{alias}.{}.{ended_ms}.{cluster}.{}.json", safe(&job.id), job.attempt, safe(&node.name));
    files::create_dir(folder, 0o700)?;
    files::write_atomic(&folder.join(name), &serde_json::to_vec(record)?, Readers::Nobody)
}

/// A folder's names at one moment.
#[derive(Debug, Default)]
pub struct Listing {
    pub folder: PathBuf,
    /// By job id.
    pub jobs: BTreeMap<String, Vec<Entry>>,
    /// Arrays of which tasks have been dropped.
    pub pruned_arrays: HashSet<u32>,
}

impl Listing {
    /// A folder that does not exist is empty.
    pub fn read(folder: &Path) -> Result<Self> {
        let mut listing = Self { folder: folder.to_owned(), ..Self::default() };
        let unreadable = || format!("cannot read the record folder {}", folder.display());
        let names = match std::fs::read_dir(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(listing),
            names => names.with_context(unreadable)?,
        };
        for (count, name) in names.enumerate() {
            ensure!(
                count < MOST_NAMES,
                "{} holds more than the limit of {MOST_NAMES} files; remove some",
                folder.display()
            );
            let Ok(name) = name.with_context(unreadable)?.file_name().into_string() else { continue };
            listing.pruned_arrays.extend(name.strip_suffix(PRUNED_SUFFIX).and_then(|id| id.parse::<u32>().ok()));
            if let Some(entry) = Entry::parse(name) {
                listing.jobs.entry(entry.job_id.clone()).or_default().push(entry);
            }
        }
        Ok(listing)
    }

    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.jobs.values().flatten()
    }

    /// The raw ids that a name stands for; with no name, that of the job that ended last.
    pub fn job_ids(&self, job: Option<&JobRef>) -> Vec<&str> {
        let Some(job) = job else {
            return self
                .entries()
                .max_by_key(|entry| entry.ended_ms)
                .map(|entry| entry.job_id.as_str())
                .into_iter()
                .collect();
        };
        let fits = |entry: &Entry| match job {
            JobRef::Id(id) => {
                entry.job_id == *id || entry.array_id().is_some_and(|array_id| id.parse() == Ok(array_id))
            }
            alias => entry.alias.as_ref() == Some(alias),
        };
        self.jobs.iter().filter(|(_, entries)| entries.iter().any(fits)).map(|(id, _)| id.as_str()).collect()
    }

    /// The job or the array that a name stands for.
    pub fn document(&self, job: Option<&JobRef>) -> Result<Option<Document>> {
        // One job at a time, since an array has many.
        let mut failure = None;
        let jobs = self
            .job_ids(job)
            .into_iter()
            .filter_map(|id| merge::latest(self.records(id).map_err(|error| failure = Some(error)).ok()?));
        let document = merge::document(jobs, job, self.is_pruned(job));
        match failure {
            Some(error) if document.is_none() => return Err(error),
            Some(error) => log::to_stderr(error),
            None => {}
        }
        Ok(document)
    }

    fn is_pruned(&self, job: Option<&JobRef>) -> bool {
        matches!(job, Some(JobRef::Id(id)) if id.parse().is_ok_and(|id| self.pruned_arrays.contains(&id)))
    }

    /// A file that cannot be read is named on stderr and left out, unless it is all that there is.
    pub fn records(&self, job_id: &str) -> Result<Vec<Record>> {
        let paths: Vec<PathBuf> =
            self.jobs.get(job_id).into_iter().flatten().map(|entry| self.folder.join(&entry.name)).collect();
        if paths.len() as u64 * LARGEST_RECORD_MIB > LARGEST_JOB_MIB {
            let bytes: u64 = paths.iter().filter_map(|path| Some(path.metadata().ok()?.len())).sum();
            ensure!(
                bytes <= LARGEST_JOB_MIB << 20,
                "the records of job {job_id} are larger than the limit of {LARGEST_JOB_MIB} MiB"
            );
        }
        let (mut records, mut errors) = (Vec::new(), Vec::new());
        // Starting threads takes longer than reading a few files.
        let results: Vec<_> = match paths.len() {
            0..32 => paths.iter().map(|path| read_record(path)).collect(),
            _ => paths.par_iter().map(|path| read_record(path)).collect(),
        };
        for result in results {
            result.map_or_else(|error| errors.push(error), |record| records.push(record));
        }
        if let Some(error) = errors.pop_if(|_| records.is_empty()) {
            return Err(error);
        }
        errors.into_iter().for_each(log::to_stderr);
        Ok(records)
    }
}
