//! `collect`.

use super::config::Config;
use super::output;
use crate::deliver::collect::{Collector, Progress};
use crate::model::units;
use crate::os::{log, user};
use crate::store::database::{Address, Database};
use crate::store::node::NodeStore;
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};
use std::path::PathBuf;
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Args {
    /// Spool folders, record files and nodes' databases [default: spool_dir]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// A file, which is created if need be, or a postgres:// URL [default: cluster_db]
    #[arg(long, value_name = "FILE|URL")]
    db: Option<Address>,
    /// Do not ask sacct for jobs' states, names and array ids
    #[arg(long)]
    no_sacct: bool,
    /// Write each finished job's summary to its AdminComment, for reportseff, unless that holds another's text
    #[arg(long, conflicts_with = "no_sacct")]
    admin_comment: bool,
}

/// Without a terminal, a line for each so many records.
const RECORDS_A_LINE: u64 = 20_000;

impl Progress for ProgressBar {
    fn expect(&self, records: u64) {
        self.set_length(records);
    }

    fn advance(&self, records: u64) {
        let lines_before = self.position() / RECORDS_A_LINE;
        self.inc(records);
        if self.is_hidden() && self.position() / RECORDS_A_LINE > lines_before {
            log::to_stderr(format_args!("{} of {} records", self.position(), self.length().unwrap_or(0)));
        }
    }

    fn warn(&self, message: &anyhow::Error) {
        self.suspend(|| log::to_stderr(message));
    }
}

impl Args {
    pub fn run(&self, config: &Config) -> Result<ExitCode> {
        let address =
            self.db.as_ref().or(config.cluster_db.as_ref()).context("name a database with --db, or set cluster_db")?;
        let spool = config.spool();
        let paths = match &self.paths[..] {
            [] => vec![spool.as_ref().context("name what to load, or set spool_dir")?.dir.clone()],
            paths => paths.to_vec(),
        };
        let database = Database::open_for_writing(address)?;
        if let (Address::File(path), Some(group)) = (address, config.db_group()) {
            user::group_id(group)
                .and_then(|gid| NodeStore::share_with(path, Some(gid)))
                .unwrap_or_else(|error| log::to_stderr(error.context("db_group")));
        }
        let bar = ProgressBar::new(0)
            .with_style(ProgressStyle::with_template("{wide_bar} {human_pos} of {human_len} records, {eta} left")?);
        let collector = Collector {
            database: &database,
            spool: spool.as_ref(),
            asks_sacct: !self.no_sacct,
            writes_admin_comments: self.admin_comment,
            progress: &bar,
            outcome: Default::default(),
            unaccounted_clusters: Default::default(),
        };
        let outcome = collector.collect(&paths);
        bar.finish_and_clear();
        let outcome = outcome?;
        let comments = self
            .admin_comment
            .then(|| format!(", wrote {}", units::count(outcome.comments_written as usize, "AdminComment")));
        let failures = (outcome.failed > 0).then(|| format!("; {} could not be loaded", outcome.failed));
        let loaded = units::count(outcome.loaded as usize, "record");
        output::print(&format!(
            "Loaded {loaded} into {address}{}{}.\n",
            comments.unwrap_or_default(),
            failures.unwrap_or_default()
        ))?;
        Ok(if outcome.failed == 0 && !outcome.comments_failed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
    }
}
