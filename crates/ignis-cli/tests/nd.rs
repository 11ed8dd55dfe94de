//! `ignis nd`, short of changing this machine's catalog.

mod support;

use support::{ends_with, ignis};

#[test]
#[cfg(not(windows))]
fn it_says_that_it_needs_windows() {
    for arguments in ["nd", "nd install", "nd uninstall --json"] {
        assert!(ends_with(1, &mut ignis(arguments)).errors.contains("only on Windows"));
    }
}

#[test]
#[cfg(windows)]
fn a_file_that_is_no_provider_is_not_installed() {
    let before = support::json(&mut ignis("nd"));
    for file in ["missing.dll", "Cargo.toml"] {
        let errors = ends_with(1, ignis("nd install").arg(file)).errors;
        assert!(errors.contains(&format!("{file}: cannot load it")), "{errors}");
    }
    assert!(before["catalog"].is_array() && support::json(&mut ignis("nd")) == before);
}

#[test]
#[cfg(windows)]
fn info_says_why_a_named_provider_is_of_no_use() {
    let info = support::json(ignis("info").env("IGNIS_ND_PROVIDER", " \"no such.dll\" "));
    let reason = info["rdma"]["networkdirect"]["reason"].as_str().unwrap();
    assert!(
        reason.starts_with("IGNIS_ND_PROVIDER: ") && reason.contains(r"\no such.dll: cannot"),
        "{reason}"
    );
    assert!(info["networkdirect"]["catalog"].is_array());
}
