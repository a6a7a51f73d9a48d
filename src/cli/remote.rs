//! A running job's records from all its nodes, through a step of the job itself.

use super::config::Config;
use super::output;
use crate::model::record::Record;
use crate::recorder::live;
use crate::slurm::queue::QueuedJob;
use crate::slurm::visit::Visit;
use anyhow::{Context, Result, bail};
use base64::{Engine, engine::general_purpose::STANDARD};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::time::{Duration, Instant};

/// srun keeps lines of several tasks apart only if they are shorter than 1,024 bytes.
const CHUNK_BYTES: usize = 600;
const LARGEST_ANSWER_BYTES: usize = 64 << 20;
const END: &str = ".";
const ANSWER_LIMIT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    job_id: String,
    /// Answer again after this many milliseconds, for ever
    every_ms: Option<u64>,
}

impl Args {
    /// Prints lines of `<node> <base64>`, and `<node> .` after each answer.
    pub fn run(&self, config: &Config) -> Result<()> {
        loop {
            let mut records = live::ask(&config.state_dir())?;
            records.retain(|record| record.job.id == self.job_id);
            let json = serde_json::to_vec(&records)?;
            for piece in json.chunks(CHUNK_BYTES).map(|chunk| STANDARD.encode(chunk)).chain([END.into()]) {
                output::print(&format!("{} {piece}\n", config.node))?;
            }
            let Some(every_ms) = self.every_ms else { return Ok(()) };
            std::thread::sleep(Duration::from_millis(every_ms));
        }
    }
}

/// The answers of a job's nodes as they come.
pub struct Feed {
    visit: Visit,
    node_count: usize,
    partial: BTreeMap<String, Vec<u8>>,
    answers: BTreeMap<String, Vec<Record>>,
}

impl Feed {
    pub fn start(config: &Config, job: &QueuedJob, every: Option<Duration>) -> Result<Self> {
        // The nodes may have this program where this host has it, or on their PATH.
        let script = r#"[ -x "$0" ] && exec "$0" "$@"; exec gpueff "$@""#;
        let mut words: Vec<OsString> =
            vec!["/bin/sh".into(), "-c".into(), script.into(), std::env::current_exe()?.into()];
        words.extend(config.file.named.iter().flat_map(|file| ["--config".into(), file.into()]));
        words.extend(
            ["live".into(), job.id.clone()]
                .into_iter()
                .chain(every.map(|every| every.as_millis().to_string()))
                .map(OsString::from),
        );
        let visit = Visit::start(job, &words).with_context(|| format!("cannot reach the nodes of job {}", job.name))?;
        Ok(Self { visit, node_count: job.node_count as usize, partial: BTreeMap::new(), answers: BTreeMap::new() })
    }

    /// The latest of each node, once all have answered again or `limit` has passed. `None` once the step has ended.
    pub fn next(&mut self, limit: Duration) -> Result<Option<Vec<Record>>> {
        let (deadline, mut answered) = (Instant::now() + limit, 0);
        while answered < self.node_count {
            let Some(line) = self.visit.line(deadline) else { break };
            let Some((node, piece)) = line.split_once(' ') else { continue };
            let json = self.partial.entry(node.to_owned()).or_default();
            if piece == END {
                self.answers.extend(
                    serde_json::from_slice(&std::mem::take(json)).ok().map(|records| (node.to_owned(), records)),
                );
                answered += 1;
            } else if json.len() < LARGEST_ANSWER_BYTES {
                let _ = STANDARD.decode_vec(piece, json);
            }
        }
        match self.visit.last_words() {
            Some(why) if self.answers.is_empty() => bail!("cannot reach the job's nodes: {why}"),
            Some(_) if answered == 0 => Ok(None),
            _ if self.answers.is_empty() => bail!("the job's nodes did not answer; try again"),
            _ => Ok(Some(self.answers.values().flatten().cloned().collect())),
        }
    }
}

pub fn once(config: &Config, job: &QueuedJob) -> Result<Vec<Record>> {
    let mut feed = Feed::start(config, job, None)?;
    let records = feed.next(ANSWER_LIMIT)?.unwrap_or_default();
    // A step that is left to end by itself is not accounted as cancelled.
    feed.visit.line(Instant::now() + Duration::from_secs(2));
    Ok(records)
}
