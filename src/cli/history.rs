//! What `jobs` and `usage` have in common: their filters, and the database or the folder that they read.

use super::config::{Config, expand_hosts};
use super::period;
use crate::analysis::charge::{self, Charge, Dimension, Names};
use crate::analysis::usage::{Filter, Sieve};
use crate::analysis::{findings, merge};
use crate::deliver::folder::Listing;
use crate::model::job_row;
use crate::model::value::Value;
use crate::os::{log, user};
use crate::store::database::{Address, Database};
use crate::store::ledger::{self, charges};
use crate::store::node::NodeStore;
use crate::store::sql::Sql;
use anyhow::{Result, ensure};
use chrono::{DateTime, Local};
use rayon::prelude::*;
use std::convert::Infallible;
use std::sync::Mutex;

#[derive(clap::Args)]
pub struct Selection {
    /// From this time: 2027-01-31, 2027-01-31T08:00 or now-7days
    #[arg(short = 'S', long, visible_alias = "starttime", value_name = "TIME", value_parser = period::parse)]
    since: Option<DateTime<Local>>,
    /// Up to this time; a bare date is the start of that day
    #[arg(short = 'E', long, visible_alias = "endtime", value_name = "TIME", value_parser = period::parse)]
    until: Option<DateTime<Local>>,
    /// This and the next take lists with commas
    #[arg(short, long, value_delimiter = ',')]
    pub user: Vec<String>,
    #[arg(short = 'A', long, value_delimiter = ',')]
    account: Vec<String>,
    #[arg(short = 'r', short_alias = 'p', long, value_delimiter = ',')]
    partition: Vec<String>,
    #[arg(short = 'M', long, value_delimiter = ',')]
    cluster: Vec<String>,
    /// Any part of the GPU's name, as h100
    #[arg(long, value_delimiter = ',')]
    model: Vec<String>,
    #[arg(long, value_delimiter = ',', value_parser = clap::builder::PossibleValuesParser::new(findings::codes()), hide_possible_values = true, value_name = "CODE")]
    pub finding: Vec<String>,
    /// As gpu[01-04]
    #[arg(short = 'N', short_alias = 'w', long, value_name = "NODES", value_parser = expand_hosts)]
    node: Vec<Vec<String>>,
    /// A file or a postgres:// URL [default: cluster_db or this node's database if you may read it, else your own records]
    #[arg(long, value_name = "FILE|URL")]
    db: Option<Address>,
}

impl Selection {
    fn filter(&self) -> Result<Filter> {
        let period =
            self.since.map_or(0, |time| time.timestamp())..self.until.map_or(i64::MAX, |time| time.timestamp());
        ensure!(!period.is_empty(), "--since must be before --until; for one whole day, give the next day as --until");
        if let Some(since) = self.since.filter(|since| *since > Local::now()) {
            log::to_stderr(format_args!("--since means {}, which is in the future", since.format("%Y-%m-%d %H:%M")));
        }
        let names = [
            (Dimension::User, self.user.clone()),
            (Dimension::Account, self.account.clone()),
            (Dimension::Partition, self.partition.clone()),
            (Dimension::Cluster, self.cluster.clone()),
            (Dimension::Model, self.model.clone()),
            (Dimension::Findings, self.finding.clone()),
            (Dimension::Node, self.node.concat()),
        ];
        Ok(Filter { period, names: names.into_iter().filter(|(_, wanted)| !wanted.is_empty()).collect() })
    }

    /// `from 2027-01-01 to 2027-02-01`.
    pub fn period_in_words(&self) -> String {
        let told = |word, time: Option<DateTime<Local>>| {
            Some(format!("{word} {}", time?.format("%Y-%m-%d %H:%M").to_string().trim_end_matches(" 00:00")))
        };
        [told("from", self.since), told("until", self.until)]
            .into_iter()
            .flatten()
            .reduce(|a, b| format!("{a} {b}"))
            .unwrap_or("over all recorded time".into())
    }

    pub fn read<T>(&self, config: &Config, work: impl FnOnce(&History) -> Result<T>) -> Result<T> {
        let filter = self.filter()?;
        let is_readable = |address: &Address| match address {
            Address::File(path) => std::fs::File::open(path).is_ok(),
            Address::Postgres(_) => user::current_uid() == 0,
        };
        let usual = config
            .cluster_db
            .clone()
            .into_iter()
            .chain([Address::File(NodeStore::path_in(&config.state_dir()))])
            .find(is_readable);
        match self.db.clone().or(usual) {
            Some(address) => Database::open(&address)?.consistently(|sql| {
                work(&History { names: charges::names(sql)?, source: Source::Ledger(sql), filter })
            }),
            None => work(&History::of_own_records(config, filter)?),
        }
    }
}

enum Source<'a> {
    Ledger(&'a dyn Sql),
    /// By attempt number.
    Own(Vec<(Vec<Charge>, Vec<Value<'static>>)>),
}

pub struct History<'a> {
    pub names: Names,
    pub filter: Filter,
    source: Source<'a>,
}

impl History<'_> {
    fn of_own_records(config: &Config, filter: Filter) -> Result<Self> {
        let listings = config.user_dirs().iter().map(|dir| Listing::read(dir)).collect::<Result<Vec<_>>>()?;
        let mut ids: Vec<&String> = listings.iter().flat_map(|listing| listing.jobs.keys()).collect();
        ids.sort_unstable();
        ids.dedup();
        let names = Mutex::new(Names::default());
        let of_job = |id: &&String| {
            let has_begun = |listing: &&Listing| {
                listing
                    .jobs
                    .get(*id)
                    .into_iter()
                    .flatten()
                    .any(|entry| entry.ended_ms / 1000 >= filter.period.start - 1)
            };
            let records = listings
                .iter()
                .filter(has_begun)
                .flat_map(|listing| listing.records(id).map_err(log::to_stderr).unwrap_or_default());
            let digest = |record| {
                let mut names = names.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
                let Ok(charges) = charge::of(&record, 0, |name| Ok::<_, Infallible>(names.id(name)));
                drop(names);
                (charges, job_row::of(&record).into_iter().map(Value::into_owned).collect())
            };
            // A `run` inside a recorded job would count the same GPU time again.
            let records = records
                .filter(|record| record.job.within_job_id.as_ref().is_none_or(|id| ids.binary_search(&id).is_err()));
            merge::attempts(records.collect()).into_iter().map(digest).collect::<Vec<_>>()
        };
        let mut attempts: Vec<(Vec<Charge>, _)> = ids.par_iter().flat_map_iter(of_job).collect();
        for (attempt, (charges, _)) in (0..).zip(&mut attempts) {
            charges.iter_mut().for_each(|charge| charge.attempt = attempt);
        }
        if listings
            .iter()
            .any(|listing| listing.jobs.len() >= config.folder_limits().jobs || !listing.pruned_arrays.is_empty())
        {
            log::to_stderr("your record folder has dropped its oldest jobs, which are not counted here");
        }
        Ok(Self {
            names: names.into_inner().unwrap_or_else(std::sync::PoisonError::into_inner),
            filter,
            source: Source::Own(attempts),
        })
    }

    pub fn is_callers_own(&self) -> bool {
        matches!(self.source, Source::Own(_))
    }

    /// The first start and the last end, in Unix seconds.
    pub fn extent(&self) -> Result<Option<(i64, i64)>> {
        match &self.source {
            Source::Ledger(sql) => charges::extent(*sql),
            Source::Own(attempts) => {
                let spans = attempts
                    .iter()
                    .flat_map(|(charges, _)| charges)
                    .map(|charge| (charge.start_unix_s.into(), charge.end_unix_s.into()));
                Ok(spans.reduce(|a: (i64, i64), b| (a.0.min(b.0), a.1.max(b.1))))
            }
        }
    }

    /// Those that pass the filter, each attempt's together.
    pub fn each_charge(&self, mut visit: impl FnMut(&Charge)) -> Result<()> {
        let sieve = Sieve::new(&self.filter, &self.names);
        let mut sift = |charge: &Charge| {
            if sieve.passes(charge) {
                visit(charge);
            }
        };
        match &self.source {
            Source::Ledger(sql) => charges::scan(*sql, &self.filter.period, sift)?,
            Source::Own(attempts) => attempts.iter().flat_map(|(charges, _)| charges).for_each(&mut sift),
        }
        Ok(())
    }

    /// In the order of [`job_row::names`].
    pub fn row(&self, attempt: u32) -> Result<Option<Vec<Value<'static>>>> {
        match &self.source {
            Source::Ledger(sql) => ledger::job_row(*sql, attempt.into()),
            Source::Own(attempts) => Ok(attempts.get(attempt as usize).map(|(_, row)| row.clone())),
        }
    }

    /// The `limit` attempts that rank highest, lowest first, and how many there are in all.
    pub fn ranked(&self, rank: Rank, limit: usize) -> Result<(Vec<u32>, usize)> {
        let (mut ranked, mut count) = (Vec::<(f64, u32)>::new(), 0);
        let order = |a: &(f64, u32), b: &(f64, u32)| b.0.total_cmp(&a.0).then(b.1.cmp(&a.1));
        self.each_charge(|charge| {
            let idle_hours = f64::from(charge.idle_gpu_hours.max(0.0));
            match ranked.last_mut().filter(|(_, attempt)| *attempt == charge.attempt) {
                Some((key, _)) => *key += if rank == Rank::Idle { idle_hours } else { 0.0 },
                None => {
                    // Keeps the memory bounded by the limit.
                    if ranked.len() >= limit.saturating_mul(2).max(4096) {
                        ranked.select_nth_unstable_by(limit, order);
                        ranked.truncate(limit);
                    }
                    ranked
                        .push((if rank == Rank::Idle { idle_hours } else { charge.end_unix_s.into() }, charge.attempt));
                    count += 1;
                }
            }
        })?;
        ranked.sort_unstable_by(order);
        Ok((ranked.iter().take(limit).rev().map(|(_, attempt)| *attempt).collect(), count))
    }
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Rank {
    /// By their end, the latest last
    #[default]
    End,
    /// By idle GPU-hours, the most first
    Idle,
}
