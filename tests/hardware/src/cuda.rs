//! Just enough of CUDA's driver API to see which GPUs work.

use std::ffi::c_void;

use crate::Result;

type Context = *mut c_void;

/// The UUID of each device on which a context can be made and memory allocated.
pub fn usable_devices() -> Result<Vec<String>> {
    // SAFETY: the signatures are those of cuda.h, and each pointer is to a live local of its type.
    unsafe {
        let library = libloading::Library::new("libcuda.so.1")?;
        macro_rules! call {
            ($name:ident($($argument:expr => $type:ty),*)) => {
                library.get::<unsafe extern "C" fn($($type),*) -> i32>(stringify!($name).as_bytes())?($($argument),*)
            };
        }
        let mut count = 0;
        // Behind a filter that denies every GPU, it is this call that fails.
        if call!(cuInit(0 => u32)) != 0 || call!(cuDeviceGetCount(&mut count => *mut i32)) != 0 {
            return Ok(Vec::new());
        }
        let mut uuids = Vec::new();
        for ordinal in 0..count {
            let (mut device, mut uuid, mut context, mut memory) =
                (0, [0; 16], std::ptr::null_mut(), 0);
            let works = call!(cuDeviceGet(&mut device => *mut i32, ordinal => i32)) == 0
                && call!(cuDeviceGetUuid(&mut uuid => *mut [u8; 16], device => i32)) == 0
                && call!(cuDevicePrimaryCtxRetain(&mut context => *mut Context, device => i32))
                    == 0
                && call!(cuCtxSetCurrent(context => Context)) == 0
                && call!(cuMemAlloc_v2(&mut memory => *mut u64, 1 << 20 => usize)) == 0;
            let hex = format!("{:032x}", u128::from_be_bytes(uuid));
            let text = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
            uuids.push(format!("GPU-{text}{}", if works { "" } else { " (seen, but not usable)" }));
        }
        // The driver has threads of its own, so it must stay loaded.
        std::mem::forget(library);
        Ok(uuids)
    }
}
