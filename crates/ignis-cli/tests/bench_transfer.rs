//! `ignis bench transfer`.

mod support;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};

use ignis::transfer::{Access, Piece};
use serde_json::Value;
use support::{Ran, ends_with, ignis, json};

fn column(report: &Value, field: &str) -> Vec<Value> {
    report["results"].as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

/// `--serve`, and its ticket. It is killed if the test fails.
struct Owner(Child, String);

impl Owner {
    fn start() -> Self {
        let mut command = ignis("bench transfer --serve -e 4K --transport tcp");
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let ticket = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        Self(child, ticket)
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn the_table_has_a_row_for_each_size_that_can_be_cut_into_the_pieces() {
    // The two ends use loopback, whatever is set.
    let mut command = ignis("bench transfer -e 1.5k --pieces 1,100 --rounds 2 --direction Write");
    let ran = ends_with(0, command.env("IGNIS_INTERFACE", "=none-such"));
    let rows = ran.out.lines().filter(|line| !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|line| line.split_whitespace().collect()).collect();
    let cases: Vec<_> = rows.iter().map(|row| row[1..4].join(" ")).collect();
    assert_eq!(cases, ["8 1 8", "64 1 64", "512 1 512", "1536 1 1536", "500 100 5", "1500 100 15"]);
    assert!(rows.iter().all(|row| row[0] == "write" && row[5].parse::<f64>().unwrap() > 0.0), "{ran:?}");
    assert!(ran.out.ends_with("# 0 wrong bytes\n") && ran.errors.is_empty(), "{ran:?}");
}

#[test]
fn each_path_is_named_and_right() {
    for (options, path) in [("--memory shared", "mapped"), ("--transport tcp", "tcp")] {
        let report =
            json(&mut ignis(&format!("bench transfer -b 0 -e 2M -f 1e7 -p 1,1k --rounds 1 {options}")));
        assert_eq!(column(&report, "direction"), [["read"; 4], ["write"; 4]].concat());
        assert_eq!(column(&report, "bytes"), [0, 1, 2 << 20, 2 << 20].repeat(2));
        assert!(report["path"] == path && column(&report, "path")[2] == path, "{report}");
        assert_eq!(report["errors"], 0);
    }
}

#[test]
fn an_owner_serves_until_a_run_has_finished() {
    let mut owner = Owner::start();
    let ran = ends_with(1, ignis("bench transfer -e 8K --ticket").arg(&owner.1));
    assert!(ran.errors.contains("serves sizes up to 4096"), "{ran:?}");

    let mut command = ignis("bench transfer -e 4K --rounds 1 --ticket -");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    writeln!(child.stdin.take().unwrap(), " {} ", owner.1.to_uppercase()).unwrap();
    let ran = Ran::from(child.wait_with_output().unwrap());
    assert!(ran.code == Some(0) && ran.out.contains("over tcp"), "{ran:?}");
    assert!(owner.0.wait().unwrap().success());
}

#[test]
fn a_wrong_byte_fails_the_run() {
    let owner = Owner::start();
    let byte = |at| u8::from_str_radix(&owner.1[at..at + 2], 16).unwrap();
    let ticket: Vec<u8> = (0..owner.1.len()).step_by(2).map(byte).collect();
    let agent = ignis::Communicator::builder().interface("127.0.0.1").agent("").unwrap();
    let (zero, remote) = (agent.register(vec![0u8], Access::Local).unwrap(), agent.open(&ticket).unwrap());
    agent.write(&zero, &remote, Some(&[Piece::new(0, 4095, 1)]), None).unwrap().wait().unwrap();

    let ran = ends_with(1, ignis("bench transfer -b 4K -e 4K -p 16 --rounds 2 --ticket").arg(&owner.1));
    assert!(ran.out.ends_with("# 3 wrong bytes\n"), "{ran:?}");
}

#[test]
fn bad_options_are_explained() {
    for (options, code, words) in [
        ("transfer --pieces 0", 2, "from 1 to 1048576"),
        ("transfer -e 1K --pieces 2K", 1, "raise --max-bytes"),
        ("transfer -b 2K -e 1K", 1, "above --max-bytes"),
        ("transfer -e 8 --ticket nonsense", 1, "--serve"),
        ("transfer -e 8 --ticket abcd", 1, "not a ticket"),
        ("transfer --serve --ticket abcd", 2, "cannot be used with"),
        ("Transfers", 2, "begin with `ignis bench transfer`"),
    ] {
        let ran = ends_with(code, &mut ignis(&format!("bench {options}")));
        assert!(ran.errors.contains(words), "{options}: {ran:?}");
    }
}
