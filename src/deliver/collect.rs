//! Loads records into a cluster's database, a batch to a transaction.

use super::intake::{self, RecordFile, Verdict};
use super::spool::Spool;
use crate::analysis::summary;
use crate::model::record::{Record, State};
use crate::os::user;
use crate::report::js1;
use crate::slurm::accounting::{self, Accounts};
use crate::slurm::commands;
use crate::store::database::{Address, Database};
use crate::store::ledger::{self, Entry};
use anyhow::{Result, anyhow};
use rayon::prelude::*;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::sync::mpsc;

const RECORDS_A_BATCH: usize = 2000;
const FILES_AT_ONCE: usize = 200;
/// Reading and removing a file is mostly waiting, above all on a network file system.
const FILE_THREADS: usize = 8;
/// Bounds the memory where records are large.
const GPUS_AND_PROCESSES_A_BATCH: usize = 20_000;
/// For this long after its end, Slurm's accounts are asked again about a job that they did not have yet.
const ACCOUNTS_LAG_S: f64 = 6.0 * 3600.0;

type AccountsByCluster = BTreeMap<Option<String>, Accounts>;

/// What a person watching is told.
pub trait Progress: Sync {
    fn expect(&self, records: u64);
    fn advance(&self, records: u64);
    fn warn(&self, message: &anyhow::Error);
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub loaded: u64,
    pub failed: u64,
    pub comments_written: u64,
    pub comments_failed: bool,
}

pub struct Collector<'a> {
    pub database: &'a Database,
    pub spool: Option<&'a Spool>,
    pub asks_sacct: bool,
    pub writes_admin_comments: bool,
    pub progress: &'a dyn Progress,
    pub outcome: Outcome,
    /// Those that `sacct` has failed for.
    pub unaccounted_clusters: HashSet<Option<String>>,
}

#[derive(Default)]
struct Batch<'a> {
    records: Vec<Entry>,
    spooled: Vec<&'a RecordFile>,
    weight: usize,
    failed: u64,
}

impl Batch<'_> {
    /// Returns whether it is full.
    fn add(&mut self, entry: Entry) -> bool {
        self.weight += entry.record().gpus.iter().map(|gpu| 1 + gpu.processes.len()).sum::<usize>();
        self.records.push(entry);
        self.records.len() >= RECORDS_A_BATCH || self.weight >= GPUS_AND_PROCESSES_A_BATCH
    }
}

impl Collector<'_> {
    pub fn collect(mut self, paths: &[PathBuf]) -> Result<Outcome> {
        let (mut record_files, mut databases) = (Vec::new(), Vec::new());
        for path in paths {
            if path.is_dir() {
                record_files.extend(intake::in_folder(path, self.spool.map(|spool| spool.dir.as_path()))?);
            } else if intake::is_database(path)? {
                databases.push((path, Database::open(&Address::File(path.clone()))?));
            } else {
                record_files.push(RecordFile { path: path.clone(), is_spooled: false, is_found: false });
            }
        }
        let counts = databases.iter().map(|(_, database)| ledger::record_count(database.sql()));
        self.progress.expect(record_files.len() as u64 + counts.sum::<Result<u64>>()?);
        self.settle_earlier()?;
        self.load_files(&record_files)?;
        for (path, database) in databases {
            let mut batch = Batch::default();
            ledger::each_record(database.sql(), |record| {
                match record {
                    Ok(record) => {
                        return if batch.add(record) { self.store(std::mem::take(&mut batch)) } else { Ok(()) };
                    }
                    Err(why) => self.progress.warn(&anyhow!("{}: {why:#}", path.display())),
                }
                batch.failed += 1;
                Ok(())
            })?;
            self.store(batch)?;
        }
        Ok(self.outcome)
    }

    /// While this thread stores a batch, one reads the next and another removes the files of the last.
    fn load_files(&mut self, record_files: &[RecordFile]) -> Result<()> {
        let writer = self.spool.map(Spool::writer_uid).transpose()?.flatten();
        let named_owners: Vec<u32> = writer.into_iter().chain([user::current_uid(), 0]).collect();
        let found_owners = writer.map_or(named_owners.clone(), |writer| vec![writer]);
        let pool = || rayon::ThreadPoolBuilder::new().num_threads(FILE_THREADS).build();
        let (progress, readers, removers) = (self.progress, pool()?, pool()?);
        std::thread::scope(|scope| {
            let (full, batches) = mpsc::sync_channel(0);
            scope.spawn(move || {
                let mut batch = Batch::default();
                let judge = |file: &RecordFile| file.judge(if file.is_found { &found_owners } else { &named_owners });
                let verdicts = record_files
                    .chunks(FILES_AT_ONCE)
                    .flat_map(|files| readers.install(|| files.par_iter().map(judge).collect::<Vec<_>>()));
                for (file, verdict) in record_files.iter().zip(verdicts) {
                    let why = match verdict {
                        Verdict::Gone => continue,
                        Verdict::Good(record) => {
                            batch.spooled.extend(file.is_spooled.then_some(file));
                            if batch.add(*record) {
                                full.send(std::mem::take(&mut batch)).ok()?;
                            }
                            continue;
                        }
                        Verdict::Bad(why) if file.is_spooled => match file.set_aside(&why) {
                            Ok(aside) => anyhow!("{why:#}; set aside as {}", aside.display()),
                            Err(error) => anyhow!("{why:#}; {error:#}"),
                        },
                        Verdict::Bad(why) | Verdict::Unreadable(why) => why,
                    };
                    progress.warn(&why);
                    batch.failed += 1;
                }
                full.send(batch).ok()
            });
            let (committed, removable) = mpsc::sync_channel::<Vec<&RecordFile>>(1);
            let remover = scope.spawn(|| {
                removable
                    .into_iter()
                    .try_for_each(|files| removers.install(|| files.into_par_iter().try_for_each(RecordFile::remove)))
            });
            for mut batch in batches {
                let spooled = std::mem::take(&mut batch.spooled);
                self.store(batch)?;
                if committed.send(spooled).is_err() {
                    break;
                }
            }
            drop(committed);
            remover.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    fn store(&mut self, batch: Batch) -> Result<()> {
        let count = batch.records.len() as u64;
        let accounts = self.ask_accounts(batch.records.iter().map(Entry::record));
        let filled =
            batch.records.into_iter().map(|entry| filled_in(entry.record(), &accounts).map_or(Ok(entry), Entry::of));
        self.commit(filled.collect::<Result<_>>()?, &accounts)?;
        (self.outcome.loaded, self.outcome.failed) = (self.outcome.loaded + count, self.outcome.failed + batch.failed);
        self.progress.advance(count + batch.failed);
        Ok(())
    }

    fn commit(&mut self, mut records: Vec<Entry>, accounts: &AccountsByCluster) -> Result<()> {
        let (sql, mut attempts) = (self.database.sql(), Vec::new());
        if !records.is_empty() {
            sql.write(&mut || ledger::put(sql, std::mem::take(&mut records)).map(|stored| attempts = stored))?;
        }
        for record in attempts.iter().filter(|record| !matches!(record.job.state, State::Running | State::Requeued)) {
            let Some(accounts) = accounts.get(&record.job.cluster).filter(|_| self.writes_admin_comments) else {
                continue;
            };
            match write_admin_comment(record, accounts, self.outcome.comments_written == 0) {
                Ok(written) => self.outcome.comments_written += u64::from(written),
                Err(error) => {
                    // The next would fail in the same way.
                    self.progress.warn(&error.context(format!("job {}: cannot write AdminComment", record.job.id)));
                    (self.writes_admin_comments, self.outcome.comments_failed) = (false, true);
                }
            }
        }
        Ok(())
    }

    /// Asks again about what earlier runs stored.
    fn settle_earlier(&mut self) -> Result<()> {
        let sql = self.database.sql();
        let since_unix_s = chrono::Utc::now().timestamp() as f64 - ACCOUNTS_LAG_S;
        for ids in
            if self.asks_sacct { ledger::unsettled(sql, since_unix_s)? } else { Vec::new() }.chunks(RECORDS_A_BATCH / 4)
        {
            let records = ids.iter().map(|id| ledger::records_of(sql, *id)).collect::<Result<Vec<_>>>()?.concat();
            let accounts = self.ask_accounts(records.iter());
            let changed = records.iter().filter_map(|record| filled_in(record, &accounts)).map(Entry::of);
            self.commit(changed.collect::<Result<_>>()?, &accounts)?;
            if accounts.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn ask_accounts<'r>(&mut self, records: impl Iterator<Item = &'r Record>) -> AccountsByCluster {
        let mut ids: BTreeMap<&Option<String>, Vec<&str>> = BTreeMap::new();
        for job in records.map(|record| &record.job).filter(|job| self.asks_sacct && job.id.parse::<u32>().is_ok()) {
            ids.entry(&job.cluster).or_default().push(&job.id);
        }
        let mut accounts = BTreeMap::new();
        for (cluster, mut ids) in ids {
            ids.sort_unstable();
            ids.dedup();
            match (!self.unaccounted_clusters.contains(cluster)).then(|| Accounts::ask(cluster.as_deref(), &ids)) {
                Some(Ok(found)) => drop(accounts.insert(cluster.clone(), found)),
                Some(Err(error)) => {
                    self.unaccounted_clusters.insert(cluster.clone());
                    if self.writes_admin_comments || !commands::is_missing(&error) {
                        self.progress.warn(&error.context("job states are not filled in"));
                    }
                }
                None => {}
            }
        }
        accounts
    }
}

/// `None` if the accounts add nothing.
fn filled_in(record: &Record, accounts: &AccountsByCluster) -> Option<Record> {
    accounts.get(&record.job.cluster)?.fill_in(record).map(summary::conclude)
}

/// Returns whether it wrote one. A comment that this program did not write is never replaced.
fn write_admin_comment(record: &Record, accounts: &Accounts, confirms: bool) -> Result<bool> {
    let (job, comment) = (&record.job, js1::render(record)?);
    let is_free = accounts
        .with_id(job)
        .iter()
        .all(|account| account.admin_comment.is_empty() || js1::is_ours(&account.admin_comment));
    let is_due = is_free
        && job.slurm_state.is_some()
        && accounts.of(job).is_some_and(|account| account.admin_comment != comment);
    if is_due {
        accounting::set_admin_comment(job, &comment)?;
    }
    if is_due && confirms {
        accounting::confirm_admin_comment(job, &comment)?;
    }
    Ok(is_due)
}
