//! A record with its stored form, so that one which came as JSON is not written as JSON again.

use crate::model::record::Record;
use crate::store::packed;
use anyhow::{Result, anyhow};
use std::borrow::{Borrow, BorrowMut};

pub struct Entry {
    record: Record,
    pub(super) blob: Vec<u8>,
}

impl Entry {
    pub fn of(record: Record) -> Result<Self> {
        Ok(Self { blob: packed::pack(&record)?, record })
    }

    pub fn from_json(json: &[u8]) -> Result<Self> {
        Ok(Self { record: Record::parse(json).map_err(|why| anyhow!(why))?, blob: packed::pack_json(json) })
    }

    pub(super) fn from_blob(blob: &[u8]) -> Result<Self> {
        Ok(Self { record: Record::parse(&packed::json_of(blob)?).map_err(|why| anyhow!(why))?, blob: blob.to_vec() })
    }

    pub fn record(&self) -> &Record {
        &self.record
    }

    pub fn into_record(self) -> Record {
        self.record
    }
}

impl Borrow<Record> for Entry {
    fn borrow(&self) -> &Record {
        &self.record
    }
}

/// For merging, whose changes need not be stored: it makes them again from the stored form.
impl BorrowMut<Record> for Entry {
    fn borrow_mut(&mut self) -> &mut Record {
        &mut self.record
    }
}
