//! The child that makes one delivery. It reads its parcel as root, and only then becomes the recipient.

use super::folder::Listing;
use super::spool::{Spool, SpoolFile};
use super::to_user::{Progress, UserParcel};
use crate::model::job_ref::JobRef;
use crate::model::record::{ArrayRecord, Document, Record};
use crate::model::template::PathTemplate;
use crate::os::{child, spawn, user};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A home on a busy server may need longer than an epilog waits.
const DELIVERY_LIMIT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub(super) enum Parcel {
    User(Box<UserParcel>),
    Spool(Spool, Vec<SpoolFile>),
    /// Brings a job back from its owner's folder.
    Fetch {
        uid: u32,
        user_dir: PathTemplate,
        job: String,
    },
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Receipt {
    pub progress: Progress,
    /// Other nodes' records are still to come.
    pub is_partial: bool,
    pub error: Option<String>,
    pub job: Option<Box<Record>>,
    pub array: Option<ArrayRecord>,
}

/// Blocks until the child has ended.
pub(super) fn send(parcel: &Parcel) -> Result<Receipt> {
    let mut courier = spawn::this_program("deliver");
    let output =
        child::output_within(&mut courier, &serde_json::to_vec(parcel)?, DELIVERY_LIMIT).and_then(child::successful)?;
    serde_json::from_slice(&output.stdout).context("the delivery gave no receipt")
}

/// For root, who must not open a user's folder itself.
pub fn fetch(uid: u32, user_dir: &PathTemplate, job: &JobRef) -> Result<Option<Document>> {
    let receipt = send(&Parcel::Fetch { uid, user_dir: user_dir.clone(), job: job.to_string() })?;
    Ok(receipt.job.map(Document::Job).or(receipt.array.map(Document::Array)))
}

/// The child's side.
pub fn serve() -> Result<()> {
    let receipt = match serde_json::from_str(&std::io::read_to_string(std::io::stdin())?)? {
        Parcel::User(parcel) => parcel.deliver()?,
        Parcel::Spool(spool, files) => spool.receive(&files).map(|()| Receipt::default())?,
        Parcel::Fetch { uid, user_dir, job } => {
            let account = user::account(uid).with_context(|| format!("user {uid} is unknown here"))?;
            user::become_user(uid, account.gid, Some(&account.name))?;
            let folder = user_dir
                .expand(&user::short_host_name(), Some(&account.name), Some(&account.home))
                .context("no home")?;
            match Listing::read(&folder)?.document(job.parse().ok().as_ref())? {
                Some(Document::Job(record)) => Receipt { job: Some(record), ..Receipt::default() },
                Some(Document::Array(array)) => Receipt { array: Some(array), ..Receipt::default() },
                None => Receipt::default(),
            }
        }
    };
    Ok(serde_json::to_writer(std::io::stdout().lock(), &receipt)?)
}
