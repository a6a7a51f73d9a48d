//! The node's one sampler. It never loads NVML, and never waits for Slurm or for a user's file system.

use super::Settings;
use super::bulletin::Bulletin;
use super::engine::Request;
use super::live;
use super::observer::{self, Errand, Observation};
use super::station::{Post, Station};
use super::worker::Master;
use crate::deliver::Policy;
use crate::deliver::queue::{Outcome, Queue};
use crate::model::record::Record;
use crate::model::run::{Allocation, JobFacts, MissedEnd, Run, RunId};
use crate::os::{lock, log, socket, spawn, user};
use crate::slurm::allocation::{self, Locator};
use crate::slurm::hook;
use crate::store::node::{NodeStore, Retention};
use anyhow::Result;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

/// The engine asks sooner, unless it cannot write.
const UPKEEP_EVERY_MS: i64 = 660_000;
const LARGEST_LOG_BYTES: u64 = 4 << 20;
const RETRY_MS: i64 = 1000;
const LONGEST_IDLE_WAIT_MS: i64 = 10_000;

/// All that the configuration says to the sampler.
pub struct Setup {
    pub state_dir: PathBuf,
    pub node: String,
    pub settings: Settings,
    pub policy: Policy,
    pub retention: Retention,
    pub db_group: Option<String>,
    pub textfile: Option<super::Textfile>,
    /// The sampler ends when one of these files appears.
    pub off_switches: Vec<PathBuf>,
}

enum Event {
    Hint,
    Located(RunId, Allocation, JobFacts),
    Facts(RunId, JobFacts),
    Observed(Observation),
    Delivered(Outcome),
    /// A user wants their running jobs.
    Query(u32, Sender<Vec<Record>>),
}

enum Question {
    Gpus(Run),
    Facts(Run),
}

pub fn lock_path(state_dir: &Path) -> PathBuf {
    state_dir.join("sampler.lock")
}

/// Starts a sampler that outlives the caller. slurmd waits for whoever holds a hook's pipe, and kills its group.
pub fn command(config_file: Option<&Path>) -> Command {
    let mut sampler = spawn::this_program("sampler");
    sampler.args(config_file.iter().flat_map(|file| ["--config".as_ref(), file.as_os_str()]));
    for (name, _) in std::env::vars_os().filter(|(name, _)| hook::is_job_variable(name)) {
        sampler.env_remove(name);
    }
    // `spawn` returns only after the exec, so the child has left the group before that.
    sampler.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    sampler
}

struct Supervisor<'a> {
    setup: Setup,
    reload: &'a dyn Fn() -> Result<Setup>,
    station: Station<Event>,
    queue: Queue,
    bulletin: Bulletin,
    questions: Sender<Question>,
    errands: Arc<Sender<Errand>>,
    upkeep_ms: i64,
    last_error: String,
}

/// Serves while there is work, or as a service for ever. The caller holds the lock.
pub fn serve(held: File, master: &Master, reload: &dyn Fn() -> Result<Setup>) -> Result<()> {
    let setup = reload()?;
    let (state_dir, inode) = (setup.state_dir.clone(), NodeStore::inode(&setup.state_dir));
    match serve_database(setup, held, master, reload) {
        // A waiting epilog, the next hook or the service manager starts a sampler on the new database.
        Err(error) if NodeStore::is_damage(&error) => NodeStore::set_aside(&state_dir, inode, &error),
        served => served,
    }
}

fn serve_database(setup: Setup, mut held: File, master: &Master, reload: &dyn Fn() -> Result<Setup>) -> Result<()> {
    let store = NodeStore::open(&setup.state_dir)?;
    let (clock, inode) = (store.clock()?, NodeStore::inode(&setup.state_dir));
    let station = Station::new(store, setup.settings.clone(), clock, master.clone());
    let (questions, errands) = start_helpers(&station, &setup);
    let post = station.post.clone();
    let queue = Queue::new(move |outcome| post.send(Event::Delivered(outcome)));
    let (bulletin, last_error, upkeep_ms) = (Bulletin::default(), String::new(), clock.now_ms() + UPKEEP_EVERY_MS);
    let mut supervisor =
        Supervisor { setup, reload, station, queue, bulletin, questions, errands, upkeep_ms, last_error };
    supervisor.listen()?;
    share_database(&supervisor.setup);
    let mut events = vec![Event::Hint];
    loop {
        let turned = supervisor.turn(events);
        if supervisor.setup.off_switches.iter().any(|file| file.exists())
            || held.metadata().is_ok_and(|file| file.nlink() == 0)
        {
            return Ok(());
        }
        if NodeStore::inode(&supervisor.setup.state_dir) != inode {
            // The hook that replaced the database found the lock held, and counts on this sampler.
            drop(supervisor);
            return serve(held, master, reload);
        }
        let wake_ms = match turned {
            Ok(wake_ms) => wake_ms,
            Err(error) if NodeStore::is_damage(&error) => return Err(error),
            Err(error) => {
                supervisor.warn_once(&error);
                Some(clock.now_ms() + RETRY_MS)
            }
        };
        if wake_ms.is_none() && !supervisor.station.has_runs() && !matches!(master, Master::Service) {
            // The upkeep below may wait for the disk, and nobody should wait for an answer meanwhile.
            socket::withdraw(&supervisor.setup.state_dir, socket::QUERIES);
            // A prolog commits and then tries the lock; so unlock, then look again.
            lock::release(&held)?;
            let store = &supervisor.station.engine.store;
            if store.unfinished_runs()?.is_empty() {
                return store.keep_up(supervisor.setup.retention, clock.now_ms());
            }
            let Some(again) = lock::try_acquire(&lock_path(&supervisor.setup.state_dir))? else { return Ok(()) };
            held = again;
            // Another sampler may have come and gone, and replaced the sockets.
            supervisor.listen()?;
            events = vec![Event::Hint];
            continue;
        }
        events = supervisor.station.wait(wake_ms.unwrap_or(i64::MAX).min(clock.now_ms() + LONGEST_IDLE_WAIT_MS));
    }
}

fn start_helpers(station: &Station<Event>, setup: &Setup) -> (Sender<Question>, Arc<Sender<Errand>>) {
    let (questions, asked) = mpsc::channel();
    let (post, mut locator) = (station.post.clone(), Locator::new(setup.state_dir.clone()));
    std::thread::spawn(move || {
        for question in asked {
            post.send(match question {
                Question::Gpus(run) => {
                    let (allocation, facts) = locator.locate(&run.launch);
                    Event::Located(run.id, allocation, facts)
                }
                Question::Facts(run) => Event::Facts(run.id, allocation::facts_from_controller(&run.launch)),
            });
        }
    });
    let (post, life_check_ms) = (station.post.clone(), (12 * setup.settings.interval_ms).min(120_000));
    (questions, observer::start(station.clock, life_check_ms, move |seen| post.send(Event::Observed(seen))))
}

/// Looking up the group may hang, so it is done aside.
fn share_database(setup: &Setup) {
    let (path, group) = (NodeStore::path_in(&setup.state_dir), setup.db_group.clone());
    std::thread::spawn(move || {
        let shared = group.as_deref().map(user::group_id).transpose().and_then(|gid| NodeStore::share_with(&path, gid));
        shared.unwrap_or_else(|error| log::warn(error.context("db_group")));
    });
}

impl Supervisor<'_> {
    fn listen(&self) -> Result<()> {
        let (state_dir, post) = (&self.setup.state_dir, self.station.post.clone());
        let hints = socket::listen(state_dir, socket::HINTS)?;
        std::thread::spawn(move || hints.incoming().for_each(|_| post.send(Event::Hint)));
        let (queries, post) = (socket::listen(state_dir, socket::QUERIES)?, self.station.post.clone());
        std::thread::spawn(move || live::serve(&queries, |uid| ask_for_records(&post, uid)));
        Ok(())
    }

    /// Returns when there is work next, other than the runs'.
    fn turn(&mut self, mut events: Vec<Event>) -> Result<Option<i64>> {
        // After a failure, hints may have been lost.
        let is_hinted =
            events.extract_if(.., |event| matches!(event, Event::Hint)).count() > 0 || !self.last_error.is_empty();
        let mut handled = Ok(());
        for event in events {
            handled = handled.and(self.handle(event));
        }
        if is_hinted {
            handled = handled.and(self.refresh());
        }
        let (requests, advanced) = self.station.step();
        requests.into_iter().for_each(|request| self.serve(request));
        let now_ms = self.station.clock.now_ms();
        let due_ms = self.queue.dispatch(&self.station.engine.store, &self.setup.policy, now_ms);
        if !self.station.has_runs() {
            // Before any delivery is settled, and so before the last epilog returns.
            self.station.stop_worker();
        }
        let bulletin_ms = self.bulletin.publish(&self.station.engine, &self.setup, &mut self.queue, now_ms);
        let store = &self.station.engine.store;
        if now_ms >= self.upkeep_ms
            || (now_ms >= self.upkeep_ms - UPKEEP_EVERY_MS + RETRY_MS && store.log_bytes() > LARGEST_LOG_BYTES)
        {
            self.upkeep_ms = now_ms + UPKEEP_EVERY_MS;
            store.keep_up(self.setup.retention, now_ms)?;
        }
        handled.and(advanced)?;
        let wake_ms = due_ms?.into_iter().chain(bulletin_ms).min();
        self.last_error.clear();
        Ok(wake_ms)
    }

    fn refresh(&mut self) -> Result<()> {
        // On a busy node the sampler never exits, so each job brings the configuration up to date.
        if self.station.refresh()? {
            let setup = (self.reload)().map_err(log::warn).ok().filter(|setup| setup.state_dir == self.setup.state_dir);
            if let Some(setup) = setup {
                self.station.engine.settings = setup.settings.clone();
                if std::mem::replace(&mut self.setup, setup).db_group != self.setup.db_group {
                    share_database(&self.setup);
                }
            }
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) -> Result<()> {
        let now_ms = self.station.clock.now_ms();
        let engine = &mut self.station.engine;
        match event {
            Event::Hint => {}
            Event::Located(id, allocation, facts) => {
                engine.allocate(id, allocation);
                engine.observe(id, facts, None);
            }
            Event::Facts(id, facts) => engine.answer_facts(id, facts),
            Event::Observed(Observation::Seen(id, facts, host)) => engine.observe(id, facts, host),
            Event::Observed(Observation::Gone(id, alive_ms)) => {
                engine.store.end_without_epilog(id, alive_ms, MissedEnd::NoEpilog)?;
                self.refresh()?;
            }
            Event::Delivered(outcome) => {
                if outcome.is_of_queue() {
                    self.bulletin.on_delivery();
                }
                self.queue.settle(&engine.store, outcome, now_ms)?;
            }
            Event::Query(uid, answer) => {
                drop(answer.send(engine.records(|run| uid == 0 || run.launch.uid == uid, now_ms)?))
            }
        }
        Ok(())
    }

    fn serve(&mut self, request: Request) {
        match request {
            Request::Order(_) => {}
            Request::Follow(run) => {
                if run.end_ms.is_none() {
                    let _ = self.errands.send(Errand::Watch(run.clone()));
                }
                if !run.observed.located {
                    let _ = self.questions.send(Question::Gpus(*run));
                }
            }
            Request::AskFacts(run) => drop(self.questions.send(Question::Facts(*run))),
            Request::Checkpoint(record) => self.bulletin.on_checkpoint(*record),
            Request::Upkeep => self.upkeep_ms = 0,
            Request::Finished(id, record) => {
                self.bulletin.on_finish(&record);
                let _ = self.errands.send(Errand::Forget(id));
            }
        }
    }

    fn warn_once(&mut self, error: &anyhow::Error) {
        let text = format!("{error:#}");
        if text != self.last_error {
            log::warn(format_args!("cannot write {}: {text}", NodeStore::path_in(&self.setup.state_dir).display()));
        }
        self.last_error = text;
    }
}

fn ask_for_records(post: &Post<Event>, uid: u32) -> Option<Vec<Record>> {
    let (answer, answered) = mpsc::channel();
    post.send(Event::Query(uid, answer));
    answered.recv().ok()
}
