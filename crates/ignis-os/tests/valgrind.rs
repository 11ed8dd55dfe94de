//! Valgrind unmaps the vDSO and hides it from libc, but the kernel still gives its address to whoever asks.
#![cfg(linux)]

use std::io::ErrorKind;
use std::process::Command;

#[test]
fn a_call_that_uses_the_vdso_works_under_valgrind() {
    if std::env::var_os("IS_UNDER_VALGRIND").is_some() {
        return assert!(ignis_os::process::current_processor().is_some());
    }
    let mut valgrind = Command::new("valgrind");
    valgrind.arg("--tool=none").arg(std::env::current_exe().unwrap()).env("IS_UNDER_VALGRIND", "1");
    match valgrind.output() {
        Err(error) if error.kind() == ErrorKind::NotFound => eprintln!("skipped: valgrind is not installed"),
        ran => assert!(ran.as_ref().unwrap().status.success(), "{ran:?}"),
    }
}
