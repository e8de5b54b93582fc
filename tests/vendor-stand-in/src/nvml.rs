//! NVIDIA's management library.

use std::ffi::{c_char, c_ulong};

use crate::machine::{self, Gpu, Mig, PciAddress};
use crate::{Out, SUCCESS, Status, answer, answer_text};

const INVALID_ARGUMENT: Status = 2;
const NOT_SUPPORTED: Status = 3;
const NOT_FOUND: Status = 6;
const INSUFFICIENT_SIZE: Status = 7;
const DRIVER_NOT_LOADED: Status = 9;

/// Slurm names a MIG device by its own uuid from driver 470.42.01 on.
const DRIVER_VERSION: &str = "550.90.07";
const CLOCK_MHZ: u32 = 1000;

/// `nvmlDevice_t`, an opaque pointer to C. It holds the GPU's index plus one in its low half, and
/// for a MIG device that device's index plus one in its high half.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Handle(u64);

impl Handle {
    fn gpu(self) -> Option<&'static Gpu> {
        machine::gpu((self.0 as u32).checked_sub(1)?)
    }

    fn mig(self) -> Option<&'static Mig> {
        self.gpu()?.migs.get(((self.0 >> 32) as usize).checked_sub(1)?)
    }
}

/// `nvmlPciInfo_t`
#[derive(Default)]
#[repr(C)]
struct PciInfo {
    legacy_bus_id: [u8; 16],
    domain: u32,
    bus: u32,
    device: u32,
    product_ids: [u32; 2],
    bus_id: [u8; 32],
}

/// `nvmlDeviceAttributes_t`
#[repr(C)]
struct Attributes {
    engine_counts: [u32; 6],
    gpu_instance_slices: u32,
    compute_instance_slices: u32,
    megabytes: u64,
}

// Slurm sets clocks for GPU steps, and a refusal would show in the job's stderr.
always!(SUCCESS => nvmlDeviceSetApplicationsClocks, nvmlDeviceResetApplicationsClocks, nvmlShutdown);
always!(NOT_SUPPORTED => nvmlDeviceGetNvLinkState, nvmlDeviceGetNvLinkRemotePciInfo_v2);
always!(NOT_FOUND => nvmlDeviceGetProcessUtilization);

#[unsafe(no_mangle)]
extern "C" fn nvmlInit_v2() -> Status {
    machine::gpus().map_or(DRIVER_NOT_LOADED, |_| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(status: Status) -> *const c_char {
    match status {
        DRIVER_NOT_LOADED => c"/run/lab/gpus is missing or malformed".as_ptr(),
        INSUFFICIENT_SIZE => c"a field of /run/lab/gpus is too long".as_ptr(),
        _ => c"the stand-in has no such device or feature".as_ptr(),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetDriverVersion(buffer: *mut c_char, size: u32) -> Status {
    // SAFETY: the caller's buffer holds `size` bytes.
    unsafe { answer_text(buffer, size as usize, DRIVER_VERSION, INSUFFICIENT_SIZE) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlSystemGetNVMLVersion(buffer: *mut c_char, size: u32) -> Status {
    // SAFETY: the caller's buffer holds `size` bytes.
    unsafe {
        answer_text(buffer, size as usize, &format!("12.{DRIVER_VERSION}"), INSUFFICIENT_SIZE)
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetCount_v2(count: Out<u32>) -> Status {
    answer(count, machine::gpu_count(), DRIVER_NOT_LOADED)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetHandleByIndex_v2(index: u32, handle: Out<Handle>) -> Status {
    answer(handle, machine::gpu(index).map(|_| Handle(u64::from(index) + 1)), INVALID_ARGUMENT)
}

/// A MIG device has its GPU's name, so every Slurm release takes the profile from the attributes.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetName(handle: Handle, buffer: *mut c_char, size: u32) -> Status {
    let Some(gpu) = handle.gpu() else { return INVALID_ARGUMENT };
    // SAFETY: the caller's buffer holds `size` bytes.
    unsafe { answer_text(buffer, size as usize, &gpu.model, INSUFFICIENT_SIZE) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetUUID(handle: Handle, buffer: *mut c_char, size: u32) -> Status {
    let Some(gpu) = handle.gpu() else { return INVALID_ARGUMENT };
    let uuid = handle.mig().map_or(&gpu.uuid, |mig| &mig.uuid);
    // SAFETY: the caller's buffer holds `size` bytes.
    unsafe { answer_text(buffer, size as usize, uuid, INSUFFICIENT_SIZE) }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMinorNumber(handle: Handle, minor: Out<u32>) -> Status {
    answer(minor, handle.gpu().map(|gpu| gpu.minor), INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetPciInfo_v3(handle: Handle, out: Out<PciInfo>) -> Status {
    let Some(gpu) = handle.gpu() else { return INVALID_ARGUMENT };
    let PciAddress { domain, bus, device, function } = gpu.pci;
    let id = format!("{domain:08X}:{bus:02X}:{device:02X}.{function:X}");
    let info = out.write(PciInfo { domain, bus, device, ..PciInfo::default() });
    info.bus_id[..id.len()].copy_from_slice(id.as_bytes());
    SUCCESS
}

/// Every CPU that exists and no more: Slurm rejects an empty set, and 22.05 drops a GPU whose set
/// goes past the real CPUs. Under `config_overrides` the full set maps to all configured cores.
#[unsafe(no_mangle)]
unsafe extern "C" fn nvmlDeviceGetCpuAffinity(_: Handle, words: u32, set: *mut c_ulong) -> Status {
    const BITS: usize = c_ulong::BITS as usize;
    let cpus = machine::cpu_count();
    for word in 0..words as usize {
        let mask = (0..cpus.saturating_sub(word * BITS).min(BITS)).map(|bit| 1 << bit).sum();
        // SAFETY: the caller's set holds `words` words.
        unsafe { set.add(word).write(mask) };
    }
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigMode(handle: Handle, current: Out<u32>, pending: Out<u32>) -> Status {
    let mode = handle.gpu().map(|gpu| u32::from(!gpu.migs.is_empty()));
    answer(current, mode, INVALID_ARGUMENT);
    answer(pending, mode, INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMaxMigDeviceCount(handle: Handle, count: Out<u32>) -> Status {
    answer(count, handle.gpu().map(|gpu| gpu.migs.len() as u32), INVALID_ARGUMENT)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetMigDeviceHandleByIndex(
    gpu: Handle,
    index: u32,
    out: Out<Handle>,
) -> Status {
    let handle = Handle(gpu.0 | ((u64::from(index) + 1) << 32));
    answer(out, handle.mig().map(|_| handle), NOT_FOUND)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGpuInstanceId(handle: Handle, id: Out<u32>) -> Status {
    answer(id, handle.mig().map(|mig| mig.gpu_instance), NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeInstanceId(handle: Handle, id: Out<u32>) -> Status {
    answer(id, handle.mig().map(|mig| mig.compute_instance), NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetAttributes_v2(handle: Handle, out: Out<Attributes>) -> Status {
    let attributes = handle.mig().map(|mig| Attributes {
        engine_counts: [0; 6],
        gpu_instance_slices: mig.slices,
        compute_instance_slices: mig.slices,
        megabytes: u64::from(mig.gigabytes) * 1024,
    });
    answer(out, attributes, NOT_SUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetSupportedMemoryClocks(
    _: Handle,
    count: &mut u32,
    first: Option<Out<u32>>,
) -> Status {
    let room = std::mem::replace(count, 1);
    match first {
        Some(first) if room > 0 => {
            first.write(CLOCK_MHZ);
            SUCCESS
        }
        _ => INSUFFICIENT_SIZE,
    }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetSupportedGraphicsClocks(
    handle: Handle,
    _memory_mhz: u32,
    count: &mut u32,
    first: Option<Out<u32>>,
) -> Status {
    nvmlDeviceGetSupportedMemoryClocks(handle, count, first)
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetApplicationsClock(_: Handle, _clock: u32, mhz: Out<u32>) -> Status {
    mhz.write(CLOCK_MHZ);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetComputeRunningProcesses_v3(_: Handle, count: Out<u32>) -> Status {
    count.write(0);
    SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn nvmlDeviceGetGraphicsRunningProcesses_v3(handle: Handle, count: Out<u32>) -> Status {
    nvmlDeviceGetComputeRunningProcesses_v3(handle, count)
}
