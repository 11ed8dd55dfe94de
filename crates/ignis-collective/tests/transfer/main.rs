//! One-sided transfers. The same tests run on every path, as `<path>::<test>`.

mod buffer;
mod claims;
#[cfg(target_os = "linux")]
mod crowds;
mod faults;
mod handles;
#[allow(dead_code, reason = "the collectives' tests use the rest")]
#[path = "../processes/job.rs"]
mod job;
mod lists;
#[cfg(target_os = "linux")]
#[allow(dead_code, reason = "the collectives' tests use the rest")]
#[path = "../processes/namespaces.rs"]
mod namespaces;
#[cfg(target_os = "linux")]
mod networks;
mod notes;
mod peer;
#[cfg(target_os = "linux")]
mod process;
mod refusals;
#[cfg(target_os = "linux")]
#[path = "../processes/relay.rs"]
mod relay;
#[cfg(target_os = "linux")]
#[path = "../processes/seccomp.rs"]
mod seccomp;
mod setup;

macro_rules! tests {
    ($ignored:tt $($(#[$only:meta])? $file:ident::$test:ident,)*) => {$(tests!(@ $ignored $(#[$only])? $file::$test);)*};
    (@ [$(#[$ignored:meta])?] $(#[$only:meta])? $file:ident::$test:ident) => {
        #[test]
        $(#[$ignored])?
        $(#[$only])?
        fn $test() {
            SETUP.run(crate::$file::$test);
        }
    };
}

macro_rules! on_every_path {
    ($($(#[cfg($only:meta)])? $path:ident $(#[$ignored:meta])?: $link:ident, $owner:ident, $user:ident;)*) => {$(
        $(#[cfg($only)])?
        mod $path {
            use crate::buffer::Kind;
            use crate::setup::{Link, Setup};

            pub const SETUP: Setup = Setup { link: Link::$link, owner: Kind::$owner, user: Kind::$user };

            tests! { [$(#[$ignored])?]
                lists::random_lists_match_a_model,
                lists::every_kind_of_memory_is_read_and_written,
                lists::empty_lists_and_regions_copy_nothing,
                lists::a_long_list_is_one_transfer,
                lists::thousands_of_transfers_take_effect_in_order,
                lists::threads_share_two_agents_in_both_directions,
                lists::an_agent_opens_its_own_ticket,
                lists::the_last_of_overlapping_pieces_wins,
                handles::a_transfer_is_waited_for_polled_awaited_or_dropped,
                handles::cancelling_ends_one_transfer_and_no_other,
                handles::closing_fails_what_is_under_way_at_both_ends,
                notes::notes_come_in_order_and_after_their_bytes,
                notes::an_owner_may_leave_as_soon_as_it_has_the_note,
                refusals::bad_tickets_change_nothing,
                refusals::bad_ranges_and_missing_rights_change_nothing,
                claims::bytes_in_use_are_refused_until_they_are_exposed,
                claims::a_claim_stops_only_the_transfers_that_touch_it,
                claims::no_read_is_torn_and_nothing_taken_changes,
                faults::a_killed_owner_fails_only_its_own_transfers,
                faults::killed_initiators_hold_nothing_up,
                faults::a_frozen_owner_holds_up_only_what_needs_it,
                faults::frozen_initiators_cannot_keep_a_region,
                faults::a_remote_region_outlives_a_long_freeze,
                #[cfg(target_os = "linux")]
                process::agents_come_and_go_and_leave_nothing,
            }
        }
    )*};
}

// What joins the agents, the owner's memory, and the initiator's.
on_every_path! {
    kernel: Local, Heap, Heap;
    mapped: Local, Shared, Shared;
    #[cfg(target_os = "linux")]
    ring: Ring, Heap, Heap;
    tcp: Tcp, Heap, Heap;
    encrypted #[cfg_attr(windows, ignore = "slow under Wine")]: Encrypted, Heap, Heap;
    soft #[cfg_attr(windows, ignore = "slow under Wine")]: Soft, Heap, Heap;
    provider #[ignore = "needs the adapter that IGNIS_RDMA_PROVIDER names"]: Provider, Heap, Heap;
    vmm: Local, ShareableGpu, ShareableGpu;
    staged #[cfg_attr(windows, ignore = "slow under Wine")]: Local, Gpu, Gpu;
    host_and_gpu #[cfg_attr(windows, ignore = "slow under Wine")]: Local, Heap, ShareableGpu;
}
