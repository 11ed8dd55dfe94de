//! One suite for every provider. `soft` always runs. Ask for another by name, with its address in
//! `IGNIS_RDMA_ADDR`; the run fails if that provider is missing:
//!
//!     cargo test -p ignis-rdma --test conformance -- --ignored verbs::

mod connections;
mod faults;
mod futures;
mod gpu;
mod objects;
mod shared_receives;
mod support;
mod transfers;
mod wakers;

macro_rules! suite {
    ($($file:ident { $($case:ident)* })*) => {
        suite!(@ soft, Soft, cfg(test), $($($file $case)*)*);
        #[cfg(target_os = "linux")]
        suite!(@ verbs, Verbs, ignore = "needs a verbs adapter", $($($file $case)*)*);
        #[cfg(windows)]
        suite!(@ networkdirect, NetworkDirect, ignore = "needs a NetworkDirect provider", $($($file $case)*)*);
    };
    (@ $name:ident, $provider:ident, $attribute:meta, $($file:ident $case:ident)*) => {
        mod $name {$(
            #[test]
            #[$attribute]
            fn $case() {
                crate::$file::$case(ignis_rdma::Provider::$provider);
            }
        )*}
    };
}

// A case that is left out here shows up as dead code.
suite! {
    connections {
        private_data_travels_both_ways_up_to_the_limit
        a_refused_queue_pair_keeps_its_receives_and_may_try_again
        a_port_is_held_only_while_it_listens
        an_unanswered_connect_times_out_or_is_ended_from_another_thread
        a_wait_times_out_without_cancelling_and_wakes_when_asleep
        futures_are_woken
        threads_share_a_completion_queue_across_queue_pairs
        a_disconnect_flushes_both_ends
        a_flush_returns_with_every_buffer
        a_message_that_was_received_succeeds_though_the_receiver_leaves_at_once
    }
    faults {
        a_wrong_token_is_refused
        a_range_outside_the_region_is_refused
        a_missing_right_is_refused
        a_deregistered_region_is_refused
        a_peer_may_write_during_a_local_read_but_not_after_deregistering
        a_send_with_no_receive_fails
        a_short_receive_fails_at_both_ends
        a_full_queue_refuses_and_stays_usable
        a_completion_queue_cannot_overrun
        a_vanished_peer_is_noticed
    }
    futures {
        one_thread_makes_many_connections_at_once
        a_future_is_rejected_or_times_out_as_the_blocking_call_does
        an_accept_times_out_if_the_peer_never_confirms
        the_polling_thread_may_end_an_attempt_between_polls
        dropping_a_future_abandons_its_attempt
    }
    gpu {
        gpu_memory_out_of_reach_is_refused_with_a_reason_and_comes_back
    }
    objects {
        an_adapter_is_listed_and_opens_by_name
        the_stated_limits_can_be_reached_and_not_passed
        a_bad_post_is_refused_with_its_buffers
        shared_pooled_and_half_precision_memory_is_registered_and_comes_back
        a_region_lends_each_byte_once_and_registers_again
        children_work_on_after_their_parents_are_dropped
        closing_ends_everything_and_loses_nothing
    }
    shared_receives {
        each_message_takes_a_shared_receive_and_names_its_queue_pair
        a_message_waits_while_the_shared_queue_is_empty
        a_queue_pair_that_ends_leaves_the_other_receives_posted
        a_queue_pair_that_ends_within_a_message_strands_no_buffer
        every_way_to_end_a_shared_queue_returns_its_buffers
        a_bad_use_of_a_shared_queue_is_refused
    }
    transfers {
        sends_of_every_size_arrive_in_both_directions
        one_end_may_ask_for_crcs
        writes_and_reads_complete_while_the_target_does_nothing
        lists_gather_and_scatter
        parts_of_one_region_are_separate_requests
        a_region_that_peers_can_reach_is_posted_as_spans
        inline_bytes_are_copied_during_the_post
        unsignalled_requests_never_clog_the_queue_and_give_their_buffers_back
        more_reads_than_the_limit_wait_their_turn
        a_fenced_write_waits_for_earlier_reads
        both_ends_may_flood_each_other
        write_with_immediate_works_or_is_refused
        atomics_work_or_are_refused
    }
    wakers {
        a_waker_that_panics_stops_neither_the_adapter_nor_other_wakers
        a_waker_may_call_the_objects_that_woke_it
        a_waker_may_drop_the_objects_that_woke_it
        cloning_a_waker_may_close_the_adapter
    }
}
