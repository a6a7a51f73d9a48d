//! The files that `collect` is given: which to believe, and what becomes of them.

use super::folder::LARGEST_RECORD_MIB;
use super::spool::{self, CHECKPOINT_SUFFIX, FINAL_SUFFIX};
use crate::os::files::{self, Readers};
use crate::store::ledger::Entry;
use anyhow::{Context, Result, anyhow, ensure};
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const REJECTED_FOLDER: &str = "rejected";

pub struct RecordFile {
    pub path: PathBuf,
    /// It is removed once it is stored. Other files are only read.
    pub is_spooled: bool,
    /// Found in a folder, rather than named by the admin.
    pub is_found: bool,
}

pub fn is_database(path: &Path) -> Result<bool> {
    let mut head = Vec::new();
    files::open_regular(path, File::options().read(true))?.take(15).read_to_end(&mut head)?;
    Ok(head == b"SQLite format 3")
}

/// In the order of their names, which keeps a job's files together.
pub fn in_folder(folder: &Path, spool_dir: Option<&Path>) -> Result<Vec<RecordFile>> {
    spool::check_folder(folder)?;
    let is_spool = spool_dir.is_some_and(|spool_dir| spool_dir.canonicalize().ok() == folder.canonicalize().ok());
    let mut found = Vec::new();
    for entry in std::fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))? {
        let name = entry?.file_name();
        let text = name.to_string_lossy();
        if text.ends_with(".json") && !text.starts_with(".") {
            let is_spooled = is_spool || text.ends_with(FINAL_SUFFIX) || text.ends_with(CHECKPOINT_SUFFIX);
            found.push(RecordFile { path: folder.join(name), is_spooled, is_found: true });
        }
    }
    found.sort_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
    Ok(found)
}

pub enum Verdict {
    Good(Box<Entry>),
    Bad(anyhow::Error),
    /// Nothing is known against the file, so it stays where it is.
    Unreadable(anyhow::Error),
    /// Another `collect` took it.
    Gone,
}

impl RecordFile {
    /// `owners` are the uids whose files are believed.
    pub fn judge(&self, owners: &[u32]) -> Verdict {
        let shown = self.path.display();
        let check = |found: std::fs::Metadata| {
            ensure!(found.is_file(), "{shown} is not a plain file");
            ensure!(
                owners.contains(&found.uid()),
                "{shown} belongs to uid {}, who is not the spool's writer (spool_user)",
                found.uid()
            );
            ensure!(
                found.len() <= LARGEST_RECORD_MIB << 20,
                "{shown} is larger than the limit of {LARGEST_RECORD_MIB} MiB"
            );
            Ok(found.ino())
        };
        let read = || -> Result<Result<Entry>> {
            let inode = match check(if self.is_found { self.path.symlink_metadata()? } else { self.path.metadata()? }) {
                Ok(inode) => inode,
                Err(why) => return Ok(Err(why)),
            };
            let file = files::open_regular(&self.path, File::options().read(true))?;
            ensure!(file.metadata()?.ino() == inode, "{shown} was replaced while it was read");
            let content = files::read_opened(file, &self.path, LARGEST_RECORD_MIB)?;
            Ok(Entry::from_json(&content).map_err(|why| anyhow!("{shown}: {why}")))
        };
        match read() {
            Ok(Ok(record)) => Verdict::Good(record.into()),
            Ok(Err(why)) => Verdict::Bad(why),
            Err(error)
                if error
                    .root_cause()
                    .downcast_ref::<std::io::Error>()
                    .is_some_and(|cause| cause.kind() == ErrorKind::NotFound) =>
            {
                Verdict::Gone
            }
            Err(error) => Verdict::Unreadable(error),
        }
    }

    pub fn remove(&self) -> Result<()> {
        let removed = std::fs::remove_file(&self.path)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) });
        removed.with_context(|| format!("stored {}, but cannot remove it", self.path.display()))
    }

    /// Moves a spooled file out of the way, with the reason beside it. Returns where to.
    pub fn set_aside(&self, why: &anyhow::Error) -> Result<PathBuf> {
        let (folder, name) = self.path.parent().zip(self.path.file_name()).context("a file has no name")?;
        let folder = folder.join(REJECTED_FOLDER);
        files::create_dir(&folder, 0o700)?;
        ensure!(folder.symlink_metadata()?.is_dir(), "{} is not a folder", folder.display());
        let mut aside = folder.join(name);
        while aside.symlink_metadata().is_ok() {
            aside.add_extension(chrono::Utc::now().timestamp_millis().to_string());
        }
        files::write_atomic(&aside.with_added_extension("reason"), format!("{why:#}\n").as_bytes(), Readers::Nobody)?;
        std::fs::rename(&self.path, &aside).with_context(|| format!("cannot move {}", self.path.display()))?;
        Ok(aside)
    }
}
