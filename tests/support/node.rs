//! A node in a temporary folder, with the fake driver, whose hooks a test calls as slurmd would.

use super::{Owned, PROGRAM, Run, eventually, fake_nvml, now_ms};
use rusqlite::types::ValueRef;
use serde_json::{Value, json};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

pub const ALICE: u32 = 4242;
pub const BOB: u32 = 4343;

/// Four like cards, whose minor numbers are not their indices.
pub const FOUR_CARDS: &str = "0 GPU-0 card name=H100 minor=2\n0 GPU-1 card name=H100 minor=3\n0 GPU-2 card name=H100 minor=0\n0 GPU-3 card name=H100 minor=1";

pub struct Node {
    dir: TempDir,
    pub program: PathBuf,
}

/// A job's variables, as its hooks get them.
#[derive(Clone)]
pub struct Job {
    pub id: u32,
    variables: Vec<(String, std::ffi::OsString)>,
}

impl Job {
    pub fn with(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.variables.push((name.into(), value.as_ref().to_owned()));
        self
    }

    pub fn on_nodes(self, list: &str, count: u32, here: &str) -> Self {
        self.with("SLURM_JOB_NODELIST", list)
            .with("SLURM_JOB_NUM_NODES", count.to_string())
            .with("SLURMD_NODENAME", here)
    }

    pub fn of_user(self, uid: u32) -> Self {
        self.with("SLURM_JOB_UID", uid.to_string())
            .with("SLURM_JOB_GID", uid.to_string())
            .with("SLURM_JOB_USER", format!("u{uid}"))
    }
}

impl Node {
    pub fn new() -> Self {
        Self::with(FOUR_CARDS, "")
    }

    pub fn with(scenario: &str, config: &str) -> Self {
        let node = Self { dir: tempfile::Builder::new().prefix("gpueff-").tempdir().unwrap(), program: PROGRAM.into() };
        std::fs::write(node.path("scenario"), format!("{scenario}\n")).unwrap();
        for folder in ["work", "bin"] {
            std::fs::create_dir(node.path(folder)).unwrap();
        }
        node.configure(config);
        node
    }

    /// For tests with several users, who cannot reach the build folder.
    pub fn open_to_users(mut self) -> Self {
        super::require_root();
        super::set_mode(self.path(""), 0o755);
        Command::new("cp").arg(PROGRAM).arg(fake_nvml()).arg(self.path("bin")).succeeds();
        self.program = self.path("bin/gpueff");
        for uid in [ALICE, BOB] {
            self.folder_of(uid, &format!("home/u{uid}"));
        }
        self
    }

    pub fn folder_of(&self, uid: u32, name: &str) -> PathBuf {
        std::fs::create_dir_all(self.path(name)).unwrap();
        std::os::unix::fs::chown(self.path(name), Some(uid), Some(uid)).unwrap();
        self.path(name)
    }

    /// `@` stands for the node's folder. Keys that `config` lacks get the tests' usual values.
    pub fn configure(&self, config: &str) {
        let usual = [
            ("state_dir", "@/state/%N".into()),
            ("user_dir", "@/home/%u/records".into()),
            ("nvml_library", fake_nvml().display().to_string()),
        ];
        let missing = usual
            .iter()
            .filter(|(key, _)| !config.contains(key))
            .map(|(key, value): &(_, String)| format!("{key} = {value:?}\n"));
        let text = (missing.collect::<String>() + config).replace("\"@", &format!("\"{}", self.dir.path().display()));
        std::fs::write(self.path("config.toml"), text).unwrap();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn user_name() -> String {
        gpueff::os::user::account(gpueff::os::user::current_uid()).map_or("tester".into(), |account| account.name)
    }

    pub fn record_folder(&self) -> PathBuf {
        self.path(&format!("home/{}/records", Self::user_name()))
    }

    pub fn with_environment(&self, mut command: Command) -> Command {
        command
            .env_clear()
            .env("PATH", self.path("bin"))
            .env("TZ", "UTC")
            .env("USER", Self::user_name())
            .env("SLURMD_NODENAME", "n1");
        command
            .env("GPUEFF_CONFIG", self.path("config.toml"))
            .env("FAKE_NVML", self.path("scenario"))
            .current_dir(self.path("work"));
        command
    }

    /// `words` are split at spaces.
    pub fn gpueff(&self, words: &str) -> Command {
        let mut command = self.with_environment(Command::new(&self.program));
        command.args(words.split_whitespace());
        command
    }

    /// With no sight of any node's database, as on a login node.
    pub fn elsewhere(&self, words: &str) -> Command {
        let mut command = self.gpueff(words);
        command.env("SLURMD_NODENAME", "login");
        command
    }

    pub fn as_user(&self, uid: u32, words: &str) -> Command {
        use std::os::unix::process::CommandExt;
        let mut command = self.gpueff(words);
        command.uid(uid).gid(uid).env("USER", format!("u{uid}"));
        command
    }

    /// A batch job of the caller's on Slurm's GPUs `gpus`.
    pub fn job(&self, id: u32, gpus: &str) -> Job {
        let (uid, gid) = (nix::unistd::geteuid().to_string(), nix::unistd::getegid().to_string());
        let fixed = [
            ("SLURM_JOB_ID", id.to_string()),
            ("SLURM_JOB_GPUS", gpus.into()),
            ("CUDA_VISIBLE_DEVICES", gpus.into()),
            ("SLURM_JOB_UID", uid),
            ("SLURM_JOB_GID", gid),
            ("SLURM_JOB_USER", Self::user_name()),
            ("SLURM_CLUSTER_NAME", "test".into()),
            ("SLURM_JOB_PARTITION", "main".into()),
            ("SLURM_JOB_ACCOUNT", "physics".into()),
            ("SLURM_JOB_RESTART_COUNT", "0".into()),
            ("SLURM_JOB_STDIN", "/dev/null".into()),
        ];
        fixed
            .into_iter()
            .fold(Job { id, variables: Vec::new() }, |job, (name, value)| job.with(name, value))
            .with("SLURM_JOB_WORK_DIR", self.path("work"))
    }

    pub fn hook(&self, name: &str, job: &Job) -> Command {
        let mut command = self.hook_through(&self.program, job);
        command.arg(name);
        command
    }

    /// Any program, in a hook's environment.
    pub fn hook_through(&self, program: impl AsRef<std::ffi::OsStr>, job: &Job) -> Command {
        let mut command = self.with_environment(Command::new(program));
        command.envs(job.variables.iter().cloned());
        command
    }

    /// Returns what the hook said.
    #[track_caller]
    pub fn prolog(&self, job: &Job) -> String {
        self.hook("prolog", job).exits_0_within(2)
    }

    #[track_caller]
    pub fn epilog(&self, job: &Job) -> String {
        self.hook("epilog", job).exits_0_within(5)
    }

    /// Runs the prolog, and waits until the sampler has placed the job.
    #[track_caller]
    pub fn start(&self, job: &Job) {
        assert_eq!(self.prolog(job), "");
        let node = job
            .variables
            .iter()
            .rfind(|(name, _)| name == "SLURMD_NODENAME")
            .map_or("n1", |(_, node)| node.to_str().unwrap());
        let select = format!("SELECT 1 FROM jobs WHERE job_id = '{}' AND state = 'running'", job.id);
        eventually("the job is listed", || query(&self.path(&format!("state/{node}/gpueff.db")), &select) != json!([]));
        // Its counters are read in the worker, a moment later.
        super::sleep_ms(100);
    }

    /// Runs the epilog, and returns the record as the job's owner sees it.
    #[track_caller]
    pub fn finish(&self, job: &Job) -> Value {
        assert_eq!(self.epilog(job), "");
        self.record(job.id)
    }

    #[track_caller]
    pub fn record(&self, job: impl std::fmt::Display) -> Value {
        self.elsewhere(&format!("report {job} --format json")).json()
    }

    /// Adds a line to the scenario, as of now.
    pub fn tell(&self, line: &str) {
        self.tell_at(now_ms(), line);
    }

    pub fn tell_at(&self, unix_ms: i64, line: &str) {
        let mut scenario = std::fs::File::options().append(true).open(self.path("scenario")).unwrap();
        scenario.write_all(format!("{unix_ms} {line}\n").as_bytes()).unwrap();
    }

    pub fn last_told_ms(&self) -> i64 {
        super::read(self.path("scenario")).lines().last().unwrap().split(' ').next().unwrap().parse().unwrap()
    }

    /// A real process with these variables, which the driver lists on `gpu` until it is dropped.
    pub fn process(&self, variables: &[(&str, String)], gpu: &str, load: &str) -> Load<'_> {
        let process =
            Owned(Command::new("/bin/sleep").arg("600").env_clear().envs(variables.iter().cloned()).spawn().unwrap());
        self.tell(&format!("{gpu} load pid={} {load}", process.0.id()));
        Load { node: self, gpu: gpu.into(), process }
    }

    pub fn work(&self, job: &Job, gpu: &str, load: &str) -> Load<'_> {
        self.process(&[("SLURM_JOB_ID", job.id.to_string())], gpu, load)
    }

    pub fn database(&self) -> PathBuf {
        self.path("state/n1/gpueff.db")
    }

    pub fn query(&self, select: &str) -> Value {
        query(&self.database(), select)
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.path("state/n1/gpueff.log")).unwrap_or_default()
    }

    /// The living processes that this node's hooks started, with this subcommand or any.
    pub fn processes(&self, subcommand: &str) -> Vec<u32> {
        let procfs = gpueff::os::procfs::Procfs::default();
        let is_ours = |pid: &u32| {
            let words = procfs.text(&format!("proc/{pid}/cmdline")).unwrap_or_default();
            words.starts_with(&format!("gpueff\0{subcommand}"))
                && procfs.environment(*pid).raw("FAKE_NVML").is_some_and(|path| path == self.path("scenario"))
        };
        procfs.pids().filter(is_ours).collect()
    }

    /// All at once, since a worker would start another sampler.
    pub fn kill_all(&self) {
        while !self.processes("").is_empty() {
            self.processes("").into_iter().for_each(|pid| signal(pid, nix::sys::signal::Signal::SIGSTOP));
            self.processes("").into_iter().for_each(|pid| signal(pid, nix::sys::signal::Signal::SIGKILL));
            super::sleep_ms(10);
        }
    }

    #[track_caller]
    pub fn await_no_sampler(&self) {
        eventually("the sampler is gone", || self.processes("").is_empty());
    }
}

pub fn signal(pid: u32, signal: nix::sys::signal::Signal) {
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal);
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill_all();
    }
}

pub struct Load<'a> {
    node: &'a Node,
    gpu: String,
    process: Owned,
}

impl Load<'_> {
    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }

    pub fn change(&self, load: &str) {
        self.node.tell(&format!("{} load pid={} {load}", self.gpu, self.pid()));
    }
}

impl Drop for Load<'_> {
    fn drop(&mut self) {
        self.node.tell(&format!("{} end pid={}", self.gpu, self.pid()));
    }
}

/// The rows, as arrays.
#[track_caller]
pub fn query(database: &Path, select: &str) -> Value {
    let connection =
        rusqlite::Connection::open_with_flags(database, rusqlite::OpenFlags::SQLITE_OPEN_READ_ONLY).unwrap();
    let mut statement = connection.prepare(select).unwrap();
    let columns = statement.column_count();
    let cell = |value: ValueRef| match value {
        ValueRef::Integer(number) => json!(number),
        ValueRef::Real(number) => json!(number),
        ValueRef::Text(text) => json!(String::from_utf8_lossy(text)),
        ValueRef::Null | ValueRef::Blob(_) => Value::Null,
    };
    statement
        .query_map([], |row| Ok((0..columns).map(|column| cell(row.get_ref_unwrap(column))).collect::<Value>()))
        .unwrap()
        .map(Result::unwrap)
        .collect()
}
