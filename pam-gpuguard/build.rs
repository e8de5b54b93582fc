#![allow(clippy::print_stdout)]

fn main() {
    // libpam unloads its modules, and Rust's runtime may have left thread destructors behind.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
