//! AMD's ROCm SMI library.

use std::ffi::c_char;

use crate::machine::{self, PciAddress};
use crate::{Out, SUCCESS, Status, answer, answer_text};

const INVALID_ARGS: Status = 1;
const NOT_SUPPORTED: Status = 2;
const INIT_ERROR: Status = 8;
const NOT_FOUND: Status = 10;
const INSUFFICIENT_SIZE: Status = 11;

/// `rsmi_version_t`
#[repr(C)]
struct Version {
    major_minor_patch: [u32; 3],
    build: *const c_char,
}

// Slurm sets clocks for GPU steps, and a refusal would show in the job's stderr.
always!(SUCCESS => rsmi_dev_gpu_clk_freq_set, rsmi_dev_perf_level_set, rsmi_shut_down);
always!(NOT_SUPPORTED => rsmi_dev_power_ave_get);
always!(NOT_FOUND => rsmi_compute_process_info_by_pid_get);

#[unsafe(no_mangle)]
extern "C" fn rsmi_init(_flags: u64) -> Status {
    machine::gpus().map_or(INIT_ERROR, |_| SUCCESS)
}

#[unsafe(no_mangle)]
extern "C" fn rsmi_status_string(status: Status, text: Out<*const c_char>) -> Status {
    text.write(match status {
        INIT_ERROR => c"/run/lab/gpus is missing or malformed".as_ptr(),
        INSUFFICIENT_SIZE => c"a field of /run/lab/gpus is too long".as_ptr(),
        _ => c"the stand-in has no such device or feature".as_ptr(),
    });
    SUCCESS
}

/// Slurm logs an error for a version before 6.
#[unsafe(no_mangle)]
extern "C" fn rsmi_version_get(version: Out<Version>) -> Status {
    version.write(Version { major_minor_patch: [7, 0, 0], build: c"stand-in".as_ptr() });
    SUCCESS
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsmi_version_str_get(_part: u32, buffer: *mut c_char, size: u32) -> Status {
    // SAFETY: the caller's buffer holds `size` bytes.
    unsafe { answer_text(buffer, size as usize, "6.8.5", INSUFFICIENT_SIZE) }
}

#[unsafe(no_mangle)]
extern "C" fn rsmi_num_monitor_devices(count: Out<u32>) -> Status {
    answer(count, machine::gpu_count(), INIT_ERROR)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsmi_dev_name_get(index: u32, buffer: *mut c_char, size: usize) -> Status {
    let Some(gpu) = machine::gpu(index) else { return INVALID_ARGS };
    // SAFETY: the caller's buffer holds `size` bytes.
    unsafe { answer_text(buffer, size, &gpu.model, INSUFFICIENT_SIZE) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn rsmi_dev_brand_get(index: u32, buffer: *mut c_char, size: u32) -> Status {
    // SAFETY: the caller's buffer holds `size` bytes.
    unsafe { rsmi_dev_name_get(index, buffer, size as usize) }
}

#[unsafe(no_mangle)]
extern "C" fn rsmi_dev_drm_render_minor_get(index: u32, minor: Out<u32>) -> Status {
    answer(minor, machine::gpu(index).map(|gpu| gpu.minor), INVALID_ARGS)
}

#[unsafe(no_mangle)]
extern "C" fn rsmi_dev_pci_id_get(index: u32, id: Out<u64>) -> Status {
    let Some(gpu) = machine::gpu(index) else { return INVALID_ARGS };
    let PciAddress { domain, bus, device, function } = gpu.pci;
    id.write((u64::from(domain) << 32) | u64::from((bus << 8) | (device << 3) | function));
    SUCCESS
}

/// The uuid's last 16 hexadecimal digits, so that a uuid in NVIDIA's form serves too.
#[unsafe(no_mangle)]
extern "C" fn rsmi_dev_unique_id_get(index: u32, id: Out<u64>) -> Status {
    let Some(gpu) = machine::gpu(index) else { return INVALID_ARGS };
    let digits = gpu.uuid.chars().filter_map(|digit| digit.to_digit(16));
    id.write(digits.fold(0, |id, digit| (id << 4) | u64::from(digit)));
    SUCCESS
}

/// The lab's machine has one NUMA node, so this binds no GPU to a subset of the cores.
#[unsafe(no_mangle)]
extern "C" fn rsmi_topo_get_numa_node_number(index: u32, node: Out<u32>) -> Status {
    answer(node, machine::gpu(index).map(|_| 0), INVALID_ARGS)
}

/// `rsmi_frequencies_t` changed its layout in ROCm 6. Zeros over the older, shorter one are an
/// empty list in both.
#[unsafe(no_mangle)]
extern "C" fn rsmi_dev_gpu_clk_freq_get(_index: u32, _clock: u32, list: Out<[u64; 33]>) -> Status {
    list.write([0; 33]);
    SUCCESS
}
