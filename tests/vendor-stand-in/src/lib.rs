//! Plays NVML and ROCm SMI, so that Slurm's `AutoDetect=nvml` and `AutoDetect=rsmi` find the GPUs
//! that a test describes in `/run/lab/gpus`.
//!
//! Install the one library as `libnvidia-ml.so`, `libnvidia-ml.so.1`, `librocm_smi64.so` and
//! `libcuda.so.1`. It exports only what Slurm's plugins and the hardware test import.
//!
//! Callers keep the vendors' C contracts: a pointer is valid for its type, or for the length that
//! comes with it, and a handle is one that this library gave out.

use std::ffi::c_char;

/// Exports functions that return a fixed status. In the C calling convention the caller cleans up
/// the arguments, so these need not declare any.
macro_rules! always {
    ($status:expr => $($name:ident),+ $(,)?) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> Status {
            $status
        }
    )+};
}

mod cuda;
mod machine;
mod nvml;
mod rsmi;

/// Both vendors return a C enum, with zero for success.
type Status = u32;
const SUCCESS: Status = 0;

/// A caller's result variable, which need not be initialised.
type Out<'a, T> = &'a mut std::mem::MaybeUninit<T>;

/// Stores `value`, or returns `absent` if there is none.
fn answer<T>(out: Out<T>, value: Option<T>, absent: Status) -> Status {
    value.map_or(absent, |value| {
        out.write(value);
        SUCCESS
    })
}

/// Stores `text` as a C string, or returns `too_small` and stores nothing.
///
/// # Safety
/// `buffer` must be valid for writes of `size` bytes.
unsafe fn answer_text(buffer: *mut c_char, size: usize, text: &str, too_small: Status) -> Status {
    if text.len() >= size {
        return too_small;
    }
    // SAFETY: the text and its terminator fit in `size` bytes, as checked above.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr().cast(), text.len());
        buffer.add(text.len()).write(0);
    }
    SUCCESS
}
