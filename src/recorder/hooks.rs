//! What the prolog and the epilog do. They write the database and wake the sampler, which does the rest.

use super::supervisor;
use crate::model::run::{Ending, JobKind, Launch, MissedEnd, Presence, Run, RunId};
use crate::os::procfs::Procfs;
use crate::os::{lock, log, socket, user};
use crate::slurm::cgroup;
use crate::slurm::conf::SlurmConf;
use crate::store::node::NodeStore;
use anyhow::{Context, Result};
use std::path::Path;
use std::time::{Duration, Instant};

/// How often a waiting epilog makes sure that the sampler lives.
const REVIVE_EVERY: Duration = Duration::from_millis(200);
/// Without a start time to tell by, a second epilog is a repeat within this time.
const REPEAT_WITHIN_MS: i64 = 86_400_000;
/// A requeued job cannot run again and end within this time.
const REQUEUE_REPEAT_WITHIN_MS: i64 = 3000;

pub struct Node<'a> {
    pub state_dir: &'a Path,
    /// For the sampler.
    pub config_file: Option<&'a Path>,
}

impl Node<'_> {
    pub fn prolog(&self, launch: &Launch) -> Result<()> {
        NodeStore::with_recovery(self.state_dir, |store| {
            let clock = store.clock()?;
            // The time is taken under the write lock, so that starts and ends commit in their order.
            store.atomically(|| {
                match store.latest_run_of(launch)?.filter(|run| run.end_ms.is_none()) {
                    Some(open) if is_same_attempt(&open.launch, launch) => return Ok(()),
                    Some(open) => store.end_without_epilog(open.id, clock.now_ms(), MissedEnd::NoEpilog)?,
                    None => {}
                }
                store.add_run(launch, clock.now()).map(drop)
            })
        })?;
        self.wake_sampler()
    }

    /// Returns once the report has been delivered, or that has failed once. The caller keeps the deadline.
    pub fn epilog(&self, launch: &Launch, ending: &Ending, prolog_failed: bool) -> Result<()> {
        NodeStore::with_recovery(self.state_dir, |store| {
            let id = end_run(store, launch, ending, prolog_failed)?;
            let (began, mut revived) = (Instant::now(), None::<Instant>);
            while !store.is_settled(id)? {
                if revived.is_none_or(|at| at.elapsed() > REVIVE_EVERY) {
                    self.wake_sampler()?;
                    revived = Some(Instant::now());
                }
                std::thread::sleep((began.elapsed() / 16).clamp(Duration::from_micros(500), Duration::from_millis(20)));
            }
            // The sampler has logged these, but it has no stderr.
            let failures = store.deliveries_of(id)?.into_iter().filter_map(|delivery| delivery.last_error);
            store.run(id)?.observed.problems.into_iter().chain(failures).for_each(log::to_stderr);
            Ok(())
        })
    }

    fn wake_sampler(&self) -> Result<()> {
        let Some(held) = lock::try_acquire(&supervisor::lock_path(self.state_dir))? else {
            socket::hint(self.state_dir);
            return Ok(());
        };
        let mut sampler = supervisor::command(self.config_file);
        // The lock passes to the sampler as its stdin, so it is never free in between.
        sampler.arg("--locked").stdin(held);
        // This process leaves first, so that the sampler is never in the job at all.
        if user::current_uid() == 0
            && cgroup::leave_job(&Procfs::default(), std::process::id()).map_err(log::warn) != Ok(false)
        {
            sampler.arg("--from-job");
        }
        sampler.spawn().map(drop).context("cannot start the sampler")
    }
}

fn is_same_attempt(a: &Launch, b: &Launch) -> bool {
    (a.attempt, a.uid, a.slurm_start_unix_s) == (b.attempt, b.uid, b.slurm_start_unix_s)
}

fn end_run(store: &NodeStore, launch: &Launch, ending: &Ending, prolog_failed: bool) -> Result<RunId> {
    let clock = store.clock()?;
    store.atomically(|| {
        let now = clock.now();
        let id = match store.latest_run_of(launch)?.filter(|run| run.launch.uid == launch.uid) {
            Some(run) if run.end_ms.is_none() || is_repeat(&run, launch, ending, now.node_ms) => run.id,
            _ => {
                let presence = if prolog_failed || prolog_must_have_run(launch) {
                    Presence::StartMissed
                } else {
                    Presence::NoStep
                };
                store.add_run(&Launch { presence, ..launch.clone() }, now)?
            }
        };
        store.end_run(id, now.node_ms, ending)?;
        Ok(id)
    })
}

fn is_repeat(ended: &Run, launch: &Launch, ending: &Ending, now_ms: i64) -> bool {
    let since_ms = now_ms - ended.end_ms.unwrap_or(now_ms);
    let Some(count) = ended.ending.restart_count else {
        // It was closed without an epilog, or by a Slurm that gives no count. A requeue adds one.
        return launch.attempt <= ended.launch.attempt + 1 && since_ms < 30 * REPEAT_WITHIN_MS;
    };
    // Where no prolog ran for a requeued job's next attempt, its epilog has the same count as the last.
    let within_ms = if count > ended.launch.attempt { REQUEUE_REPEAT_WITHIN_MS } else { REPEAT_WITHIN_MS };
    let is_same_start = ending.slurm_start_unix_s.zip(ended.ending.slurm_start_unix_s).map(|(a, b)| a == b);
    ending.restart_count == Some(count) && is_same_start.unwrap_or(since_ms < within_ms)
}

fn prolog_must_have_run(launch: &Launch) -> bool {
    let conf = launch.slurm.as_ref().and_then(|install| SlurmConf::read(Path::new(&install.conf)).ok());
    (launch.kind == JobKind::Batch && launch.is_first_node())
        || conf.is_some_and(|conf| conf.prolog_runs_at_allocation())
}
