//! The command line: a file for each subcommand. This layer reads the configuration and hands plain values down.

mod collect;
pub mod config;
mod demo;
mod doctor;
mod export;
mod gpus;
mod history;
mod hook;
mod install;
mod jobs;
mod lookup;
mod mail;
mod output;
mod period;
mod remote;
mod report;
mod run;
mod sampler;
mod usage;
mod watch;

use crate::model::job_ref::JobRef;
use crate::os::{log, spawn};
use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};
use config::{Config, ConfigFile};
use std::path::PathBuf;
use std::process::ExitCode;

const CONFIG_VARIABLE: &str = "GPUEFF_CONFIG";

/// seff for GPUs: what a Slurm job's GPUs did, and what to change.
#[derive(Parser)]
#[command(name = "gpueff", version)]
struct Cli {
    /// The configuration file [default: /etc/gpueff/config.toml, if it exists]
    #[arg(long, global = true, env = CONFIG_VARIABLE, value_name = "FILE", hide_env_values = true, value_parser = clap::builder::OsStringValueParser::new())]
    config: Option<std::ffi::OsString>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show a job's report, finished or running
    Report(report::Args),
    /// Follow a running job
    Watch(watch::Args),
    /// Run a command and report on its GPUs; needs no root and no Slurm
    Run(run::Args),
    /// Show the report of a recorded workload; needs no GPU
    Demo(demo::Args),
    /// List jobs
    Jobs(jobs::Args),
    /// Add up GPU-hours: busy, idle and unmeasured
    Usage(usage::Args),
    /// Show which GPUs are free, and who holds the rest
    Gpus(gpus::Args),
    /// Print samples for plotting
    Export(export::Args),
    /// Load records into a cluster's database
    Collect(collect::Args),
    /// Check this node's set-up
    Doctor,
    /// Put the prolog and epilog scripts in place
    InstallHooks(install::HookArgs),
    /// Start recording a job; for Slurm's prolog, and always exits 0
    Prolog,
    /// Finish a job's record and deliver its report; for Slurm's epilog, and always exits 0
    Epilog,
    /// Run the node's sampler; the hooks do this themselves unless it is a service
    Sampler(sampler::Args),
    /// Slurm's MailProg: adds the report to the end-of-job mail
    #[command(disable_help_flag = true)]
    Mail(mail::Args),
    /// Write the manual pages and shell completions
    #[command(hide = true)]
    Manuals { folder: PathBuf },
    /// One node's side of `watch`
    #[command(hide = true)]
    Live(remote::Args),
    #[command(hide = true)]
    Worker,
    #[command(hide = true)]
    Deliver,
    #[command(hide = true)]
    Probe { nvml_library: PathBuf },
}

pub fn main() -> ExitCode {
    spawn::name_this_process();
    let cli = match hook_without_options().map_or_else(Cli::try_parse, Ok) {
        Ok(cli) => cli,
        // A hook that fails drains the node.
        Err(error) if error.use_stderr() && hook::is_asked_for() => {
            log::warn(error.render().to_string().lines().next().unwrap_or_default());
            return ExitCode::SUCCESS;
        }
        Err(error) if error.kind() == ErrorKind::MissingSubcommand => Cli::parse_from(["gpueff", "--help"]),
        Err(error) => {
            // As seff is called.
            let is_job = |word: &String| error.kind() == ErrorKind::InvalidSubcommand && word.parse::<JobRef>().is_ok();
            let Some(job) = std::env::args_os().nth(1).and_then(|word| word.into_string().ok()).filter(is_job) else {
                error.exit()
            };
            log::to_stderr(format_args!("for that job's report, run: gpueff report {job}"));
            return ExitCode::from(2);
        }
    };
    let failure = if matches!(cli.command, Command::Run(_)) { run::OWN_FAILURE } else { 1 };
    dispatch(cli.command, &ConfigFile::new(cli.config)).unwrap_or_else(|error| {
        if output::is_broken_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        log::to_stderr(error);
        ExitCode::from(failure)
    })
}

/// Building the parser of every subcommand would take a tenth of a prolog's time.
fn hook_without_options() -> Option<Cli> {
    let [word] = &std::env::args_os().skip(1).collect::<Vec<_>>()[..] else { return None };
    let command =
        [("prolog", Command::Prolog), ("epilog", Command::Epilog)].into_iter().find(|(name, _)| word == name)?.1;
    Some(Cli { config: std::env::var_os(CONFIG_VARIABLE), command })
}

fn dispatch(command: Command, file: &ConfigFile) -> Result<ExitCode> {
    let config = || Config::load(file);
    match command {
        Command::Report(args) => args.run(&config()?)?,
        Command::Watch(args) => args.run(&config()?)?,
        Command::Run(args) => return args.run(&config()?),
        Command::Demo(args) => args.run(&config()?)?,
        Command::Jobs(args) => args.run(&config()?)?,
        Command::Usage(args) => args.run(&config()?)?,
        Command::Gpus(args) => args.run(&config()?)?,
        Command::Export(args) => args.run(&config()?)?,
        Command::Collect(args) => return args.run(&config()?),
        Command::Doctor => return doctor::run(file),
        Command::InstallHooks(args) => args.run()?,
        Command::Prolog => hook::prolog(file),
        Command::Epilog => hook::epilog(file),
        Command::Sampler(args) => return Ok(args.run(file)),
        Command::Mail(args) => return args.run(file),
        Command::Manuals { folder } => install::write_manuals(<Cli as clap::CommandFactory>::command(), &folder)?,
        Command::Live(args) => args.run(&config()?)?,
        Command::Worker => crate::recorder::worker::serve()?,
        Command::Deliver => crate::deliver::courier::serve()?,
        Command::Probe { nvml_library } => crate::recorder::probe::serve(&nvml_library)?,
    }
    Ok(ExitCode::SUCCESS)
}
