//! `ignis rdma`.

mod support;

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use ignis::rdma::{Adapter, Provider, QueuePairOptions};
use serde_json::Value;
use support::{ends_with, ignis, json};

const SOFT: &str = "rdma --provider soft --address 127.0.0.1";

#[test]
fn it_lists_adapters_and_says_why_a_provider_has_none() {
    let absent = if cfg!(windows) { "verbs" } else { "networkdirect" };
    for found in [json(&mut ignis("rdma")), json(&mut ignis("info"))["rdma"].take()] {
        let adapters = found["soft"]["adapters"].as_object().unwrap();
        assert!(
            adapters.values().any(|it| it["addresses"][0] == "127.0.0.1" && it["hardware"] == false),
            "{found}"
        );
        assert!(found[absent]["reason"].as_str().unwrap().contains("only on"));
    }
    assert!(ends_with(0, &mut ignis("rdma list")).out.contains("max_inline_bytes"));
    for action in ["list", "latency"] {
        assert!(
            ends_with(1, &mut ignis(&format!("rdma {action} --provider {absent}")))
                .errors
                .contains("only on")
        );
    }
}

#[test]
fn it_is_both_ends_of_every_test() {
    for measure in ["latency", "bandwidth"] {
        let found = json(&mut ignis(&format!("{SOFT} {measure} --bytes 1,100KiB -n 41")));
        let results = found["results"].as_array().unwrap();
        let tests = results.iter().map(|it| format!("{} {}", it["operation"].as_str().unwrap(), it["bytes"]));
        assert!(tests.eq(["send 1", "send 102400", "write 1", "write 102400", "read 1", "read 102400"]));
        assert!(results.iter().all(|it| it["mean_us"].as_f64() > Some(0.0)));
    }
}

#[test]
fn a_server_outlasts_a_client_that_is_not_one() {
    let mut server =
        ignis(&format!("{SOFT} serve --port 0 --tests 3 --json")).stdout(Stdio::piped()).spawn().unwrap();
    let greeting = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let address = serde_json::from_str::<Value>(&greeting).unwrap()["listening"].as_str().unwrap().to_owned();

    let adapter = Adapter::builder().provider(Provider::Soft).address([127, 0, 0, 1].into()).open().unwrap();
    let cq = adapter.create_completion_queue(1).unwrap();
    let qp = adapter.create_queue_pair(&cq, &cq, QueuePairOptions::default()).unwrap();
    let stranger = adapter.create_connector().unwrap().connect(&qp, address.parse().unwrap(), b"hello");
    let client = ignis(&format!("rdma --provider soft bandwidth Write,send -b 5k -n 50 --connect {address}"))
        .output()
        .unwrap();
    if !client.status.success() {
        server.kill().unwrap();
    }
    assert_eq!((server.wait().unwrap().code(), client.status.code()), (Some(1), Some(0)), "{client:?}");
    assert!(stranger.unwrap_err().private_data().ends_with(b"`ignis rdma`"));
    assert_eq!(String::from_utf8_lossy(&client.stdout).matches(" 5120 ").count(), 2);
}

#[test]
fn bad_options_are_refused() {
    for (options, why) in
        [("-b 0", "1 to 256M"), ("-b 1G", "1 to 256M"), ("-n 0", "1..="), ("--provider pigeon", "verbs")]
    {
        assert!(
            ends_with(2, &mut ignis(&format!("rdma latency {options}"))).errors.contains(why),
            "{options}"
        );
    }
    let missing = ends_with(1, &mut ignis("rdma latency --device none-such"));
    assert!(missing.errors.contains("none named \"none-such\""), "{}", missing.errors);
}
