//! Keeps a record folder within its limits. Jobs go whole, oldest first.

use super::FolderLimits;
use super::folder::{Entry, Listing, PRUNED_SUFFIX};
use crate::os::files::{self, Readers};
use anyhow::Result;
use std::collections::{HashMap, HashSet};

/// A job has a file for each node, so many-node jobs reach this before the limit on jobs.
const FILES_A_JOB: usize = 10;
/// Kept for arrays with no task left, in case more of their tasks are to come.
const MOST_SPARE_MARKS: usize = 20;

pub fn prune(listing: &Listing, limits: FolderLimits, now_unix_ms: i64) -> Result<()> {
    let ended_ms = |entries: &[Entry]| entries.iter().map(|entry| entry.ended_ms).max();
    let mut newest_first: Vec<&Vec<Entry>> = listing.jobs.values().collect();
    newest_first.sort_by_cached_key(|entries| std::cmp::Reverse(ended_ms(entries)));
    let is_crowded = newest_first.len() > limits.jobs;
    let (mut jobs, mut files, mut tasks) = (0, 0, HashMap::<u32, usize>::new());
    let mut marked = listing.pruned_arrays.clone();
    for entries in newest_first {
        let array_id = entries.iter().find_map(Entry::array_id);
        // One array must not push out all of its owner's other jobs.
        let has_its_half =
            array_id.and_then(|id| tasks.get(&id)).is_some_and(|&kept| is_crowded && 2 * kept >= limits.jobs);
        let is_old = ended_ms(entries) < Some(now_unix_ms - limits.age_ms);
        let fits = jobs < limits.jobs && files + entries.len() <= limits.jobs.max(1000).saturating_mul(FILES_A_JOB);
        if jobs == 0 || (fits && !is_old && !has_its_half) {
            (jobs, files) = (jobs + 1, files + entries.len());
            if let Some(id) = array_id {
                *tasks.entry(id).or_default() += 1;
            }
            continue;
        }
        if let Some(id) = array_id.filter(|id| marked.insert(*id)) {
            files::write_atomic(&listing.folder.join(format!("{id}{PRUNED_SUFFIX}")), b"", Readers::Nobody)?;
        }
        // Another node may be removing the same files.
        entries.iter().for_each(|entry| drop(std::fs::remove_file(listing.folder.join(&entry.name))));
    }
    let mut spare: Vec<u32> = marked.difference(&tasks.into_keys().collect::<HashSet<_>>()).copied().collect();
    spare.sort_unstable();
    for id in spare.iter().rev().skip(MOST_SPARE_MARKS) {
        let _ = std::fs::remove_file(listing.folder.join(format!("{id}{PRUNED_SUFFIX}")));
    }
    Ok(())
}
