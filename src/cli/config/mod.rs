//! The configuration: its keys and defaults, and the plain values that the layers below take.

mod parse;

use crate::deliver::spool::Spool;
use crate::deliver::{FolderLimits, Policy};
use crate::model::hostlist;
use crate::model::run::MappedGpu;
use crate::model::site::{GpuSlice, Rates, Site, Thresholds};
use crate::model::template::PathTemplate;
use crate::os::procfs::Environment;
use crate::os::{files, user};
use crate::recorder::supervisor::Setup;
use crate::recorder::{Settings, Textfile};
use crate::report::Format;
use crate::slurm::hook;
use crate::store::database::Address;
use crate::store::node::{Destination, Retention};
use anyhow::{Context, Result};
use bytesize::ByteSize;
use parse::{Hosts, Span, interval, shared_path};
use serde::Deserialize;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

const DEFAULT_FILE: &str = "/etc/gpueff/config.toml";
const OFF_SWITCH: &str = "disabled";
const LARGEST_FILE_MIB: u64 = 1;
const DAY: Duration = Duration::from_secs(86_400);

/// Where the configuration is.
#[derive(Clone, Debug, Default)]
pub struct ConfigFile {
    /// Absolute. `None` for the default, which may be absent.
    pub named: Option<PathBuf>,
}

impl ConfigFile {
    pub fn new(named: Option<OsString>) -> Self {
        Self {
            named: named.filter(|path| !path.is_empty()).map(|path| std::path::absolute(&path).unwrap_or(path.into())),
        }
    }

    pub fn path(&self) -> &Path {
        self.named.as_deref().unwrap_or(Path::new(DEFAULT_FILE))
    }

    /// Either of these files switches the hooks and the sampler off.
    pub fn off_switches(&self) -> [PathBuf; 2] {
        [Path::new(DEFAULT_FILE), self.path()].map(|file| file.with_file_name(OFF_SWITCH))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "shared_path")]
    state_dir: Option<PathTemplate>,
    pub user_dir: PathTemplate,
    #[serde(deserialize_with = "interval")]
    interval: Span,
    pub nvml_library: PathBuf,
    db_group: Option<String>,
    db_size_max: Option<ByteSize>,
    samples_age: Span,

    pub partitions: Option<Vec<String>>,
    whole_nodes: Hosts,
    gpu_map: BTreeMap<Hosts, Vec<MappedGpu>>,

    report_formats: Vec<Format>,
    pub report_ascii: bool,
    append_to_output: bool,
    array_reports_max: usize,
    user_jobs_max: usize,
    user_jobs_age: Span,

    #[serde(deserialize_with = "shared_path")]
    spool_dir: Option<PathTemplate>,
    spool_user: Option<String>,
    pub cluster_db: Option<Address>,
    #[serde(deserialize_with = "shared_path")]
    prometheus_file: Option<PathTemplate>,
    prometheus_job_labels: bool,
    pub mail_program: PathBuf,
    mail_wait: Span,

    help_url: Option<String>,
    rates: Rates,
    gpu_slices: Vec<GpuSlice>,
    thresholds: Thresholds,

    #[serde(skip)]
    pub file: ConfigFile,
    /// This host's name in Slurm.
    #[serde(skip)]
    pub node: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            state_dir: None,
            user_dir: String::from("~/.local/state/gpueff").try_into().expect("the default is a valid path"),
            interval: Span(Duration::from_secs(10)),
            nvml_library: "libnvidia-ml.so.1".into(),
            db_group: None,
            db_size_max: None,
            samples_age: Span(7 * DAY),
            partitions: None,
            whole_nodes: Hosts::default(),
            gpu_map: BTreeMap::new(),
            report_formats: vec![Format::Text],
            report_ascii: false,
            append_to_output: false,
            array_reports_max: 100,
            user_jobs_max: 2000,
            user_jobs_age: Span(180 * DAY),
            spool_dir: None,
            spool_user: None,
            cluster_db: None,
            prometheus_file: None,
            prometheus_job_labels: false,
            mail_program: "/usr/bin/mail".into(),
            mail_wait: Span(Duration::from_secs(5)),
            help_url: None,
            rates: Rates::default(),
            gpu_slices: Vec::new(),
            thresholds: Thresholds::default(),
            file: ConfigFile::default(),
            node: String::new(),
        }
    }
}

impl Config {
    pub fn load(file: &ConfigFile) -> Result<Self> {
        let path = file.path();
        let is_absent = file.named.is_none() && path.try_exists().is_ok_and(|exists| !exists);
        let config = match is_absent || path == Path::new("/dev/null") {
            true => Self::default(),
            false => parse::parse(&files::read_bounded(path, LARGEST_FILE_MIB).context("the configuration")?)
                .map_err(|error| anyhow::anyhow!("{}, {error}", path.display()))?,
        };
        Ok(Self { file: file.clone(), node: hook::node_name(&Environment::of_this_process()), ..config })
    }

    fn on_node(&self, template: &PathTemplate) -> Option<PathBuf> {
        template.expand(&self.node, None, None)
    }

    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.as_ref().and_then(|dir| self.on_node(dir)).unwrap_or("/var/lib/gpueff".into())
    }

    /// The caller's record folders: under `$HOME`, and under the home that the hooks see if that is another.
    pub fn user_dirs(&self) -> Vec<PathBuf> {
        let account = user::account(user::current_uid());
        let name = account.as_ref().map(|account| account.name.clone()).or(std::env::var("USER").ok());
        let homes = [std::env::var_os("HOME").map(PathBuf::from), account.map(|account| account.home)];
        let mut dirs: Vec<PathBuf> = homes
            .iter()
            .filter_map(|home| self.user_dir.expand(&self.node, name.as_deref(), home.as_deref()))
            .collect();
        dirs.dedup();
        dirs
    }

    pub fn is_whole_node(&self) -> bool {
        self.whole_nodes.0.contains(&self.node)
    }

    pub fn mail_wait(&self) -> Duration {
        self.mail_wait.0
    }

    pub fn db_group(&self) -> Option<&str> {
        self.db_group.as_deref()
    }

    pub fn spool(&self) -> Option<Spool> {
        Some(Spool { dir: self.on_node(self.spool_dir.as_ref()?)?, user: self.spool_user.clone() })
    }

    /// For a recorder that keeps and delivers nothing itself.
    pub fn settings(&self) -> Settings {
        let Self { help_url, rates, gpu_slices, thresholds, .. } = self.clone();
        Settings {
            interval_ms: self.interval.ms(),
            nvml_library: self.nvml_library.clone(),
            site: Site { help_url, rates, gpu_slices, thresholds },
            gpu_map: Vec::new(),
            keeps_series: false,
            destinations: Vec::new(),
        }
    }

    pub fn folder_limits(&self) -> FolderLimits {
        FolderLimits { jobs: self.user_jobs_max, age_ms: self.user_jobs_age.ms() }
    }

    pub fn sampler_setup(&self) -> Setup {
        let (state_dir, spool) = (self.state_dir(), self.spool());
        // On a diskless node the database takes memory from jobs.
        let usual_size = if files::is_in_memory(&state_dir) { ByteSize::mib(64) } else { ByteSize::gib(1) };
        let gpu_map = self.gpu_map.iter().find(|(hosts, _)| hosts.0.contains(&self.node));
        Setup {
            settings: Settings {
                gpu_map: gpu_map.map(|(_, gpus)| gpus.clone()).unwrap_or_default(),
                keeps_series: true,
                destinations: [Destination::User]
                    .into_iter()
                    .chain(spool.as_ref().map(|_| Destination::Spool))
                    .collect(),
                ..self.settings()
            },
            policy: Policy {
                user_dir: self.user_dir.clone(),
                folder_limits: self.folder_limits(),
                formats: self.report_formats.clone(),
                ascii: self.report_ascii,
                append_to_output: self.append_to_output,
                array_reports_max: self.array_reports_max,
                spool,
            },
            retention: Retention {
                samples_ms: self.samples_age.ms(),
                database_bytes: self.db_size_max.unwrap_or(usual_size).as_u64(),
            },
            db_group: self.db_group.clone(),
            textfile: self
                .prometheus_file
                .as_ref()
                .and_then(|path| Some(Textfile { path: self.on_node(path)?, job_labels: self.prometheus_job_labels })),
            off_switches: self.file.off_switches().into(),
            node: self.node.clone(),
            state_dir,
        }
    }
}

/// `a,b` or `gpu[01-04]`, as Slurm writes lists.
pub fn expand_hosts(list: &str) -> Result<Vec<String>, String> {
    hostlist::expand(list).ok_or_else(|| format!("\"{list}\" is not a list of nodes such as gpu[01-04]"))
}
