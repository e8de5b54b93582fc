//! Softens a fault in slurmstepd that any adopted login can set off, pam_slurm_adopt's too.
//!
//! A thread looks at each adopted process once a second, and reports its end to the profiling
//! interface. Until 24.11.6 and 25.05.1 the step shuts that interface down without waiting for
//! those threads, and a late report calls a null pointer. Starting the interface again covers the
//! rest of the step's life, which under `RunInJob` includes the epilog. No public call does
//! that, and without it a login can crash its job's slurmstepd.

use std::ffi::{c_int, c_void};
use std::ops::RangeInclusive;

const AFFECTED: RangeInclusive<u32> = (23 << 16 | 11 << 8)..=(25 << 16 | 5 << 8);

pub fn let_them_report(slurm_version: u32) {
    // SAFETY: both names are C strings.
    let [fix, start] = [c"join_extern_threads", c"acct_gather_profile_init"]
        .map(|name| unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) });
    if AFFECTED.contains(&slurm_version) && fix.is_null() && !start.is_null() {
        // SAFETY: in each affected release this is `int (void)`, and takes its own lock.
        unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> c_int>(start)() };
    }
}
