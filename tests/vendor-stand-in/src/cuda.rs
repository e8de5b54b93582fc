//! As `libcuda.so.1`: counts the GPUs whose files the kernel allows, and ignores every mask. It
//! exercises the hardware test's own code, and says nothing about the real driver.

use std::io::ErrorKind::PermissionDenied;

use crate::machine::{self, Gpu};
use crate::{Out, SUCCESS, Status, answer};

const NO_DEVICE: Status = 100;

always!(SUCCESS => cuInit, cuDevicePrimaryCtxRetain, cuCtxSetCurrent, cuMemAlloc_v2);

fn allowed() -> impl Iterator<Item = &'static Gpu> {
    let is_denied = |gpu: &Gpu| {
        std::fs::File::open(format!("/dev/nvidia{}", gpu.minor))
            .is_err_and(|error| error.kind() == PermissionDenied)
    };
    machine::gpus().into_iter().flatten().filter(move |gpu| !is_denied(gpu))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(out: Out<u32>) -> Status {
    answer(out, allowed().count().try_into().ok(), NO_DEVICE)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(out: Out<u32>, ordinal: u32) -> Status {
    answer(out, Some(ordinal), NO_DEVICE)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: u32) -> Status {
    let bytes =
        |gpu: &Gpu| u128::from_str_radix(&gpu.uuid.strip_prefix("GPU-")?.replace('-', ""), 16).ok();
    answer(out, allowed().nth(device as usize).and_then(bytes).map(u128::to_be_bytes), NO_DEVICE)
}
