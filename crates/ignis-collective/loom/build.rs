//! Sets `loom` for this crate alone, so that no RUSTFLAGS are needed.

fn main() {
    println!("cargo::rustc-check-cfg=cfg(loom)");
    println!("cargo::rustc-cfg=loom");
}
