//! A stand-in for `libnvidia-ml.so.1`, so that tests run the real NVML code. `world.rs` describes its scenarios.
//!
//! Safety, for all of it: callers pass the valid pointers that NVML's header asks for.
#![allow(unsafe_code, non_snake_case, clippy::missing_safety_doc)]

mod world;

use nvml_wrapper_sys::bindings::*;
use std::ffi::{c_char, c_int, c_ulong};
use std::io::Write;
use std::sync::{LazyLock, Mutex, MutexGuard};
use world::{Gpu, IDLE_W, WATTS_A_PCT, World, now_ms};

const SUCCESS: u32 = 0;
const INVALID_ARGUMENT: u32 = 2;
const NOT_SUPPORTED: u32 = 3;
const NOT_FOUND: u32 = 6;
const INSUFFICIENT_SIZE: u32 = 7;
const DRIVER_NOT_LOADED: u32 = 9;
const TIMEOUT: u32 = 10;
const GPU_IS_LOST: u32 = 15;

const PERIOD_MS: f64 = 200.0;
const RING_ENTRIES: usize = 71;
const MIG_SLOTS: u32 = 7;
/// What a MIG instance, or a card in MIG mode, refuses.
const NOT_UNDER_MIG: [&str; 3] = ["util", "ring", "process_util"];

type Outcome = Result<(), u32>;

fn world(call: &str) -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(|| World::open().into());
    let mut world = WORLD.lock().unwrap();
    world.catch_up();
    if let path @ [_, ..] = world.driver.text("calls").as_bytes() {
        let mut log =
            std::fs::File::options().append(true).create(true).open(std::str::from_utf8(path).unwrap()).unwrap();
        log.write_all(format!("{call}\n").as_bytes()).unwrap();
    }
    world
}

fn hang(world: MutexGuard<World>) -> ! {
    drop(world);
    loop {
        std::thread::park();
    }
}

/// A handle is its GPU's position plus one.
fn handle(at: usize) -> nvmlDevice_t {
    std::ptr::without_provenance_mut(at + 1)
}

/// Applies the scenario's faults, then answers. `reading` is the name by which a scenario can take the call away.
fn on_gpu(device: nvmlDevice_t, reading: &str, answer: impl FnOnce(&mut World, usize) -> Outcome) -> Outcome {
    let (mut world, at) = (world(reading), device.addr() - 1);
    let gpu = &world.gpus[at];
    let is_under_mig = !gpu.is_card() || !world.instances(at).is_empty();
    match &gpu.settings {
        settings if settings.is_set("hang") => hang(world),
        settings if settings.is_set("lost") => Err(GPU_IS_LOST),
        settings if settings.lists("without", reading) || (is_under_mig && NOT_UNDER_MIG.contains(&reading)) => {
            Err(NOT_SUPPORTED)
        }
        _ => answer(&mut world, at),
    }
}

fn or_garbage(gpu: &Gpu, reading: &str, value: f64) -> f64 {
    if gpu.settings.lists("garbage", reading) { u64::MAX as f64 } else { value.round() }
}

fn last_period(gpu: &Gpu, key: &str) -> f64 {
    let end_ms = (now_ms() / PERIOD_MS).floor() * PERIOD_MS;
    gpu.mean(key, end_ms - PERIOD_MS, end_ms)
}

unsafe fn put<T>(out: *mut T, value: T) -> Outcome {
    unsafe { out.write(value) };
    Ok(())
}

unsafe fn put_text(out: *mut c_char, text: &str) -> Outcome {
    unsafe { out.cast::<u8>().copy_from(format!("{text}\0").as_ptr(), text.len() + 1) };
    Ok(())
}

/// NVML's convention for lists: too small a buffer gets the size.
unsafe fn put_list<T>(out: *mut T, count: *mut u32, items: &[T]) -> Outcome {
    if (unsafe { count.replace(items.len() as u32) } as usize) < items.len() {
        return Err(INSUFFICIENT_SIZE);
    }
    if !items.is_empty() {
        unsafe { out.copy_from(items.as_ptr(), items.len()) };
    }
    Ok(())
}

macro_rules! export {
    ($(fn $name:ident($($parameter:ident: $type:ty),*) $body:block)*) => {
        $(#[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        pub unsafe extern "C" fn $name($($parameter: $type),*) -> u32 {
            let answer = || -> Outcome { unsafe { $body } };
            answer().err().unwrap_or(SUCCESS)
        })*
    };
}

/// Calls that give one number of one GPU.
macro_rules! numbers {
    ($($name:ident($($parameter:ident),*) -> $type:ty, $reading:literal, |$gpu:ident| $value:expr;)*) => {
        export! {
            $(fn $name(device: nvmlDevice_t, $($parameter: u32,)* out: *mut $type) {
                on_gpu(device, $reading, |world, at| {
                    let $gpu = &world.gpus[at];
                    put(out, or_garbage($gpu, $reading, $value) as $type)
                })
            })*
        }
    };
}

numbers! {
    nvmlDeviceGetMinorNumber() -> u32, "minor", |gpu| gpu.settings.number("minor", 0.0);
    nvmlDeviceGetGpuInstanceId() -> u32, "identity", |gpu| gpu.settings.number("gi", 0.0);
    nvmlDeviceGetComputeInstanceId() -> u32, "identity", |gpu| gpu.settings.number("ci", 0.0);
    nvmlDeviceGetMaxMigDeviceCount() -> u32, "identity", |_gpu| MIG_SLOTS.into();
    nvmlDeviceGetPowerUsage() -> u32, "power", |gpu| 1e3 * (IDLE_W + WATTS_A_PCT * last_period(gpu, "util"));
    nvmlDeviceGetTemperature(_sensor) -> u32, "temperature", |gpu| 40.0 + 0.3 * last_period(gpu, "util");
    nvmlDeviceGetFanSpeed_v2(_fan) -> u32, "fan", |gpu| gpu.settings.number("fan", 35.0);
    nvmlDeviceGetClockInfo(clock) -> u32, "clocks", |gpu| if clock == 2 { 2619.0 } else { gpu.settings.number("mhz", 1980.0) };
    nvmlDeviceGetCurrentClocksThrottleReasons() -> u64, "reasons", |gpu| gpu.settings.number("reasons", 0.0);
    nvmlDeviceGetTotalEccErrors(kind, _span) -> u64, "ecc", |gpu| gpu.settings.number(if kind == 0 { "corrected" } else { "ecc" }, 0.0);
    nvmlDeviceGetPcieReplayCounter() -> u32, "replays", |gpu| gpu.settings.number("replays", 0.0);
    nvmlDeviceGetTotalEnergyConsumption() -> u64, "energy", |gpu| {
        let now_ms = now_ms();
        (IDLE_W + WATTS_A_PCT * gpu.mean("util", gpu.reset_ms, now_ms)) * (now_ms - gpu.reset_ms)
    };
}

unsafe fn processes(device: nvmlDevice_t, kind: &str, count: *mut u32, out: *mut nvmlProcessInfo_t) -> Outcome {
    on_gpu(device, "processes", |world, at| {
        let of_kind = world.gpus[at].present().filter(|load| load.settings.text("kind") == kind);
        let listed = of_kind.map(|load| nvmlProcessInfo_t {
            pid: load.pid(),
            usedGpuMemory: (load.settings.number("mib", 0.0) as u64) << 20,
            gpuInstanceId: u32::MAX,
            computeInstanceId: u32::MAX,
        });
        unsafe { put_list(out, count, &listed.collect::<Vec<_>>()) }
    })
}

fn init() -> Outcome {
    let world = world("init");
    if world.driver.is_set("hang") {
        hang(world);
    }
    if world.has_scenario() && world.driver.number("loaded", 1.0) == 1.0 { Ok(()) } else { Err(DRIVER_NOT_LOADED) }
}

/// What a GPM sample points to.
#[derive(Default)]
struct Profile {
    gpu: usize,
    at_ms: f64,
}

export! {
    fn nvmlInit_v2() { init() }
    fn nvmlInitWithFlags(_flags: u32) { init() }
    fn nvmlShutdown() { Ok(()) }
    fn nvmlSystemGetDriverVersion(out: *mut c_char, _length: u32) { put_text(out, "580.178.04") }
    fn nvmlDeviceGetCount_v2(out: *mut u32) { put(out, world("identity").cards().len() as u32) }
    fn nvmlDeviceGetHandleByIndex_v2(index: u32, out: *mut nvmlDevice_t) {
        put(out, handle(*world("identity").cards().get(index as usize).ok_or(INVALID_ARGUMENT)?))
    }
    fn nvmlDeviceGetUUID(device: nvmlDevice_t, out: *mut c_char, _length: u32) {
        on_gpu(device, "identity", |world, at| put_text(out, &world.gpus[at].uuid))
    }
    fn nvmlDeviceGetName(device: nvmlDevice_t, out: *mut c_char, _length: u32) {
        on_gpu(device, "identity", |world, at| put_text(out, &format!("NVIDIA {}", world.gpus[at].settings.text("name").replace('_', " "))))
    }
    fn nvmlDeviceGetCpuAffinity(device: nvmlDevice_t, _words: u32, out: *mut c_ulong) {
        on_gpu(device, "identity", |world, at| put(out, world.gpus[at].settings.number("cpus", 0.0) as c_ulong))
    }
    fn nvmlDeviceGetMigMode(device: nvmlDevice_t, current: *mut u32, pending: *mut u32) {
        on_gpu(device, "identity", |world, at| [current, pending].into_iter().try_for_each(|out| put(out, (!world.instances(at).is_empty()).into())))
    }
    fn nvmlDeviceGetMigDeviceHandleByIndex(device: nvmlDevice_t, slot: u32, out: *mut nvmlDevice_t) {
        on_gpu(device, "identity", |world, at| put(out, handle(*world.instances(at).get(slot as usize).ok_or(NOT_FOUND)?)))
    }
    fn nvmlDeviceGetAttributes_v2(device: nvmlDevice_t, out: *mut nvmlDeviceAttributes_t) {
        on_gpu(device, "identity", |world, at| put(&raw mut (*out).computeInstanceSliceCount, world.gpus[at].settings.number("slices", 1.0) as u32))
    }
    fn nvmlDeviceGetMemoryInfo_v2(device: nvmlDevice_t, out: *mut nvmlMemory_v2_t) {
        on_gpu(device, "memory", |world, at| {
            let gpu = &world.gpus[at];
            let used_mib: f64 = gpu.present().map(|load| load.settings.number("mib", 0.0)).sum();
            let (total, used) = ((gpu.settings.number("mib", 81_559.0) as u64) << 20, or_garbage(gpu, "memory", used_mib * 1_048_576.0) as u64);
            put(out, nvmlMemory_v2_t { total, used, free: total.saturating_sub(used), ..*out })
        })
    }
    fn nvmlDeviceGetUtilizationRates(device: nvmlDevice_t, out: *mut nvmlUtilization_t) {
        on_gpu(device, "util", |world, at| {
            let [gpu, memory] = ["util", "traffic"].map(|key| or_garbage(&world.gpus[at], "util", last_period(&world.gpus[at], key)) as u32);
            put(out, nvmlUtilization_t { gpu, memory })
        })
    }
    fn nvmlDeviceGetSamples(device: nvmlDevice_t, _ring: u32, since_us: u64, kind: *mut u32, count: *mut u32, out: *mut nvmlSample_t) {
        on_gpu(device, "ring", |world, at| {
            let (gpu, newest) = (&world.gpus[at], (now_ms() / PERIOD_MS).floor());
            put(kind, 1)?;
            if out.is_null() {
                return put(count, RING_ENTRIES as u32);
            }
            let ends_ms = (0..RING_ENTRIES).rev().map(|age| (newest - age as f64) * PERIOD_MS).filter(|end_ms| end_ms * 1e3 > since_us as f64);
            let entries = ends_ms.map(|end_ms| (end_ms, or_garbage(gpu, "util", gpu.mean("util", end_ms - PERIOD_MS, end_ms)) as u32));
            let kept = entries.filter(|(_, pct)| *pct > 0 || !gpu.settings.is_set("dry"));
            let samples: Vec<_> = kept.map(|(end_ms, uiVal)| nvmlSample_t { timeStamp: end_ms as u64 * 1000, sampleValue: nvmlValue_t { uiVal } }).collect();
            if samples.is_empty() { Err(NOT_FOUND) } else { put_list(out, count, &samples) }
        })
    }
    fn nvmlDeviceGetFieldValues(device: nvmlDevice_t, count: c_int, fields: *mut nvmlFieldValue_t) {
        on_gpu(device, "fields", |world, at| {
            for field in std::slice::from_raw_parts_mut(fields, count as usize) {
                let key = ["power_ns", "thermal_ns", "sync_ns", "board_ns", "idle_ns", "reliability_ns"].get(field.fieldId.wrapping_sub(74) as usize);
                (field.nvmlReturn, field.valueType) = (key.map_or(NOT_SUPPORTED, |_| SUCCESS), 3);
                field.value.ullVal = key.map_or(0.0, |key| world.gpus[at].settings.number(key, 0.0)) as u64;
            }
            Ok(())
        })
    }
    fn nvmlDeviceGetComputeRunningProcesses_v3(device: nvmlDevice_t, count: *mut u32, out: *mut nvmlProcessInfo_t) { processes(device, "", count, out) }
    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: nvmlDevice_t, count: *mut u32, out: *mut nvmlProcessInfo_t) { processes(device, "graphics", count, out) }
    fn nvmlDeviceGetMPSComputeRunningProcesses_v3(device: nvmlDevice_t, count: *mut u32, out: *mut nvmlProcessInfo_t) { processes(device, "mps", count, out) }
    fn nvmlDeviceGetProcessUtilization(device: nvmlDevice_t, out: *mut nvmlProcessUtilizationSample_t, count: *mut u32, since_us: u64) {
        on_gpu(device, "process_util", |world, at| {
            let to_ms = now_ms();
            let from_ms = (since_us as f64 / 1e3).max(to_ms - RING_ENTRIES as f64 * PERIOD_MS);
            let working = world.gpus[at].loads.iter().filter(|load| load.integral("util", from_ms, to_ms) > 0.0);
            let sample = |load: &world::Load| {
                // Over the process's own time, so that the seconds of a test give whole percentages.
                let [smUtil, memUtil] = ["util", "traffic"].map(|key| (load.integral(key, from_ms, to_ms) / (to_ms - from_ms.max(load.from_ms))).round() as u32);
                nvmlProcessUtilizationSample_t { pid: load.pid(), timeStamp: (to_ms * 1e3) as u64, smUtil, memUtil, encUtil: 0, decUtil: 0 }
            };
            let samples: Vec<_> = working.map(sample).collect();
            if samples.is_empty() { Err(NOT_FOUND) } else { put_list(out, count, &samples) }
        })
    }

    fn nvmlEventSetCreate(out: *mut nvmlEventSet_t) { put(out, Box::into_raw(Box::new(0usize)).cast()) }
    fn nvmlEventSetFree(set: nvmlEventSet_t) { drop(Box::from_raw(set.cast::<usize>())); Ok(()) }
    fn nvmlDeviceRegisterEvents(device: nvmlDevice_t, _kinds: u64, set: nvmlEventSet_t) {
        on_gpu(device, "xids", |world, at| {
            world.gpus[at].xids.clear();
            put(set.cast(), at)
        })
    }
    fn nvmlEventSetWait_v2(set: nvmlEventSet_t, out: *mut nvmlEventData_t, _timeout_ms: u32) {
        let at = set.cast::<usize>().read();
        let eventData = world("events").gpus[at].xids.pop_front().ok_or(TIMEOUT)?;
        put(out, nvmlEventData_t { device: handle(at), eventType: 8, eventData, gpuInstanceId: u32::MAX, computeInstanceId: u32::MAX })
    }

    fn nvmlGpmSampleAlloc(out: *mut nvmlGpmSample_t) { put(out, Box::into_raw(Box::<Profile>::default()).cast()) }
    fn nvmlGpmSampleFree(sample: nvmlGpmSample_t) { drop(Box::from_raw(sample.cast::<Profile>())); Ok(()) }
    fn nvmlGpmSampleGet(device: nvmlDevice_t, sample: nvmlGpmSample_t) {
        on_gpu(device, "gpm", |_, gpu| put(sample.cast(), Profile { gpu, at_ms: now_ms() }))
    }
    fn nvmlGpmMigSampleGet(device: nvmlDevice_t, instance: u32, sample: nvmlGpmSample_t) {
        on_gpu(device, "gpm", |world, at| {
            let gpu = world.instances(at).into_iter().find(|&gpu| world.gpus[gpu].settings.number("gi", 0.0) == f64::from(instance));
            put(sample.cast(), Profile { gpu: gpu.ok_or(INVALID_ARGUMENT)?, at_ms: now_ms() })
        })
    }
    fn nvmlGpmMetricsGet(request: *mut nvmlGpmMetricsGet_t) {
        let (request, world) = (&mut *request, world("gpm_metrics"));
        let [first, second] = [request.sample1, request.sample2].map(|sample| &*sample.cast::<Profile>());
        let mean = |key| world.gpus[first.gpu].mean(key, first.at_ms, second.at_ms);
        for metric in &mut request.metrics[..request.numMetrics as usize] {
            // SM activity, occupancy, tensor, DRAM, FP64, FP32 and FP16; PCIe and NVLink in MiB a second.
            metric.value = match metric.metricId {
                2 => mean("sm"),
                3 => mean("sm") / 2.0,
                5 => mean("tensor"),
                10 => mean("traffic"),
                11 => mean("fp64"),
                12 => mean("fp32"),
                13 => mean("fp16"),
                20 => mean("util"),
                21 => mean("util") * 10.0,
                _ => mean("util") * 100.0,
            };
        }
        Ok(())
    }
}
