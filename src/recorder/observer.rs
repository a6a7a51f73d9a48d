//! Looks at jobs from outside: their names and output files, their CPUs and memory, and whether they still exist.
//! Reading another's `/proc` files can block, so this has a thread of its own.

use crate::model::process::Claim;
use crate::model::run::{HostUsage, JobFacts, JobKind, Run, RunId};
use crate::os::child;
use crate::os::clock::Clock;
use crate::os::procfs::Procfs;
use crate::slurm::cgroup::{self, MemoryMark, Placement};
use crate::slurm::{queue, tasks};
use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Weak};

const FIRST_LOOK_MS: i64 = 30;
const LONGEST_SEARCH_WAIT_MS: i64 = 60_000;
const LONGEST_USAGE_WAIT_MS: i64 = 10_000;
/// So soon after a job's start, its cgroup's memory has no history to speak of.
const FRESH_CGROUP_MS: i64 = 10_000;
/// A task prolog's output is a pipe, so the real file may show only after it.
const OUTPUT_WAIT_MS: i64 = 5000;
const LONGEST_LIFE_CHECK_WAIT_MS: i64 = 3_600_000;
/// With no controller to ask, a job is given up this long after its time limit, or at this age.
const OVERTIME_MS: i64 = 3_600_000;
const LONGEST_JOB_MS: i64 = 366 * 86_400_000;

pub enum Errand {
    Watch(Box<Run>),
    /// One of the job's steps has ended, and its cgroup may be about to go.
    LastLook(RunId),
    Forget(RunId),
}

pub enum Observation {
    Seen(RunId, JobFacts, Option<HostUsage>),
    /// The job has ended, about then, and its epilog has not come.
    Gone(RunId, i64),
}

struct Watched {
    run: Run,
    placements: Vec<Placement>,
    memory_mark: Option<MemoryMark>,
    /// Those whose end a thread waits for.
    awaited_steps: BTreeSet<Option<String>>,
    /// CPU time in cgroups that have since been removed and made again.
    earlier_cpu_s: f64,
    last_cpu_s: f64,
    search_ms: i64,
    usage_ms: i64,
    life_check_ms: i64,
    life_check_wait_ms: i64,
    alive_ms: i64,
}

/// Runs until the sender is dropped. `life_check_ms` is how often to make sure that a job still exists.
pub fn start(clock: Clock, life_check_ms: i64, tell: impl Fn(Observation) + Send + 'static) -> Arc<Sender<Errand>> {
    let (sender, errands) = mpsc::channel();
    let sender = Arc::new(sender);
    let to_self = Arc::downgrade(&sender);
    std::thread::spawn(move || serve(&errands, &to_self, clock, life_check_ms, tell));
    sender
}

fn serve(
    errands: &Receiver<Errand>,
    to_self: &Weak<Sender<Errand>>,
    clock: Clock,
    life_check_ms: i64,
    tell: impl Fn(Observation),
) {
    let procfs = Procfs::default();
    let mut watched: BTreeMap<RunId, Watched> = BTreeMap::new();
    loop {
        let due_ms = watched.values().map(|job| job.search_ms.min(job.usage_ms).min(job.life_check_ms)).min();
        let errand = errands.recv_timeout(clock.until(due_ms.unwrap_or(i64::MAX)));
        let now_ms = clock.now_ms();
        match errand {
            Ok(Errand::Watch(run)) => drop(watched.insert(run.id, Watched::new(*run, now_ms, life_check_ms))),
            Ok(Errand::LastLook(id)) => drop(watched.entry(id).and_modify(|job| job.usage_ms = now_ms)),
            Ok(Errand::Forget(id)) => drop(watched.remove(&id)),
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                let tasks = LazyCell::new(|| tasks::all(&procfs));
                // The walk is the cost, so all who still search share the one that is due.
                let is_walk_due = watched.values().any(|job| now_ms >= job.search_ms);
                for (id, job) in &mut watched {
                    let searches = is_walk_due && job.search_ms != i64::MAX;
                    let facts = searches.then(|| job.search(&procfs, &tasks, to_self, now_ms)).flatten();
                    let usage = (now_ms >= job.usage_ms).then(|| job.usage(&procfs, now_ms)).flatten();
                    if facts.is_some() || usage.is_some() {
                        tell(Observation::Seen(*id, facts.unwrap_or_default(), usage));
                    }
                    if now_ms >= job.life_check_ms && job.is_gone(&procfs, &tasks, now_ms, life_check_ms) {
                        tell(Observation::Gone(*id, job.alive_ms));
                    }
                }
            }
        }
    }
}

/// On a grid, so that one walk through `/proc` serves all jobs that are due.
fn after(now_ms: i64, wait_ms: i64) -> i64 {
    let grid_ms = 1 << (wait_ms / 2).max(1).ilog2();
    (now_ms + wait_ms) / grid_ms * grid_ms
}

/// A job that runs out of memory does so in its last seconds, and its cgroup is gone before the epilog.
fn look_again_at_end(pid: u32, id: RunId, errands: Weak<Sender<Errand>>) {
    let _ = std::thread::Builder::new()
        .spawn(move || child::await_end_of(pid).ok().and_then(|()| errands.upgrade()?.send(Errand::LastLook(id)).ok()));
}

impl Watched {
    fn new(run: Run, now_ms: i64, life_check_ms: i64) -> Self {
        Self {
            placements: Vec::new(),
            memory_mark: None,
            awaited_steps: BTreeSet::new(),
            earlier_cpu_s: 0.0,
            last_cpu_s: run.observed.host.as_ref().and_then(|host| host.cpu_s).unwrap_or(0.0),
            search_ms: now_ms + FIRST_LOOK_MS,
            usage_ms: i64::MAX,
            life_check_ms: after(now_ms, life_check_ms),
            life_check_wait_ms: life_check_ms,
            alive_ms: now_ms,
            run,
        }
    }

    fn own<'a>(&self, procfs: &Procfs, tasks: &'a [(u32, Claim)]) -> Vec<&'a (u32, Claim)> {
        tasks.iter().filter(|task| tasks::is_of(procfs, task, &self.run.launch)).collect()
    }

    fn search(
        &mut self,
        procfs: &Procfs,
        tasks: &[(u32, Claim)],
        to_self: &Weak<Sender<Errand>>,
        now_ms: i64,
    ) -> Option<JobFacts> {
        let (launch, age_ms) = (&self.run.launch, now_ms - self.run.start_ms);
        let has_script = launch.kind == JobKind::Batch && launch.is_first_node();
        let mut found = None;
        for (pid, claim) in self.own(procfs, tasks) {
            let placements = cgroup::placements(procfs, *pid);
            if placements.len() > self.placements.len() {
                (self.placements, self.usage_ms) = (placements, now_ms);
                self.memory_mark = (age_ms < FRESH_CGROUP_MS).then(MemoryMark::default);
            }
            if !self.placements.is_empty() && self.awaited_steps.insert(claim.step.clone()) {
                look_again_at_end(*pid, self.run.id, to_self.clone());
            }
            let is_script = claim.step.as_deref() == Some("batch");
            found =
                found.or_else(|| tasks::facts(procfs, *pid, is_script, launch).filter(|_| is_script || !has_script));
        }
        let is_done =
            found.as_ref().is_some_and(|facts| !has_script || facts.output.is_some() || age_ms > OUTPUT_WAIT_MS);
        self.search_ms =
            if is_done { i64::MAX } else { after(now_ms, age_ms.clamp(FIRST_LOOK_MS, LONGEST_SEARCH_WAIT_MS)) };
        found
    }

    fn usage(&mut self, procfs: &Procfs, now_ms: i64) -> Option<HostUsage> {
        self.usage_ms = after(now_ms, ((now_ms - self.run.start_ms) / 4).clamp(100, LONGEST_USAGE_WAIT_MS));
        let usage = cgroup::usage(procfs, &self.placements, &mut self.memory_mark);
        if let Some(cpu_s) = usage.cpu_s {
            self.earlier_cpu_s += if cpu_s < self.last_cpu_s { self.last_cpu_s } else { 0.0 };
            self.last_cpu_s = cpu_s;
        }
        let cpu_s = usage.cpu_s.map(|cpu_s| cpu_s + self.earlier_cpu_s);
        usage.cpu_s.or(usage.memory_peak_mib).map(|_| HostUsage { at_ms: now_ms, cpu_s, ..usage })
    }

    /// A job with no process here may just be between steps, so only then is the controller asked, ever more seldom.
    fn is_gone(&mut self, procfs: &Procfs, tasks: &[(u32, Claim)], now_ms: i64, usual_wait_ms: i64) -> bool {
        let launch = &self.run.launch;
        let has_tasks = !self.own(procfs, tasks).is_empty();
        self.life_check_wait_ms =
            if has_tasks { usual_wait_ms } else { (2 * self.life_check_wait_ms).min(LONGEST_LIFE_CHECK_WAIT_MS) };
        self.life_check_ms = after(now_ms, self.life_check_wait_ms);
        let limit_ms = launch.slurm_end_unix_s.map(|end_s| end_s * 1000 - self.run.unix_offset_ms + OVERTIME_MS);
        let is_overdue = now_ms > limit_ms.unwrap_or(self.run.start_ms + LONGEST_JOB_MS);
        let is_gone = !has_tasks && queue::has_ended(launch).unwrap_or(is_overdue);
        if !is_gone {
            self.alive_ms = now_ms;
        }
        is_gone
    }
}
