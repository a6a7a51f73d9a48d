//! What the worker has been told and has answered: which GPUs there are, and where each one's samples are cut.

use super::protocol::{Order, Task};
use crate::model::gpu::{GpuInfo, Inventory};
use std::collections::{BTreeMap, HashMap};

/// How long a card that does not answer may hold up the others.
const SURVEY_WAIT_MS: i64 = 2000;
const ANSWER_WAIT_MS: i64 = 500;

/// Names one cut of one GPU.
pub type Ticket = u64;

struct Tape {
    info: GpuInfo,
    cut_ms: i64,
    at_edge: bool,
    measuring: bool,
    sent: Ticket,
    answered: Ticket,
    sent_ms: i64,
}

/// Lives as long as one worker.
pub struct Cutter {
    /// For each card, since when a survey has been unanswered.
    surveys: Vec<Option<i64>>,
    tapes: BTreeMap<String, Tape>,
    /// Earlier times are beyond the ring's reach.
    floor_ms: i64,
    /// Where earlier workers' samples end, by UUID.
    ends_ms: HashMap<String, i64>,
    pub orders: Vec<Order>,
}

impl Cutter {
    /// A worker surveys its cards unasked when it starts.
    pub fn new(card_count: u32, floor_ms: i64, ends_ms: HashMap<String, i64>, now_ms: i64) -> Self {
        Self {
            surveys: vec![Some(now_ms); card_count as usize],
            tapes: BTreeMap::new(),
            floor_ms,
            ends_ms,
            orders: Vec::new(),
        }
    }

    /// The earliest time that this worker can still measure on a GPU.
    pub fn first_ms(&self, uuid: &str) -> i64 {
        self.ends_ms.get(uuid).map_or(self.floor_ms, |&end_ms| end_ms.max(self.floor_ms))
    }

    pub fn survey(&mut self, now_ms: i64) {
        for (card, asked_ms) in (0..).zip(&mut self.surveys).filter(|(_, asked_ms)| asked_ms.is_none()) {
            *asked_ms = Some(now_ms);
            self.orders.push(Order { card, task: Task::Survey });
        }
    }

    pub fn on_card(&mut self, index: u32, gpus: Vec<GpuInfo>) {
        self.surveys.get_mut(index as usize).map(Option::take);
        self.tapes.retain(|uuid, tape| tape.info.index != index || gpus.iter().any(|gpu| gpu.uuid == *uuid));
        for info in gpus {
            let cut_ms = self.first_ms(&info.uuid);
            let fresh = Tape { info, cut_ms, at_edge: false, measuring: false, sent: 0, answered: 0, sent_ms: 0 };
            self.tapes.entry(fresh.info.uuid.clone()).or_insert(fresh);
        }
    }

    /// When the wait for the survey ends; `None` if it is over.
    pub fn survey_deadline_ms(&self, now_ms: i64) -> Option<i64> {
        self.surveys.iter().flatten().map(|asked_ms| asked_ms + SURVEY_WAIT_MS).filter(|&ms| ms > now_ms).max()
    }

    /// When the wait for the latest cuts ends; `None` if it is over.
    pub fn answer_deadline_ms(&self, now_ms: i64) -> Option<i64> {
        let waiting = self.tapes.values().filter(|tape| tape.answered < tape.sent);
        waiting.map(|tape| tape.sent_ms + ANSWER_WAIT_MS).filter(|&ms| ms > now_ms).max()
    }

    pub fn uuids(&self) -> impl Iterator<Item = &str> {
        self.tapes.keys().map(String::as_str)
    }

    pub fn gpu(&self, uuid: &str) -> Option<&GpuInfo> {
        Some(&self.tapes.get(uuid)?.info)
    }

    pub fn inventory(&self) -> Inventory {
        let mut gpus: Vec<GpuInfo> = self.tapes.values().map(|tape| tape.info.clone()).collect();
        gpus.sort_by_key(|gpu| (gpu.index, gpu.mig.as_ref().map(|mig| mig.number)));
        Inventory { card_count: self.surveys.len() as u32, gpus }
    }

    /// Cuts at a run's start or end, or as soon after as is still possible. Returns that time.
    pub fn edge(&mut self, uuid: &str, at_ms: i64, now_ms: i64) -> Option<(i64, Ticket)> {
        let tape = self.tapes.get_mut(uuid)?;
        if !(tape.measuring && tape.at_edge && tape.cut_ms == at_ms) {
            let at_ms = at_ms.max(tape.cut_ms + i64::from(tape.measuring));
            self.orders.push(tape.cut(at_ms, true, now_ms));
        }
        Some((tape.cut_ms, tape.sent))
    }

    /// A GPU that has not answered its last cut gets no more.
    pub fn tick(&mut self, at_ms: i64, now_ms: i64) {
        let due =
            self.tapes.values_mut().filter(|tape| tape.measuring && tape.cut_ms < at_ms && tape.answered == tape.sent);
        self.orders.extend(due.map(|tape| tape.cut(at_ms, false, now_ms)));
    }

    pub fn release_unless(&mut self, is_watched: impl Fn(&str) -> bool) {
        for (uuid, tape) in self.tapes.iter_mut().filter(|(uuid, tape)| tape.measuring && !is_watched(uuid)) {
            tape.measuring = false;
            self.orders.push(Order { card: tape.info.index, task: Task::Release { uuid: uuid.clone() } });
        }
    }

    pub fn on_cut(&mut self, uuid: &str) {
        if let Some(tape) = self.tapes.get_mut(uuid) {
            tape.answered = tape.sent.min(tape.answered + 1);
        }
    }

    /// True also of a GPU that has gone.
    pub fn has_answered(&self, uuid: &str, ticket: Ticket) -> bool {
        self.tapes.get(uuid).is_none_or(|tape| tape.answered >= ticket)
    }
}

impl Tape {
    fn cut(&mut self, at_ms: i64, edge: bool, now_ms: i64) -> Order {
        if self.answered == self.sent {
            self.sent_ms = now_ms;
        }
        (self.cut_ms, self.at_edge, self.measuring, self.sent) = (at_ms, edge, true, self.sent + 1);
        Order { card: self.info.index, task: Task::Cut { uuid: self.info.uuid.clone(), at_ms, edge } }
    }
}
