//! `prolog` and `epilog`. Whatever happens, they log it and exit 0 in time.

use super::config::{Config, ConfigFile};
use crate::model::run::Launch;
use crate::os::procfs::{Environment, Procfs};
use crate::os::{files, log, spawn};
use crate::recorder::hooks::Node;
use crate::slurm::{commands, hook};
use anyhow::Result;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The scripts allow a little more.
const PROLOG_LIMIT: Duration = Duration::from_millis(1500);
const EPILOG_LIMIT: Duration = Duration::from_millis(4400);
const LAST_WORDS_LIMIT: Duration = Duration::from_millis(150);
/// In memory, and so writable when the disk is not.
const MISSED_FOLDER: &str = "/run/gpueff";

pub fn is_asked_for() -> bool {
    std::env::args_os().take_while(|word| word != "--").any(|word| word == "prolog" || word == "epilog")
}

pub fn prolog(file: &ConfigFile) {
    let on_failure = || {
        let _ = files::create_dir(Path::new(MISSED_FOLDER), 0o755)
            .and_then(|()| missed_mark().map(|mark| files::open_private(&mark)).transpose());
    };
    guarded("prolog", PROLOG_LIMIT, file, on_failure, |node, launch, _| node.prolog(launch));
}

pub fn epilog(file: &ConfigFile) {
    guarded(
        "epilog",
        EPILOG_LIMIT,
        file,
        || {},
        |node, launch, env| {
            let prolog_failed = missed_mark().is_some_and(|mark| std::fs::remove_file(mark).is_ok());
            node.epilog(
                &Launch { hooks_since_unix_s: hooks_since_unix_s(launch, file), ..launch.clone() },
                &hook::ending(env),
                prolog_failed,
            )
        },
    );
}

/// Without it, an epilog would take a failed prolog for a job that never started a step.
fn missed_mark() -> Option<PathBuf> {
    let env = Environment::of_this_process();
    let (node, job_id) = (env.text("SLURMD_NODENAME")?.replace('/', "_"), env.number::<u32>("SLURM_JOB_ID")?);
    env.raw("SLURM_CONF")
        .and(env.raw("SLURM_JOB_GPUS"))
        .map(|_| Path::new(MISSED_FOLDER).join(format!("missed.{node}.{job_id}")))
}

/// When the program was installed, or its folder of switches last changed.
fn hooks_since_unix_s(launch: &Launch, file: &ConfigFile) -> Option<i64> {
    launch.slurm.as_ref().filter(|install| install.under_daemon)?;
    let folder = file.path().parent().filter(|_| file.named.is_none());
    folder.into_iter().chain([Path::new("/proc/self/exe")]).filter_map(|path| Some(path.metadata().ok()?.ctime())).max()
}

fn guarded(
    name: &'static str,
    limit: Duration,
    file: &ConfigFile,
    on_failure: fn(),
    work: impl Fn(&Node, &Launch, &Environment) -> Result<()>,
) {
    spawn::close_inherited_files();
    let give_up = move |why: String| -> ! {
        // Writing the log can hang too.
        let _ = std::thread::Builder::new().spawn(|| {
            std::thread::sleep(LAST_WORDS_LIMIT);
            spawn::vanish()
        });
        on_failure();
        log::warn(format_args!("{name} of job {}: {why}", std::env::var("SLURM_JOB_ID").unwrap_or("?".into())));
        spawn::vanish()
    };
    std::panic::set_hook(Box::new(move |panic| give_up(panic.to_string())));
    let _ = std::thread::Builder::new().spawn(move || {
        std::thread::sleep(limit);
        give_up(format!(
            "stopped waiting after {}; the database, the driver or a file system is slow",
            humantime::format_duration(limit)
        ))
    });
    let run = || {
        if file.off_switches().iter().any(|switch| switch.exists()) {
            return Ok(());
        }
        let (config, env) = (Config::load(file)?, Environment::of_this_process());
        let state_dir = config.state_dir();
        log::also_to_file(&state_dir);
        let mut launch = hook::launch(&env)?;
        launch.whole_node = !launch.has_gpus() && config.is_whole_node();
        let is_wanted = config
            .partitions
            .as_ref()
            .is_none_or(|wanted| launch.partition.as_ref().is_some_and(|name| wanted.contains(name)));
        if !launch.has_gpus() || !is_wanted {
            return Ok(());
        }
        launch.slurm = commands::install_of_hook(&env, &Procfs::default());
        work(&Node { state_dir: &state_dir, config_file: file.named.as_deref() }, &launch, &env)
    };
    run().unwrap_or_else(|error| give_up(format!("{error:#}")));
}
