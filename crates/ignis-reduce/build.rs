//! Tells the crate whether it is being optimised, which cargo reveals only to build scripts.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(unoptimised)");
    // The other levels leave the loops scalar, which costs the 16-bit floats about as much as no optimisation does.
    if !matches!(std::env::var("OPT_LEVEL").as_deref(), Ok("2" | "3")) {
        println!("cargo::rustc-cfg=unoptimised");
    }
}
