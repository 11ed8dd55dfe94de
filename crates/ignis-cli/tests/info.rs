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

#[test]
fn it_says_why_collectives_use_no_card() {
    let found = json(ignis("info").env("IGNIS_TRANSPORT", "tcp"));
    assert_eq!(found["rdma"]["cards"]["available"], false);
    assert_eq!(found["rdma"]["cards"]["reason"], "IGNIS_TRANSPORT is tcp");
}

#[test]
#[cfg(target_os = "linux")]
#[ignore = "needs the devices of scripts/rdma/two-cards"]
fn every_card_that_is_passed_over_has_its_reason() {
    let reasons = |command: &mut std::process::Command| {
        let found = json(command.env_remove("IGNIS_RDMA_ADDR"));
        [0, 1, 2, 3]
            .map(|index| found["rdma"]["cards"]["adapters"][format!("rxe{index}")]["passed_over"].to_string())
    };
    let found = reasons(ignis("info").env("LOCAL_RANK", "1").env("LOCAL_WORLD_SIZE", "2"));
    for (reason, expected) in found.iter().zip(["other ranks", "null", "no IP address", "port is down"]) {
        assert!(reason.contains(expected), "{found:?}");
    }

    // A file that is no library hides the real one.
    let folder = std::env::temp_dir().join(format!("ignis-no-rdmacm-{}", std::process::id()));
    std::fs::create_dir(&folder).unwrap();
    std::fs::write(folder.join("librdmacm.so.1"), "").unwrap();
    let found = reasons(ignis("info").env("LD_LIBRARY_PATH", &folder));
    std::fs::remove_dir_all(&folder).unwrap();
    assert!(found.iter().all(|it| it.contains("librdmacm") && it.contains("install rdma-core")), "{found:?}");
}
