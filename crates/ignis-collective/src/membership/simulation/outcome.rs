//! What must hold at the end of every run.

use super::fault::{Fault, Paths, Ranks};
use super::rank::Phase;
use super::world::World;
use crate::membership::message::Decision;

pub fn members(decision: &Decision) -> Ranks {
    decision.members.iter().map(|member| member.0).collect()
}

fn decision_of(world: &World, rank: usize) -> Option<&Decision> {
    if let Phase::Done(Ok(decision)) = &world.ranks[rank].phase { Some(decision) } else { None }
}

/// The group that has gone on, even if all of its ranks have died since.
pub fn survivors(world: &World) -> Option<Ranks> {
    let mut decisions: Vec<_> = (0..world.ranks.len()).filter_map(|rank| decision_of(world, rank)).collect();
    decisions.dedup();
    assert!(decisions.len() <= 1, "two groups go on");
    let group = members(decisions.first()?);
    let completed = group.iter().map(|&rank| world.ranks[rank].recorder.completed()).min();
    assert_eq!(Some(decisions[0].completed), completed, "the count of completed calls is wrong");
    Some(group)
}

pub fn check_outcomes(world: &World) {
    let (size, group) = (world.ranks.len(), survivors(world));
    let (killed, alive): (Ranks, Ranks) = (0..size).partition(|&rank| world.hosts[rank].killed);
    let running: Ranks =
        alive.iter().copied().filter(|&rank| world.hosts[rank].frozen_since.is_none()).collect();
    // A fault that is soon over fails nobody, and nor does one on a path that is not in use.
    let all_idle = running.iter().all(|&rank| matches!(world.ranks[rank].phase, Phase::Idle));
    let is_partition = |Paths(one, other): &Paths| one.len() + other.len() == size;
    let is_cut = |fault: &Fault| matches!(fault, Fault::BlackHole(paths, None) if is_partition(paths));
    if running.is_empty() || all_idle && running.len() == size && !world.struck.iter().any(is_cut) {
        return;
    }
    for &rank in &running {
        assert!(matches!(world.ranks[rank].phase, Phase::Done(_)), "rank {rank} hangs");
    }

    let only_kills = world.struck.iter().all(|fault| matches!(fault, Fault::Kill(_)));
    let leave_evidence = killed.iter().all(|&rank| !world.hosts[rank].is_behind_nat);
    let must_go_on = match &world.struck[..] {
        _ if only_kills && (leave_evidence || 2 * running.len() > size) => running,
        [Fault::Freeze(_, None)] if size > 2 => running,
        [Fault::Freeze(_, Some(_))] if size > 2 => return assert!(group.is_some(), "no group goes on"),
        [Fault::BlackHole(paths @ Paths(one, other), length)]
            if is_partition(paths) && one.len() != other.len() =>
        {
            if length.is_some() {
                return assert!(group.is_some(), "neither side goes on");
            }
            if one.len() > other.len() { one.clone() } else { other.clone() }
        }
        _ => return,
    };
    for rank in must_go_on {
        assert!(decision_of(world, rank).is_some(), "rank {rank} should go on");
    }
}
