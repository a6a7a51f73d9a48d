//! What a job's owner gets: the record in their folder, and the report beside the job's output.

use super::courier::Receipt;
use super::folder::{self, Listing};
use super::{Policy, pruning};
use crate::analysis::merge;
use crate::model::job_ref::JobRef;
use crate::model::record::{Document, Record};
use crate::model::run::{Launch, Run, Wish};
use crate::os::files::{self, Readers};
use crate::os::{clock, user};
use crate::report::{self, Detail, Format, Style};
use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// What earlier tries have done, and must not be done again.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Progress {
    is_saved: bool,
    /// How many record files there were when the report was last written.
    reported_files: Option<usize>,
    is_complete: bool,
    is_appended: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct UserParcel {
    record: Record,
    launch: Launch,
    output: Option<OsString>,
    policy: Policy,
    progress: Progress,
    /// No more nodes are waited for.
    is_last_try: bool,
}

impl UserParcel {
    pub fn new(record: Record, run: Run, policy: Policy, progress: Progress, is_last_try: bool) -> Self {
        Self {
            record: record.for_owner(),
            launch: run.launch,
            output: run.observed.facts.output,
            policy,
            progress,
            is_last_try,
        }
    }

    /// Gives up root. A failure to keep the record does not stop the report, nor the reverse.
    pub fn deliver(mut self) -> Result<Receipt> {
        let launch = &self.launch;
        let account = user::account(launch.uid);
        let name = account.as_ref().map(|account| account.name.as_str()).or(launch.user.as_deref());
        let gid = launch.gid.or(account.as_ref().map(|account| account.gid));
        user::become_user(
            launch.uid,
            gid.with_context(|| format!("user {} is unknown on this node", launch.uid))?,
            name,
        )?;
        let folder =
            self.policy.user_dir.expand(&launch.node, name, account.as_ref().map(|account| account.home.as_path()));
        let no_home = anyhow!("user {} has no home on this node; set user_dir", launch.uid);

        let listed = folder.as_deref().ok_or(no_home).and_then(|folder| self.keep_record(folder));
        let reported = match &listed {
            _ if !self.launch.is_first_node() => Ok(false),
            Ok(listing) => self.report(listing),
            Err(_) => self.report(&Listing::default()),
        };
        let is_partial = reported.as_ref().is_ok_and(|&is_partial| is_partial);
        let error = listed.and(reported).err().map(|error| format!("{error:#}"));
        Ok(Receipt { progress: self.progress, is_partial, error, ..Receipt::default() })
    }

    fn keep_record(&mut self, folder: &Path) -> Result<Listing> {
        let is_new = !self.progress.is_saved;
        let saved = if is_new { folder::save(folder, &self.record) } else { Ok(()) };
        self.progress.is_saved = saved.is_ok();
        if !self.launch.is_first_node() {
            return saved.map(|()| Listing::default());
        }
        let listing = Listing::read(folder);
        // Also after a failure: it may free the quota for the next try.
        let pruned = listing
            .iter()
            .filter(|_| is_new)
            .try_for_each(|listing| pruning::prune(listing, self.policy.folder_limits, clock::unix_ms()));
        saved.and(pruned).and(listing)
    }

    /// Returns whether it must be written again, for nodes that are still to report.
    fn report(&mut self, listing: &Listing) -> Result<bool> {
        if self.launch.wish == Wish::NoReport
            || (self.progress.reported_files.is_none() && self.is_past_array_limit(listing))
        {
            return Ok(false);
        }
        let files = listing.jobs.get(&self.launch.job_id).map_or(0, Vec::len);
        if self.progress.reported_files == Some(files) && !self.is_last_try && !self.progress.is_complete {
            return Ok(true);
        }
        let mut records = listing.records(&self.launch.job_id).unwrap_or_default();
        records.retain(|other| other.job.cluster == self.record.job.cluster);
        records.push(self.record.clone());
        let merged = merge::latest(records).context("no record")?;
        let is_final = merged.is_complete() || self.is_last_try;
        self.progress.is_complete = merged.is_complete();
        let document = Document::Job(merged.into());
        let style = Style { ascii: self.policy.ascii, ..Style::default() };
        let output = self.output_path();
        let asked_for =
            Some(Format::Html).filter(|html| self.launch.wish == Wish::Html && !self.policy.formats.contains(html));
        for format in self.policy.formats.iter().copied().chain(asked_for) {
            self.place(format, &report::render(&document, format, style)?, output.as_deref(), &listing.folder)?;
        }
        self.progress.reported_files = Some(files);
        if let Some(output) = output.filter(|_| self.policy.append_to_output && is_final && !self.progress.is_appended)
        {
            let summary = report::render(&document, Format::Text, Style { detail: Detail::Summary, ..style })?;
            // The user may have removed or replaced the output, and the report is delivered all the same.
            let _ = files::open_regular(&output, File::options().append(true))
                .map(|mut file| file.write_all(format!("\n{summary}").as_bytes()));
            self.progress.is_appended = true;
        }
        Ok(!is_final)
    }

    /// Each task counts after saving its own record, so tasks that end at once cannot all slip under the limit.
    fn is_past_array_limit(&self, listing: &Listing) -> bool {
        self.record.job.array.is_some_and(|array| {
            let tasks = listing.job_ids(Some(&JobRef::Id(array.job_id.to_string()))).len();
            !(1..=self.policy.array_reports_max).contains(&tasks) || listing.pruned_arrays.contains(&array.job_id)
        })
    }

    /// The job's output file as its script had it open, else as far as its pattern can be filled in.
    fn output_path(&self) -> Option<PathBuf> {
        if let Some(output) = &self.output {
            return Some(output.into());
        }
        let pattern =
            self.launch.stdout.clone().or_else(|| self.record.job.default_output_name().map(OsString::from))?;
        let filled = pattern
            .to_str()
            .map_or(pattern.clone(), |pattern| self.record.job.fill_pattern(pattern, &self.launch.node).into());
        Some(Path::new(self.launch.work_dir.as_deref().unwrap_or_default()).join(filled))
            .filter(|path| path.is_absolute() && !path.starts_with("/dev"))
    }

    fn place(&self, format: Format, content: &str, output: Option<&Path>, record_folder: &Path) -> Result<()> {
        let name = format!("gpueff-{}.{}", self.launch.job_id, format.extension());
        let like = output
            .and_then(|output| output.metadata().ok())
            .filter(|file| file.is_file() && file.uid() == self.launch.uid);
        let places = [
            (output.and_then(Path::parent), like.as_ref().map_or(Readers::Nobody, Readers::Like)),
            // Elsewhere, the output's mode says nothing of who could reach it.
            (self.launch.work_dir.as_deref().map(Path::new), Readers::Nobody),
            (Some(record_folder), Readers::Nobody),
        ];
        let mut written = Err(anyhow!("the job has no folder for its report"));
        for (folder, readers) in places {
            if let Some(folder) = folder.filter(|folder| written.is_err() && folder.is_absolute()) {
                written = files::write_atomic(&folder.join(&name), content.as_bytes(), readers);
            }
        }
        written
    }
}
