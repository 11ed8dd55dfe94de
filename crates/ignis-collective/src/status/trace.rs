//! Recent calls in the JSON trace event format, which Perfetto opens.

use std::io::{self, BufWriter, Write};
use std::time::Duration;

use serde_json::{Value, json};

use super::{CallStatus, RankStatus};

/// Each rank, given with its communicator's id, becomes one process of the trace.
pub fn write_trace(ranks: &[(&str, &RankStatus)], out: impl Write) -> io::Result<()> {
    let start =
        ranks.iter().flat_map(|(_, rank)| &rank.calls).map(|call| call.began).min().unwrap_or_default();
    let mut events = Vec::new();
    for (pid, (communicator, rank)) in (1..).zip(ranks) {
        let name = format!("rank {} of {communicator} ({}, process {})", rank.rank, rank.host, rank.process);
        events.push(json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));
        events.push(json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": pid, "args": {"name": "collectives"}}));
        for (index, call) in rank.calls.iter().enumerate() {
            add_call(&mut events, pid, index, call, start);
        }
    }
    let mut out = BufWriter::new(out);
    let trace = json!({"traceEvents": events, "otherData": {"start_unix_seconds": start.as_secs_f64()}});
    serde_json::to_writer(&mut out, &trace)?;
    out.flush()
}

fn add_call(events: &mut Vec<Value>, pid: usize, index: usize, call: &CallStatus, start: Duration) {
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    let (began, duration) = (micros(call.began - start), micros(call.duration.unwrap_or_default()));
    let state = match call.duration {
        _ if call.running => "running",
        Some(_) => "completed",
        None => "failed",
    };
    let (name, args) = (&call.name, json!({"call": call.sequence, "state": state}));
    if call.sequence.is_some() {
        events.push(json!({"ph": "X", "name": name, "pid": pid, "tid": pid, "ts": began, "dur": duration, "args": args}));
        return;
    }
    // Sends and receives overlap, which only asynchronous events may.
    for (phase, time) in [("b", began), ("e", began + duration)] {
        events.push(json!({
            "ph": phase, "name": name, "cat": "messages", "id2": {"local": format!("{index:#x}")},
            "pid": pid, "tid": pid, "ts": time, "args": args,
        }));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use crate::Communicator;

    #[test]
    fn any_host_name_stays_text_and_messages_are_paired_events() {
        let mut comm = Communicator::local(1).unwrap().remove(0);
        comm.barrier().unwrap();
        let (mut status, mut bytes) = (comm.raw().state.status(true), Vec::new());
        status.host = "\"}]\\\n\u{1b}é".into();
        status.calls.push(super::CallStatus { sequence: None, ..status.calls[0].clone() });
        super::write_trace(&[("id", &status)], &mut bytes).unwrap();
        let trace: Value = serde_json::from_slice(&bytes).unwrap();
        let events = trace["traceEvents"].as_array().unwrap();
        assert!(events[0]["args"]["name"].as_str().unwrap().contains(&status.host));
        assert_eq!(events.iter().map(|event| event["ph"].as_str().unwrap()).collect::<String>(), "MMXbe");

        bytes.clear();
        comm.write_trace(&mut bytes).unwrap();
        assert_eq!(serde_json::from_slice::<Value>(&bytes).unwrap()["traceEvents"][2]["name"], "barrier");
    }
}
