//! `mail`: stands between Slurm and the site's mail program. Whatever goes wrong here, the mail is sent.

use super::config::{Config, ConfigFile};
use crate::analysis::merge;
use crate::deliver::courier;
use crate::model::job_ref::JobRef;
use crate::model::record::{Document, State};
use crate::os::procfs::Environment;
use crate::os::{log, user};
use crate::report::{self, Format, Style};
use crate::store::database::Database;
use crate::store::ledger;
use anyhow::{Context, Result};
use chrono::{TimeDelta, Utc};
use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const LOOK_EVERY: Duration = Duration::from_millis(250);
/// A record that ended earlier is of another job that had this id.
const JUST_ENDED: TimeDelta = TimeDelta::hours(1);

#[derive(clap::Args)]
pub struct Args {
    /// What Slurm passes: -s SUBJECT RECIPIENT
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

impl Args {
    pub fn run(&self, file: &ConfigFile) -> Result<ExitCode> {
        let config = Config::load(file).map_err(log::warn).unwrap_or_default();
        let mut mailer = Command::new(&config.mail_program);
        let cannot_run = || format!("cannot run {}; set mail_program", config.mail_program.display());
        let Some(body) = self.body(&config) else {
            return Err(mailer.args(&self.words).exec()).with_context(cannot_run);
        };
        let mut mailer = mailer.args(&self.words).stdin(Stdio::piped()).spawn().with_context(cannot_run)?;
        // A program that writes its own text need not read this.
        let _ = mailer.stdin.take().map(|mut stdin| stdin.write_all(body.as_bytes()));
        Ok(ExitCode::from(mailer.wait()?.code().unwrap_or(1) as u8))
    }

    fn body(&self, config: &Config) -> Option<String> {
        let env = Environment::of_this_process();
        env.text("SLURM_JOB_MAIL_TYPE").filter(|kind| kind == "Ended" || kind == "Failed")?;
        let is_of_array = self.words.iter().any(|word| word.to_string_lossy().starts_with("Slurm Array Summary"));
        let job = match (env.number::<u32>("SLURM_ARRAY_JOB_ID"), env.number("SLURM_ARRAY_TASK_ID")) {
            (Some(array), _) if is_of_array => JobRef::Id(array.to_string()),
            (Some(array), Some(task)) => JobRef::Task(array, task),
            _ => JobRef::Id(env.number::<u32>("SLURM_JOB_ID")?.to_string()),
        };
        let search = Search {
            config: config.clone(),
            uid: env.number("SLURM_JOB_UID")?,
            raw_id: env.text("SLURM_JOB_ID")?,
            job,
        };
        // In a thread, since a file system or a database may hang.
        let (post, found) = mpsc::channel();
        std::thread::spawn(move || {
            while post.send(search.look()).is_ok() {
                std::thread::sleep(LOOK_EVERY)
            }
        });
        let (deadline, mut best) = (Instant::now() + config.mail_wait().max(LOOK_EVERY), None);
        while let Ok(document) = found.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            best = document.or(best);
            if matches!(&best, Some(Document::Job(record)) if record.is_complete()) {
                break;
            }
        }
        let text = report::render(&best?, Format::Text, Style { ascii: true, ..Style::default() }).ok()?;
        // Some mail programs run a line that starts with a tilde as a command, and end the mail at a lone dot.
        Some(
            text.lines()
                .map(|line| format!("{}{line}\n", if line.starts_with(['~', '.']) { " " } else { "" }))
                .collect(),
        )
    }
}

struct Search {
    config: Config,
    uid: u32,
    job: JobRef,
    raw_id: String,
}

impl Search {
    fn look(&self) -> Option<Document> {
        let may_act_as_owner = [0, self.uid].contains(&user::current_uid());
        let own = may_act_as_owner
            .then(|| courier::fetch(self.uid, &self.config.user_dir, &self.job).ok().flatten())
            .flatten();
        own.filter(|document| self.fits(document))
            .or_else(|| self.among_the_sites().filter(|document| self.fits(document)))
    }

    fn among_the_sites(&self) -> Option<Document> {
        // The spool first: a record leaves it only once it is in the database.
        let mut records = self.config.spool().map(|spool| spool.waiting_records(&self.raw_id)).unwrap_or_default();
        let database = self.config.cluster_db.as_ref().and_then(|address| Database::open(address).ok());
        match database.and_then(|database| ledger::document(database.sql(), Some(&self.job)).ok().flatten()) {
            Some(Document::Job(stored)) => records.push(*stored),
            array @ Some(_) => return array,
            None => {}
        }
        Some(Document::Job(merge::latest(records)?.for_owner().into()))
    }

    fn fits(&self, document: &Document) -> bool {
        match document {
            Document::Job(record) => {
                let job = &record.job;
                job.uid == self.uid
                    && matches!(job.state, State::Ended | State::Failed)
                    && Utc::now() - job.ended_at < JUST_ENDED
            }
            Document::Array(array) => array.tasks.iter().all(|task| task.job.uid == self.uid),
        }
    }
}
