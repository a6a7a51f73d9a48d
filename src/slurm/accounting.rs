//! Slurm's accounting database, through `sacct` and `sacctmgr`.

use super::commands;
use crate::model::job_ref::JobRef;
use crate::model::record::{Job, Record, State};
use crate::model::run::ArrayTask;
use anyhow::{Result, bail};
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

const ANSWER_LIMIT: Duration = Duration::from_secs(120);
const IDS_A_CALL: usize = 1000;
/// Between Slurm's times and a node's.
const SLACK_S: i64 = 300;

/// One attempt, as Slurm accounts for it.
#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    reference: Option<JobRef>,
    uid: u32,
    start_unix_s: i64,
    /// `None` while it runs.
    end_unix_s: Option<i64>,
    state: String,
    pub admin_comment: String,
    name: String,
}

/// By raw job id.
#[derive(Debug, Default)]
pub struct Accounts(HashMap<String, Vec<Account>>);

impl Accounts {
    pub fn ask(cluster: Option<&str>, job_ids: &[&str]) -> Result<Self> {
        // Names and comments may hold any byte, but not a separator that nobody can foresee.
        let separator = format!("|{:x}|", RandomState::new().hash_one(0));
        let mut accounts = Self::default();
        for ids in job_ids.chunks(IDS_A_CALL) {
            let mut arguments = vec![format!("--delimiter={separator}"), format!("--jobs={}", ids.join(","))];
            arguments.extend(cluster.map(|cluster| format!("--clusters={cluster}")));
            let fixed = [
                "--allocations",
                "--allusers",
                "--duplicates",
                "--noheader",
                "--parsable",
                "--format=JobIDRaw,JobID,UID,Start,End,State,AdminComment,JobName",
            ];
            let printed = commands::ask(
                "sacct",
                &arguments.iter().map(String::as_str).chain(fixed).collect::<Vec<_>>(),
                ANSWER_LIMIT,
            )?;
            accounts.0.extend(Self::parse(&printed, &separator).0);
        }
        Ok(accounts)
    }

    /// Each field ends with the separator, and each row with a newline after that.
    pub fn parse(printed: &str, separator: &str) -> Self {
        let mut accounts = Self::default();
        for [id, reference, uid, start, end, state, comment, name] in
            printed.split(separator).collect::<Vec<_>>().as_chunks().0
        {
            let Some((uid, start_unix_s)) = uid.parse().ok().zip(start.parse().ok()) else { continue };
            accounts.0.entry(id.trim().to_owned()).or_default().push(Account {
                reference: reference.parse().ok(),
                uid,
                start_unix_s,
                end_unix_s: end.parse().ok(),
                state: state.split(' ').next().unwrap_or_default().to_lowercase(),
                admin_comment: (*comment).to_owned(),
                name: name.chars().take(256).collect(),
            });
        }
        accounts
    }

    /// All that have the job's id, which `sacctmgr` would change together.
    pub fn with_id(&self, job: &Job) -> &[Account] {
        self.0.get(&job.id).map_or(&[], Vec::as_slice)
    }

    /// Ids are reused and attempts share one, so the times must fit too.
    pub fn of(&self, job: &Job) -> Option<&Account> {
        let ended_s = job.ended_at.timestamp();
        let distance_s = |account: &&Account| {
            (account.start_unix_s - ended_s).max(account.end_unix_s.map_or(0, |end_s| ended_s - end_s)).max(0)
        };
        self.with_id(job)
            .iter()
            .filter(|account| account.uid == job.uid && distance_s(account) <= SLACK_S)
            .min_by_key(distance_s)
    }

    /// `None` if they add nothing.
    pub fn fill_in(&self, original: &Record) -> Option<Record> {
        let (account, mut record) = (self.of(&original.job)?, original.clone());
        let job = &mut record.job;
        job.name.get_or_insert_with(|| account.name.clone());
        if let Some(JobRef::Task(job_id, task_id)) = account.reference {
            job.array = Some(ArrayTask { job_id, task_id });
        }
        // A running record is given up only when its node has had time to send the final one.
        let is_settled = |end_s: i64| job.state != State::Running || chrono::Utc::now().timestamp() - end_s > SLACK_S;
        if account.end_unix_s.is_some_and(is_settled) {
            job.slurm_state = Some(account.state.clone());
        }
        if job.state == State::Running && job.slurm_state.is_some() {
            job.state = State::Ended;
            record.gpus.iter_mut().for_each(|gpu| gpu.latest = None);
            for node in &mut record.nodes {
                node.end_missed = true;
                node.problems.push("The node sent no final record, so this ends with its last checkpoint.".into());
            }
        }
        (record.job != original.job).then_some(record)
    }
}

pub fn set_admin_comment(job: &Job, comment: &str) -> Result<()> {
    // The array's own id would name all its tasks.
    let id = job
        .array
        .filter(|array| array.job_id.to_string() == job.id)
        .map_or(job.id.clone(), |_| job.reference().to_string());
    let mut arguments =
        vec!["--immediate".into(), "modify".into(), "job".into(), "where".into(), format!("jobid={id}")];
    arguments.extend(job.cluster.as_ref().map(|cluster| format!("cluster={cluster}")));
    arguments.extend(["set".into(), format!("AdminComment=\"{comment}\"")]);
    commands::ask("sacctmgr", &arguments.iter().map(String::as_str).collect::<Vec<_>>(), ANSWER_LIMIT).map(drop)
}

/// Some versions of `sacctmgr`, 22.05 among them, store a comment in lower case, which ruins this one. Reads
/// it back, and takes it away again if so.
pub fn confirm_admin_comment(job: &Job, comment: &str) -> Result<()> {
    let accounts = Accounts::ask(job.cluster.as_deref(), &[&job.id])?;
    if accounts.with_id(job).iter().any(|account| account.admin_comment == comment.to_lowercase()) {
        set_admin_comment(job, "")?;
        bail!("this Slurm's sacctmgr turns comments into lower case; --admin-comment needs a later one, such as 24.11");
    }
    Ok(())
}
