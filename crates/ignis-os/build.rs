//! Chooses the back end: `cfg(linux)`, `cfg(posix)`, or Rust's own `cfg(windows)`.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(linux, posix)");
    let is_portable = env::var_os("CARGO_FEATURE_PORTABLE").is_some();
    match env::var("CARGO_CFG_TARGET_OS").unwrap_or_default().as_str() {
        "linux" if !is_portable => println!("cargo::rustc-cfg=linux"),
        "linux" | "macos" => println!("cargo::rustc-cfg=posix"),
        "windows" => {}
        // A `compile_error!` would be followed by an error for each call that the system lacks.
        _ => println!(
            "cargo::error=Ignis runs on Linux, Windows and macOS, and {} is none of them; build for one of those",
            env::var("TARGET").unwrap_or_default()
        ),
    }
}
