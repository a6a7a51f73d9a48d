//! Jobstats' summary format, which `reportseff` reads from a job's AdminComment.

use crate::model::record::{GpuRecord, Node, Record};
use crate::model::units::{rounded, seconds_between};
use anyhow::Result;
use base64::{Engine, engine::general_purpose::STANDARD};
use flate2::{Compression, GzBuilder, read::GzDecoder};
use serde_json::{Map, Value, json};

const PREFIX: &str = "JS1:";
/// In the gzip header, where it disturbs no reader.
const SIGNATURE: &str = "gpueff";

/// Whether a comment is a summary that this program wrote, and not Jobstats'.
pub fn is_ours(comment: &str) -> bool {
    let packed = comment.strip_prefix(PREFIX).and_then(|text| STANDARD.decode(text).ok()).unwrap_or_default();
    GzDecoder::new(&packed[..]).header().is_some_and(|header| header.comment() == Some(SIGNATURE.as_bytes()))
}

fn bytes(mib: f64) -> Value {
    json!((mib * 1_048_576.0) as u64)
}

pub fn render(record: &Record) -> Result<String> {
    let mut gpus = record.gpus.chunk_by(|a, b| a.node == b.node).peekable();
    let mut nodes = Map::new();
    for node in &record.nodes {
        let own = gpus.next_if(|gpus| gpus[0].node == node.name).unwrap_or_default();
        nodes.insert(node.name.clone(), Value::Object(describe(node, own)));
    }
    let summary = json!({ "gpus": record.summary.gpus, "total_time": record.job.elapsed_s.map_or(0, |s| (s.round() as u64).max(1)), "nodes": nodes });
    let mut packer = GzBuilder::new().comment(SIGNATURE).write(Vec::new(), Compression::best());
    serde_json::to_writer(&mut packer, &summary)?;
    Ok(format!("{PREFIX}{}", STANDARD.encode(packer.finish()?)))
}

fn describe(node: &Node, gpus: &[GpuRecord]) -> Map<String, Value> {
    // Its readers take a missing utilization for 0, so an unmeasured GPU is left out altogether.
    let measured =
        || gpus.iter().filter(|gpu| gpu.allocated).filter_map(|gpu| Some((gpu, gpu.index?, gpu.busy_pct()?)));
    let memory =
        |gpu: &GpuRecord| gpu.figures.memory_mib.peak.or(gpu.no_step.then_some(0.0)).zip(gpu.figures.memory_mib.total);
    let by_index = |value: &dyn Fn(&GpuRecord, f64) -> Option<Value>| {
        let values: Map<_, _> =
            measured().filter_map(|(gpu, index, pct)| Some((index.to_string(), value(gpu, pct)?))).collect();
        (!values.is_empty()).then_some(Value::Object(values))
    };
    // They also need both of each pair, or neither.
    let cpu_s = node
        .cpus_used
        .zip(node.started_at)
        .map(|(cpus, start)| rounded(cpus * seconds_between(start, node.ended_at), 1));
    let (cpus, cpu_s) = node.cpus.zip(cpu_s).unzip();
    let (used_mib, limit_mib) = node.memory_peak_mib.zip(node.memory_limit_mib).unzip();
    let fields = [
        ("gpu_utilization", by_index(&|_, pct| Some(json!(rounded(pct, 1))))),
        ("gpu_used_memory", by_index(&|gpu, _| Some(bytes(memory(gpu)?.0)))),
        ("gpu_total_memory", by_index(&|gpu, _| Some(bytes(memory(gpu)?.1)))),
        ("cpus", cpus.map(Value::from)),
        ("total_time", cpu_s.map(Value::from)),
        ("used_memory", used_mib.map(bytes)),
        ("total_memory", limit_mib.map(bytes)),
    ];
    fields.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}
