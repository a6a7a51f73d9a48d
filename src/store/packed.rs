//! Documents in a blob: JSON, compressed with LZ4, after its length.

use anyhow::{Result, ensure};

/// Only damage gives a longer one, and its length must not be allocated.
const LARGEST_BYTES: u32 = 1 << 30;

/// A stored document cannot be read.
#[derive(Debug)]
pub struct Unreadable;

impl std::fmt::Display for Unreadable {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a stored document is damaged")
    }
}

impl std::error::Error for Unreadable {}

pub fn pack(document: &impl serde::Serialize) -> Result<Vec<u8>> {
    let mut json = Vec::with_capacity(1 << 14);
    serde_json::to_writer(&mut json, document)?;
    Ok(pack_json(&json))
}

pub fn pack_json(json: &[u8]) -> Vec<u8> {
    lz4_flex::block::compress_prepend_size(json)
}

pub fn json_of(blob: &[u8]) -> Result<Vec<u8>> {
    ensure!(blob.first_chunk().is_some_and(|length| u32::from_le_bytes(*length) <= LARGEST_BYTES), Unreadable);
    Ok(lz4_flex::block::decompress_size_prepended(blob).map_err(|_| Unreadable)?)
}

pub fn unpack<T: serde::de::DeserializeOwned>(blob: &[u8]) -> Result<T> {
    Ok(serde_json::from_slice(&json_of(blob)?).map_err(|_| Unreadable)?)
}
