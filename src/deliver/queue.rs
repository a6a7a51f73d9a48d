//! The supervisor's side of delivery: what fails is tried again, until it expires.

use super::Policy;
use super::courier::{self, Parcel, Receipt};
use super::spool::{Spool, SpoolFile};
use super::to_user::UserParcel;
use crate::os::log;
use crate::store::node::{Delivery, Destination, NodeStore};
use anyhow::{Context, Result};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// A child that is stuck on a dead file server keeps its place, so these also bound what can pile up.
const MOST_IN_FLIGHT: usize = 16;
const MOST_IN_FLIGHT_A_RECIPIENT: usize = 3;
const LOOKED_AHEAD: u32 = 500;
/// How long the first node waits for the others' records.
const OTHER_NODES_WAIT_MS: i64 = 600_000;
const USER_EXPIRY_MS: i64 = 86_400_000;
/// The cluster's accounts are worth a longer wait.
const SPOOL_EXPIRY_MS: i64 = 14 * 86_400_000;
const LONGEST_RETRY_WAIT_MS: i64 = 900_000;

pub struct Outcome {
    /// `None` for what was dropped off outside the queue.
    id: Option<i64>,
    receipt: Result<Receipt>,
}

impl Outcome {
    pub fn is_of_queue(&self) -> bool {
        self.id.is_some()
    }
}

pub struct Queue {
    done: Arc<dyn Fn(Outcome) + Send + Sync>,
    in_flight: HashMap<i64, (Delivery, String)>,
    /// Files that are soon outdated and so never tried twice, by name.
    drop_offs: Option<(Spool, BTreeMap<String, SpoolFile>)>,
    is_dropping_off: bool,
    drop_off_failed: bool,
}

fn recipient(delivery: &Delivery) -> Option<u32> {
    (delivery.destination == Destination::User).then_some(delivery.uid)
}

impl Queue {
    /// Each outcome that `done` is given must come back through [`Self::settle`].
    pub fn new(done: impl Fn(Outcome) + Send + Sync + 'static) -> Self {
        Self {
            done: Arc::new(done),
            in_flight: HashMap::new(),
            drop_offs: None,
            is_dropping_off: false,
            drop_off_failed: false,
        }
    }

    /// Starts what is due. Returns when to call again; `None` once the queue is empty.
    pub fn dispatch(&mut self, store: &NodeStore, policy: &Policy, now_ms: i64) -> Result<Option<i64>> {
        let mut wake_ms = None::<i64>;
        for delivery in store.next_deliveries(LOOKED_AHEAD)? {
            let same_recipient =
                self.in_flight.values().filter(|(other, _)| recipient(other) == recipient(&delivery)).count();
            let has_room = self.in_flight.len() < MOST_IN_FLIGHT && same_recipient < MOST_IN_FLIGHT_A_RECIPIENT;
            let due_ms = if delivery.due_ms > now_ms { delivery.due_ms } else { i64::MAX };
            if delivery.due_ms <= now_ms && has_room && !self.in_flight.contains_key(&delivery.id) {
                let record = store.queued_record(&delivery)?;
                let job_id = record.job.id.clone();
                let parcel = match (delivery.destination, &policy.spool) {
                    (Destination::Spool, Some(spool)) => {
                        Ok(Parcel::Spool(spool.clone(), vec![SpoolFile::record(&record)?]))
                    }
                    (Destination::Spool, None) => Err(anyhow::anyhow!("spool_dir is no longer set")),
                    (Destination::User, _) => {
                        let is_last_try = now_ms - delivery.queued_ms >= OTHER_NODES_WAIT_MS;
                        let progress = serde_json::from_str(&delivery.progress).unwrap_or_default();
                        Ok(Parcel::User(
                            UserParcel::new(record, store.run(delivery.run_id)?, policy.clone(), progress, is_last_try)
                                .into(),
                        ))
                    }
                };
                self.start(Some(delivery.id), parcel)?;
                self.in_flight.insert(delivery.id, (delivery, job_id));
            }
            wake_ms = Some(wake_ms.map_or(due_ms, |wake_ms| wake_ms.min(due_ms)));
        }
        Ok(wake_ms)
    }

    fn start(&self, id: Option<i64>, parcel: Result<Parcel>) -> Result<()> {
        let done = self.done.clone();
        let deliver = move || done(Outcome { id, receipt: parcel.and_then(|parcel| courier::send(&parcel)) });
        std::thread::Builder::new().spawn(deliver).map(drop).context("cannot start a delivery")
    }

    /// Sends files to the spool, in place of any of the same names that are still waiting.
    pub fn drop_off(&mut self, spool: &Spool, files: Vec<SpoolFile>) {
        let mut waiting = self.drop_offs.take().map(|(_, waiting)| waiting).unwrap_or_default();
        waiting.extend(files.into_iter().map(|file| (file.name.clone(), file)));
        while waiting.len() > LOOKED_AHEAD as usize {
            waiting.pop_first();
        }
        self.drop_offs = Some((spool.clone(), waiting));
        self.start_drop_off();
    }

    fn start_drop_off(&mut self) {
        let is_free = !self.is_dropping_off;
        if let Some((spool, files)) = self.drop_offs.take_if(|_| is_free) {
            self.is_dropping_off = self.start(None, Ok(Parcel::Spool(spool, files.into_values().collect()))).is_ok();
        }
    }

    pub fn is_dropping_off(&self) -> bool {
        self.is_dropping_off
    }

    pub fn settle(&mut self, store: &NodeStore, outcome: Outcome, now_ms: i64) -> Result<()> {
        let Some((mut delivery, job_id)) = outcome.id.and_then(|id| self.in_flight.remove(&id)) else {
            if let (Err(error), false) = (&outcome.receipt, self.drop_off_failed) {
                log::warn(format_args!("cannot write to the spool: {error:#}"));
            }
            (self.is_dropping_off, self.drop_off_failed) = (false, outcome.receipt.is_err());
            self.start_drop_off();
            return Ok(());
        };
        let (error, is_partial) = match outcome.receipt {
            Ok(receipt) => {
                delivery.progress = serde_json::to_string(&receipt.progress)?;
                (receipt.error, receipt.is_partial)
            }
            Err(error) => (Some(format!("{error:#}")), false),
        };
        let (whom, expiry_ms) =
            if recipient(&delivery).is_some() { ("its owner", USER_EXPIRY_MS) } else { ("the spool", SPOOL_EXPIRY_MS) };
        let (age_ms, error) = (
            now_ms - delivery.queued_ms,
            error.map(|error| format!("job {job_id}: cannot deliver to {whom}: {error}")),
        );
        match &error {
            None if !is_partial => return store.dequeue(&delivery),
            Some(error) if age_ms >= expiry_ms => {
                log::warn(format_args!("{error}; giving up"));
                return store.dequeue(&delivery);
            }
            Some(error) if delivery.last_error.as_ref() != Some(error) => {
                log::warn(format_args!("{error}; will try again"))
            }
            _ => {}
        }
        let shortest_wait_ms = if error.is_some() { 1000 } else { 100 };
        delivery.due_ms = now_ms + (age_ms / 2).clamp(shortest_wait_ms, LONGEST_RETRY_WAIT_MS);
        (delivery.tries, delivery.last_error) = (delivery.tries + 1, error);
        store.reschedule(&delivery)
    }
}
