//! `watch`.

use super::config::Config;
use super::lookup::{Lookup, latest_job};
use super::output::{self, Look};
use super::remote::Feed;
use crate::analysis::merge;
use crate::model::job_ref::JobRef;
use crate::model::record::{Document, Record};
use crate::os::{log, user};
use crate::report::{self, Format};
use crate::slurm::queue::{self, QueuedJob};
use anyhow::{Result, bail, ensure};
use std::io::IsTerminal;
use std::time::Duration;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const SLOW_NODE_WAIT: Duration = Duration::from_secs(30);
const PENDING_LOOK_EVERY: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// [default: your job that started last]
    job: Option<JobRef>,
    /// How often to look
    #[arg(short = 'n', long, default_value = "5s", value_parser = super::period::parse_length)]
    every: Duration,
    /// Stop after this many looks [default: when the job ends]
    #[arg(long)]
    count: Option<u64>,
    #[command(flatten)]
    look: Look,
}

impl Args {
    pub fn run(&self, config: &Config) -> Result<()> {
        ensure!(self.every >= Duration::from_millis(100), "--every must be at least 100ms");
        let asked = Lookup { config, job: self.job.as_ref() };
        let here = latest_job(asked.running_here()?);
        let (job, mut feed) = match here.iter().find(|record| record.is_complete() && record.job.array.is_none()) {
            Some(record) => (JobRef::Id(record.job.id.clone()), None),
            None => match (self.await_start().inspect(|task| asked.note_if_array(task)), &self.job) {
                (Some(queued), _) => (
                    queued.name.parse().unwrap_or(JobRef::Id(queued.id.clone())),
                    Some(Feed::start(config, &queued, Some(self.every))?),
                ),
                (None, Some(job)) => (job.clone(), None),
                (None, None) => bail!("none of your jobs is running; `gpueff report` shows the last"),
            },
        };
        let lookup = Lookup { config, job: Some(&job) };
        for looks in 1.. {
            let records = match &mut feed {
                Some(feed) => feed.next(self.every + SLOW_NODE_WAIT)?,
                None => Some(latest_job(lookup.running_here()?)).filter(|records| !records.is_empty()),
            };
            let Some(records) = records else { break };
            self.show_running(config, records, &job)?;
            if self.count.is_some_and(|count| looks >= count) {
                return Ok(());
            }
            std::thread::sleep(if feed.is_none() { self.every } else { Duration::ZERO });
        }
        self.show(config, &lookup.after_end()?)
    }

    /// `None` if the job is not in Slurm's queue, or is leaving it.
    fn await_start(&self) -> Option<QueuedJob> {
        let mut has_said = false;
        loop {
            let queued = queue::find(self.job.as_ref(), user::current_uid());
            let running = queued.iter().filter(|job| job.is_running()).max_by_key(|job| job.started_unix_s);
            let waiting = queued.iter().find(|job| ["PENDING", "CONFIGURING"].contains(&job.state.as_str()));
            let (None, Some(waiting)) = (running, waiting) else { return running.cloned() };
            if !std::mem::replace(&mut has_said, true) {
                log::to_stderr(format_args!("waiting for job {} to start", waiting.name));
            }
            std::thread::sleep(PENDING_LOOK_EVERY);
        }
    }

    fn show_running(&self, config: &Config, records: Vec<Record>, job: &JobRef) -> Result<()> {
        match merge::latest(records) {
            Some(record) => self.show(config, &Document::Job(record.into())),
            None => output::print(&format!("Job {job} is running, but none of its nodes records a GPU for it.\n")),
        }
    }

    fn show(&self, config: &Config, document: &Document) -> Result<()> {
        let out = std::io::stdout();
        let text = report::render(document, Format::Text, self.look.style(config, output::takes_colour(&out)))?;
        output::print(&if out.is_terminal() { format!("{CLEAR_SCREEN}{text}") } else { text + "\n" })
    }
}
