//! Stamps the plugin for one Slurm release, since Slurm loads no plugin with another's stamp.

#![allow(clippy::print_stdout)]

const VARIABLE: &str = "GPUGUARD_SLURM_RELEASE";

fn main() -> Result<(), String> {
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    // Slurm unloads plugins, and a thread of ours may still be running then.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    // Without a release the crate can be checked and built, but no Slurm will load it.
    let release = std::env::var(VARIABLE).unwrap_or_else(|_| "0.0".into());
    let mut numbers = release.split('.').map(str::parse::<u8>);
    let (Some(Ok(year)), Some(Ok(month))) = (numbers.next(), numbers.next()) else {
        return Err(format!("{VARIABLE} is {release}, but must be a release such as 24.11"));
    };
    println!(
        "cargo::rustc-env=GPUGUARD_SLURM_VERSION={}",
        u32::from(year) << 16 | u32::from(month) << 8
    );
    Ok(())
}
