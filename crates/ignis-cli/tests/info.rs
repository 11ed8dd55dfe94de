//! `ignis info`.

mod support;

use support::{ends_with, ignis, json};

#[test]
fn it_finds_the_transports_and_the_launcher() {
    let found = json(ignis("info").env("RANK", "1").env("WORLD_SIZE", "4"));
    for transport in ["shm", "tcp", "rdma"] {
        assert_eq!(found["transports"][transport]["available"], true, "{found}");
    }
    assert_eq!(found["job"]["launcher"]["ranks"], 4);
    assert!(found["host"]["processors"].as_u64() > Some(0));
}

#[test]
fn it_says_why_a_setting_is_bad_and_keeps_the_secret() {
    let odd = "pigeon\"\n{";
    let command = || {
        let mut command = ignis("info");
        command.env("IGNIS_TIMEOUT", odd).env("IGNIS_TOKEN", "hunter2");
        command
    };
    let (text, found) = (ends_with(0, &mut command()).out, json(&mut command()));
    assert!(text.contains("cannot use IGNIS_TIMEOUT"), "{text}");
    assert_eq!(found["job"]["settings"]["IGNIS_TIMEOUT"], odd);
    assert!(!format!("{text}{found}").contains("hunter2"));
}
