//! Names the shared object, and keeps it loaded: its threads outlive a `dlclose`.

use std::env;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=CDYLIB_SONAME");
    // The Makefile gives a versioned name. Cargo makes no file of that name, so programs that link against cargo's own
    // output need the plain one.
    let name = |plain: &str| env::var("CDYLIB_SONAME").unwrap_or_else(|_| plain.into());
    let options = match env::var("CARGO_CFG_TARGET_OS").as_deref() {
        Ok("linux") => format!("-z,nodelete,-soname,{}", name("libignis_nccl.so")),
        // macOS never unloads a library that has thread-local variables.
        Ok("macos") => format!("-install_name,@rpath/{}", name("libignis_nccl.dylib")),
        _ => return,
    };
    println!("cargo::rustc-cdylib-link-arg=-Wl,{options}");
}
