//! `ignis status`: what each rank of the running jobs is doing, and whom it waits for.

#![forbid(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use ignis::raw::{CallStatus, CommunicatorStatus, Findings, RankStatus, inquire, write_trace};
use serde_json::{Value, json};

use crate::Result;

#[derive(clap::Args)]
pub struct Options {
    /// Show only the communicators of these processes. By default, all of this user's on this host.
    #[arg(value_name = "PID")]
    processes: Vec<u32>,
    /// Also write every rank's recent calls to this file, for Perfetto.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// How long a process has to answer.
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = parse_wait)]
    wait: Duration,
    /// Print one JSON object.
    #[arg(long)]
    json: bool,
}

fn parse_wait(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().trim_end_matches(['s', 'S']).trim_end().parse().ok();
    let seconds = seconds.filter(|seconds| (0.01..=60.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or_else(|| "give seconds, from 0.01 to 60".into())
}

pub fn main(options: &Options) -> Result<i32> {
    let findings = inquire(&options.processes, options.trace.is_some(), options.wait)?;
    let is_empty = findings.communicators.is_empty() && findings.unanswered.is_empty();
    if is_empty && !options.processes.is_empty() {
        return Err(
            "no such process of this user's has a communicator of several ranks; leave the id out to see all"
                .into(),
        );
    }
    if let Some(path) = &options.trace {
        let ranks = findings
            .communicators
            .iter()
            .flat_map(|it| it.ranks.iter().flatten().map(|rank| (&*it.id, rank)));
        let ranks: Vec<_> = ranks.collect();
        if ranks.is_empty() {
            return Err(format!("no rank answered, so {} was not written", path.display()).into());
        }
        let written = std::fs::File::create(path).and_then(|file| write_trace(&ranks, file));
        written.map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    let mut out = io::stdout().lock();
    if options.json {
        writeln!(out, "{:#}", to_json(&findings))?;
    } else if is_empty {
        writeln!(out, "This user has no job of several ranks running on this host.")?;
    } else {
        findings.communicators.iter().try_for_each(|communicator| print(&mut out, communicator))?;
        findings
            .unanswered
            .iter()
            .try_for_each(|(process, why)| writeln!(out, "Process {process} {why}."))?;
    }
    Ok(0)
}

/// The ranks that hold up the others: they have not made a call that others wait in, or are waited
/// for while they wait for nobody.
fn awaited(communicator: &CommunicatorStatus) -> BTreeSet<usize> {
    let waiting = || communicator.ranks.iter().flatten().filter(|rank| !rank.waits_for.is_empty());
    let call = waiting().filter(|rank| rank.entered > rank.completed).map(|rank| rank.entered).min();
    let is_shrinking = communicator.ranks.iter().flatten().any(|rank| rank.shrinking);
    let named: BTreeSet<usize> = waiting().flat_map(|rank| &rank.waits_for).copied().collect();
    let holds_up = |number: &usize| match &communicator.ranks[*number] {
        None => named.contains(number),
        Some(rank) if is_shrinking => !rank.shrinking,
        Some(rank) => {
            call.is_some_and(|call| rank.entered < call)
                || named.contains(number) && rank.waits_for.is_empty()
        }
    };
    (0..communicator.ranks.len()).filter(holds_up).collect()
}

fn process_of(communicator: &CommunicatorStatus, rank: usize) -> Option<u32> {
    let mut known = communicator.ranks.iter().flatten().flat_map(|status| &status.processes);
    known.find(|(peer, _)| *peer == rank).map(|(_, process)| *process)
}

fn last_ended(rank: &RankStatus) -> Option<&CallStatus> {
    rank.calls.iter().rfind(|call| !call.running)
}

fn to_json(findings: &Findings) -> Value {
    let call = |call: &CallStatus| json!({"number": call.sequence, "call": call.name, "seconds": call.duration.map(|it| it.as_secs_f64())});
    let communicator = |communicator: &CommunicatorStatus| {
        let rank = |(number, status): (usize, &Option<RankStatus>)| match status {
            None => json!({"rank": number, "answers": false, "process": process_of(communicator, number)}),
            Some(status) => json!({
                "rank": number,
                "answers": true,
                "host": status.host,
                "process": status.process,
                "completed_calls": status.completed,
                "running": status.calls.iter().filter(|it| it.running).map(call).collect::<Vec<_>>(),
                "last": last_ended(status).map(call),
                "waits_for": status.waits_for,
                "links": status.links,
                "error": status.error,
                "shrinking": status.shrinking,
            }),
        };
        let ranks: Vec<_> = communicator.ranks.iter().enumerate().map(rank).collect();
        json!({"id": communicator.id, "size": ranks.len(), "waiting_for": awaited(communicator), "ranks": ranks})
    };
    let unanswered =
        findings.unanswered.iter().map(|(process, why)| json!({"process": process, "reason": why}));
    json!({
        "communicators": findings.communicators.iter().map(communicator).collect::<Vec<_>>(),
        "unanswered": unanswered.collect::<Vec<_>>(),
    })
}

fn print(out: &mut impl Write, communicator: &CommunicatorStatus) -> io::Result<()> {
    let awaited = name_ranks(awaited(communicator));
    let waiting = if awaited.is_empty() { awaited } else { format!(", waiting for {awaited}") };
    writeln!(out, "Communicator {}: {} ranks{waiting}", communicator.id, communicator.ranks.len())?;
    let mut rows = vec![["rank", "host", "process", "sent/received", "doing"].map(String::from)];
    for (number, status) in communicator.ranks.iter().enumerate() {
        let [host, process, links, doing] = match status {
            Some(status) => [status.host.clone(), status.process.to_string(), links(status), doing(status)],
            None => {
                let process = process_of(communicator, number).map_or("?".into(), |it| it.to_string());
                ["?".into(), process, "?".into(), "does not answer".into()]
            }
        };
        // Text from other hosts must not steer the terminal.
        rows.push(
            [number.to_string(), host, process, links, doing].map(|it| it.replace(char::is_control, "?")),
        );
    }
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let [first, second, third, fourth] = [0, 1, 2, 3].map(width);
    for [rank, host, process, links, doing] in &rows {
        writeln!(out, "  {rank:>first$}  {host:second$}  {process:>third$}  {links:fourth$}  {doing}")?;
    }
    writeln!(out)
}

fn name_ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    const SHOWN: usize = 8;
    let names: Vec<_> = ranks.into_iter().map(|rank| format!("rank {rank}")).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => names.join(", "),
        more => format!("{} and {more} more", names[..SHOWN].join(", ")),
    }
}

fn doing(status: &RankStatus) -> String {
    let name = |call: &CallStatus| match call.sequence {
        Some(number) => format!("call {number}, {}", call.name),
        None => call.name.clone(),
    };
    let running: Vec<_> = status.calls.iter().filter(|call| call.running).collect();
    match (&status.error, running.first(), last_ended(status)) {
        (Some(error), ..) if status.shrinking => format!("shrinking, after: {error}"),
        (Some(error), ..) => format!("failed: {error}"),
        _ if status.shrinking => "shrinking".into(),
        (_, Some(oldest), _) => {
            let mut text =
                format!("{}, for {:.3} s", name(oldest), oldest.duration.unwrap_or_default().as_secs_f64());
            if running.len() > 1 {
                text += &format!(", and {} more", running.len() - 1);
            }
            if !status.waits_for.is_empty() {
                text += &format!("; waits for {}", name_ranks(status.waits_for.iter().copied()));
            }
            text
        }
        (_, None, Some(last)) => format!("in no call; its last was {}", name(last)),
        (_, None, None) => "has made no call".into(),
    }
}

fn links(status: &RankStatus) -> String {
    let mut totals: BTreeMap<&str, [u64; 2]> = BTreeMap::new();
    for link in &status.links {
        let [sent, received] = totals.entry(&link.kind).or_default();
        (*sent, *received) = (sent.saturating_add(link.sent), received.saturating_add(link.received));
    }
    let total = |(kind, bytes): (&str, [u64; 2])| format!("{kind} {}", bytes.map(in_units).join("/"));
    if totals.is_empty() { "-".into() } else { totals.into_iter().map(total).collect::<Vec<_>>().join(", ") }
}

fn in_units(bytes: u64) -> String {
    match bytes.checked_ilog(1024).unwrap_or(0) {
        0 => format!("{bytes} B"),
        power => format!(
            "{:.1} {}iB",
            bytes as f64 / 1024f64.powi(power as i32),
            b"KMGTPE"[power as usize - 1] as char
        ),
    }
}
