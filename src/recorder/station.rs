//! The engine on the real clock with a real worker, which is restarted when it dies.

use super::Settings;
use super::engine::{Engine, Request};
use super::protocol::{Order, Reading};
use super::worker::{Brief, Master};
use crate::os::clock::Clock;
use crate::os::{log, spawn};
use crate::store::node::NodeStore;
use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

const LONGEST_RESTART_WAIT_MS: i64 = 60_000;
const REAP_WAIT: Duration = Duration::from_millis(700);
/// Killed workers that are stuck in the kernel. More would only get stuck too.
const MOST_STUCK_WORKERS: usize = 2;

enum Message<T> {
    /// From the worker with this pid; `None` when it has ended.
    Worker(u32, Option<Reading>),
    Own(T),
}

/// Wakes the station's owner with a message of its own.
pub struct Post<T>(Sender<Message<T>>);

impl<T> Clone for Post<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Post<T> {
    pub fn send(&self, message: T) {
        let _ = self.0.send(Message::Own(message));
    }
}

pub struct Station<T> {
    pub engine: Engine,
    pub clock: Clock,
    pub post: Post<T>,
    /// Why the last worker could not read the GPUs.
    pub failure: Option<String>,
    /// Whether the worker runs even with no run to measure.
    pub is_kept_ready: bool,
    inbox: Receiver<Message<T>>,
    master: Master,
    worker: Option<Child>,
    stuck: Vec<Child>,
    restart_ms: i64,
    restart_wait_ms: i64,
}

impl<T: Send + 'static> Station<T> {
    pub fn new(store: NodeStore, settings: Settings, clock: Clock, master: Master) -> Self {
        let (sender, inbox) = mpsc::channel();
        let engine = Engine::new(store, settings, clock.now_ms());
        let (failure, worker, stuck) = Default::default();
        Self {
            engine,
            clock,
            post: Post(sender),
            failure,
            is_kept_ready: false,
            inbox,
            master,
            worker,
            stuck,
            restart_ms: 0,
            restart_wait_ms: 0,
        }
    }

    /// Reads what the hooks have written. Returns whether a run has started or ended.
    pub fn refresh(&mut self) -> Result<bool> {
        let has_news = self.engine.refresh(self.clock.now_ms())?;
        if has_news {
            // A new worker may yet read from the ring what the last one missed.
            (self.restart_ms, self.restart_wait_ms) = (0, 0);
        }
        Ok(has_news)
    }

    /// Moves the engine on. Returns what it asks of the station's owner, and whether it could write its database.
    pub fn step(&mut self) -> (Vec<Request>, Result<()>) {
        let is_wanted = self.worker.is_none() && (self.is_kept_ready || self.has_runs());
        if is_wanted && self.clock.now_ms() >= self.restart_ms {
            self.start_worker().unwrap_or_else(|error| self.lose_worker(format!("{error:#}")));
        }
        let advanced = self.engine.advance(self.clock.now_ms());
        let (mut orders, mut requests) = (Vec::<Order>::new(), Vec::new());
        for request in self.engine.take_requests() {
            match request {
                Request::Order(order) => orders.push(order),
                request => requests.push(request),
            }
        }
        if !orders.is_empty() && self.tell(&orders).is_err() {
            self.lose_worker("the reading process stopped listening".into());
        }
        (requests, advanced)
    }

    pub fn has_runs(&self) -> bool {
        self.engine.runs().next().is_some()
    }

    /// Returns the owner's messages, when there is anything to do or at `until_ms`.
    pub fn wait(&mut self, mut until_ms: i64) -> Vec<T> {
        if self.has_runs() {
            let restart_ms = if self.worker.is_none() { self.restart_ms } else { i64::MAX };
            until_ms = until_ms.min(restart_ms).min(self.engine.wake_ms(self.clock.now_ms()));
        }
        let first = self.inbox.recv_timeout(self.clock.until(until_ms)).ok();
        let mut own = Vec::new();
        for message in first.into_iter().chain(self.inbox.try_iter().collect::<Vec<_>>()) {
            match message {
                Message::Own(message) => own.push(message),
                Message::Worker(pid, _) if self.worker.as_ref().map(Child::id) != Some(pid) => {}
                Message::Worker(_, None) => self.lose_worker("the reading process died".into()),
                Message::Worker(_, Some(Reading::Failed(problem))) => self.lose_worker(problem),
                Message::Worker(_, Some(reading)) => {
                    if matches!(reading, Reading::Cut { sample: Some(_), .. }) {
                        (self.failure, self.restart_wait_ms) = (None, 0);
                    }
                    self.engine.on_reading(reading, self.clock.now_ms());
                }
            }
        }
        own
    }

    fn start_worker(&mut self) -> Result<()> {
        self.stuck.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        anyhow::ensure!(self.stuck.len() < MOST_STUCK_WORKERS, "the driver is stuck; the node may need a restart");
        let mut command = spawn::this_program("worker");
        // In a group of its own, Ctrl-C does not end it before the command that it measures.
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        let mut child = spawn::with_signal_mask(&mut command, nix::sys::signal::SigSet::empty())
            .spawn()
            .context("cannot start the reading process")?;
        let (pid, sender) = (child.id(), self.post.0.clone());
        let readings = BufReader::new(child.stdout.take().context("no pipe")?);
        // A worker that has stopped reading must not stop this process too.
        fcntl(child.stdin.as_ref().context("no pipe")?, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        self.worker = Some(child);
        self.engine.on_worker_start();
        std::thread::Builder::new().spawn(move || {
            // A library may print on stdout.
            let lines =
                readings.split(b'\n').map_while(Result::ok).filter_map(|line| serde_json::from_slice(&line).ok());
            for reading in lines.map(Some).chain([None]) {
                let _ = sender.send(Message::Worker(pid, reading));
            }
        })?;
        let settings = &self.engine.settings;
        self.tell(&[Brief {
            nvml_library: settings.nvml_library.clone().into(),
            interval_ms: settings.interval_ms,
            clock_offset_ms: self.clock.offset_ms,
            master: self.master.clone(),
        }])
    }

    fn tell(&mut self, messages: &[impl serde::Serialize]) -> Result<()> {
        let lines: String =
            messages.iter().map(|message| Ok(serde_json::to_string(message)? + "\n")).collect::<Result<_>>()?;
        let stdin = self.worker.as_mut().and_then(|worker| worker.stdin.as_mut());
        Ok(stdin.map_or(Ok(()), |stdin| stdin.write_all(lines.as_bytes()))?)
    }

    fn lose_worker(&mut self, problem: String) {
        self.stop_worker();
        self.engine.on_worker_end(Some(&problem));
        self.restart_ms = self.clock.now_ms() + self.restart_wait_ms;
        self.restart_wait_ms = (2 * self.restart_wait_ms).clamp(250, LONGEST_RESTART_WAIT_MS);
        if !matches!(self.master, Master::Command(_)) && self.failure.as_ref() != Some(&problem) {
            log::warn(&problem);
        }
        self.failure = Some(problem);
    }

    /// Returns once the worker has let go of the GPUs, or is stuck in the driver.
    pub fn stop_worker(&mut self) {
        let Some(mut worker) = self.worker.take() else { return };
        self.engine.on_worker_end(None);
        let _ = worker.kill();
        let killed_at = Instant::now();
        while matches!(worker.try_wait(), Ok(None)) {
            if killed_at.elapsed() > REAP_WAIT {
                return self.stuck.push(worker);
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

impl<T> Drop for Station<T> {
    fn drop(&mut self) {
        let _ = self.worker.as_mut().map(Child::kill);
    }
}
