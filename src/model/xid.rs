//! The driver's error codes in plain words.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Hardware,
    Program,
    Unclear,
}

pub fn explain(code: Option<u64>) -> (Cause, &'static str) {
    match code {
        Some(13) => (Cause::Program, "a kernel faulted, often by an index out of bounds"),
        Some(31) => (Cause::Program, "a kernel used an illegal memory address"),
        Some(43) => (Cause::Program, "the GPU stopped a program that had faulted"),
        Some(45) => (Cause::Unclear, "a program's work was aborted, as when it is killed"),
        Some(48) => (Cause::Hardware, "GPU memory had an uncorrectable error"),
        Some(63) => (Cause::Unclear, "a faulty piece of GPU memory was taken out of use"),
        Some(64) => (Cause::Unclear, "a faulty piece of GPU memory could not be taken out of use"),
        Some(74) => (Cause::Unclear, "an NVLink connection had an error"),
        Some(79) => (Cause::Hardware, "the GPU lost its connection to the node"),
        Some(92) => (Cause::Unclear, "GPU memory has many corrected errors"),
        Some(94) => (Cause::Hardware, "a GPU memory error stopped one program"),
        Some(95) => (Cause::Hardware, "a GPU memory error affected all programs"),
        Some(119 | 120) => (Cause::Unclear, "the GPU's firmware failed or stopped answering"),
        _ => (Cause::Unclear, "the driver reported an error; see NVIDIA's XID catalog"),
    }
}
