//! `install-hooks`, and the manual pages and completions that packages carry.

use super::output;
use crate::os::files::{self, Readers};
use crate::os::user;
use anyhow::{Context, Result, ensure};
use clap_complete::Shell;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const SCRIPT_NAME: &str = "50-gpueff.sh";
const SCRIPTS: [(&str, &str); 2] =
    [("prolog", include_str!("../../prolog.d/50-gpueff.sh")), ("epilog", include_str!("../../epilog.d/50-gpueff.sh"))];
/// Where the scripts look for the program.
const SEARCHED: [&str; 4] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];

#[derive(clap::Args)]
pub struct HookArgs {
    /// The folder that holds prolog.d and epilog.d
    #[arg(long, default_value = "/etc/slurm")]
    dir: PathBuf,
}

impl HookArgs {
    pub fn run(&self) -> Result<()> {
        let program = std::env::current_exe()?.canonicalize()?;
        if let Some(loose) = files::first_writable_by_others(&program, user::current_uid()) {
            let (loose, program) = (loose.display(), program.display());
            anyhow::bail!(
                "another user can change {loose}, and the hooks run as root; copy the program first: install {program} /usr/local/bin/"
            );
        }
        let is_found = SEARCHED.iter().any(|folder| Path::new(folder).join("gpueff") == program);
        let quoted =
            format!("'{}'", program.to_str().context("the program's path is not UTF-8")?.replace('\'', r"'\''"));
        let dir = std::path::absolute(&self.dir)?;
        let mut said = String::new();
        for (hook, script) in SCRIPTS {
            let script = if is_found {
                script.to_owned()
            } else {
                script.replace(&format!("gpueff {hook}"), &format!("{quoted} {hook}"))
            };
            let path = dir.join(format!("{hook}.d/{SCRIPT_NAME}"));
            said += &format!("{} {}\n", place(&path, &script)?, path.display());
        }
        let dir = dir.display();
        output::print(&format!(
            "{said}\nslurm.conf is unchanged. If it names no hooks yet, add these lines and run `scontrol reconfigure`:\n\n  \
             Prolog={dir}/prolog.d/*\n  Epilog={dir}/epilog.d/*\n  PrologFlags=Alloc\n\nThen check the node with `gpueff doctor`.\n"
        ))
    }
}

/// Never replaces a file: the site may have changed it.
fn place(path: &Path, script: &str) -> Result<&'static str> {
    if path.symlink_metadata().is_ok() {
        ensure!(
            path.metadata().is_ok_and(|file| file.mode() & 0o100 != 0),
            "{0} cannot be run, which drains the node; run chmod +x {0}",
            path.display()
        );
        return Ok(if std::fs::read(path).is_ok_and(|old| old == script.as_bytes()) {
            "Already there:"
        } else {
            "Kept, though it differs from this version's:"
        });
    }
    files::create_dir(path.parent().unwrap_or(path), 0o755)?;
    files::write_atomic(path, script.as_bytes(), Readers::AllMayRun).map(|()| "Wrote")
}

pub fn write_manuals(mut command: clap::Command, folder: &Path) -> Result<()> {
    files::create_dir(folder, 0o755)?;
    clap_mangen::generate_to(command.clone(), folder)?;
    [Shell::Bash, Shell::Zsh, Shell::Fish]
        .into_iter()
        .try_for_each(|shell| Ok(clap_complete::generate_to(shell, &mut command, "gpueff", folder).map(drop)?))
}
