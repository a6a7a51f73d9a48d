//! A step that visits each node of a running job, beside the job's own work and taking nothing from it.

use super::queue::QueuedJob;
use super::tasks::VISITOR_MARK;
use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::Instant;

pub struct Visit {
    srun: Child,
    lines: Receiver<String>,
    complaints: Option<JoinHandle<Option<String>>>,
    last_words: Option<String>,
}

impl Visit {
    pub fn start(job: &QueuedJob, words: &[OsString]) -> Result<Self> {
        let mut srun = Command::new("srun");
        // From inside another job, that job's settings would shape the step.
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if (text.starts_with("SLURM_") || text.starts_with("SRUN_")) && !text.starts_with("SLURM_CONF") {
                srun.env_remove(&name);
            }
        }
        let nodes = job.node_count;
        srun.args([format!("--jobid={}", job.id), format!("--nodes={nodes}"), format!("--ntasks={nodes}")]);
        srun.args([
            "--ntasks-per-node=1",
            "--overlap",
            "--gres=none",
            "--mpi=none",
            "--cpu-bind=none",
            "--kill-on-bad-exit=0",
        ]);
        srun.args(["--immediate=20", "--chdir=/", "--input=none", "--quit-on-interrupt", "--export=ALL"])
            .args(words)
            .env(VISITOR_MARK, "1");
        let mut srun = srun
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .context("cannot run srun")?;
        let (out, errors) = srun.stdout.take().zip(srun.stderr.take()).context("no pipe")?;
        let (post, lines) = mpsc::sync_channel(1024);
        std::thread::spawn(move || {
            BufReader::new(out).lines().map_while(Result::ok).try_for_each(|line| post.send(line))
        });
        let complaints =
            std::thread::spawn(move || BufReader::new(errors).lines().map_while(Result::ok).reduce(|first, _| first));
        Ok(Self { srun, lines, complaints: Some(complaints), last_words: None })
    }

    /// `None` at the deadline, or once the step has ended.
    pub fn line(&mut self, deadline: Instant) -> Option<String> {
        let line = self.lines.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        if let Some(complaints) = self.complaints.take_if(|_| line == Err(RecvTimeoutError::Disconnected)) {
            self.last_words = Some(complaints.join().ok().flatten().unwrap_or("srun ended".into()));
        }
        line.ok()
    }

    /// `None` until the step has ended.
    pub fn last_words(&self) -> Option<&str> {
        self.last_words.as_deref()
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        // A killed srun would leave its tasks running.
        if self.last_words.is_none() {
            let _ = kill(Pid::from_raw(self.srun.id() as i32), Signal::SIGTERM);
        } else {
            let _ = self.srun.wait();
        }
    }
}
