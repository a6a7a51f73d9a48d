//! `run`.

use super::config::Config;
use super::output::{Look, takes_colour};
use crate::deliver::folder::{self, Listing};
use crate::deliver::pruning;
use crate::model::record::{Document, Record};
use crate::os::procfs::Environment;
use crate::os::{clock, files, log, spawn};
use crate::recorder::command::{NotStarted, Recording};
use crate::report::{self, Format};
use anyhow::{Context, Result};
use std::ffi::OsString;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

/// As `env` and `timeout` have them.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(clap::Args)]
pub struct Args {
    /// Write the report here, or with - to stdout [default: stderr]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// [default: by the extension of --output, else text]
    #[arg(short, long)]
    format: Option<Format>,
    #[command(flatten)]
    look: Look,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Args {
    pub fn run(&self, config: &Config) -> Result<ExitCode> {
        // Better now than after a day of work.
        self.file().map(check_writable).transpose()?;
        let recording = Recording::begin(config.settings(), &Environment::of_this_process())?;
        let (status, record) = match recording.around(&self.command) {
            Ok(ended) => ended,
            Err(NotStarted(error)) => {
                log::to_stderr(format_args!(
                    "cannot run {}: {error}; check its name and the PATH",
                    self.command[0].display()
                ));
                return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound {
                    NOT_FOUND
                } else {
                    CANNOT_EXECUTE
                }));
            }
        };
        record.and_then(|record| self.report(record.for_owner(), config)).unwrap_or_else(log::to_stderr);
        if let Some(signal) = status.signal() {
            spawn::die_by(signal);
        }
        Ok(ExitCode::from(status.code().unwrap_or(128 + status.signal().unwrap_or(0)) as u8))
    }

    fn file(&self) -> Option<&Path> {
        self.output.as_deref().filter(|path| *path != Path::new("-"))
    }

    fn report(&self, record: Record, config: &Config) -> Result<()> {
        keep(&record, config)
            .unwrap_or_else(|error| log::to_stderr(error.context("the record is not kept for `gpueff report`")));
        let extension = self.file().and_then(Path::extension).unwrap_or_default();
        let by_name =
            [Format::Json, Format::Html].into_iter().find(|format| extension.eq_ignore_ascii_case(format.extension()));
        let document = Document::Job(record.into());
        let render = |colour| {
            report::render(&document, self.format.or(by_name).unwrap_or_default(), self.look.style(config, colour))
        };
        if let Some(path) = self.file() {
            match std::fs::write(path, render(false)?) {
                Ok(()) => return Ok(()),
                Err(error) => {
                    log::to_stderr(format_args!("cannot write {}: {error}; the report follows", path.display()))
                }
            }
        } else if self.output.is_some() {
            return super::output::print(&render(takes_colour(&std::io::stdout()))?);
        }
        Ok(std::io::stderr().write_all(render(takes_colour(&std::io::stderr()))?.as_bytes())?)
    }
}

/// Leaves no file behind, and does not empty one that is there.
fn check_writable(path: &Path) -> Result<()> {
    let checked = match path.metadata() {
        Ok(found) if found.is_file() || found.is_dir() => File::options().append(true).open(path).map(drop),
        // Opening a pipe would end its reader's wait.
        Ok(_) => Ok(()),
        Err(_) => files::try_writing_in(std::path::absolute(path)?.parent().unwrap_or(path)),
    };
    checked.with_context(|| format!("choose another --output: cannot write {}", path.display()))
}

fn keep(record: &Record, config: &Config) -> Result<()> {
    let dir = config.user_dirs().into_iter().next().context("there is no home; set HOME")?;
    folder::save(&dir, record)?;
    pruning::prune(&Listing::read(&dir)?, config.folder_limits(), clock::unix_ms())
}
