//! What the fabric interface promises, as scenarios that every provider must pass.

pub mod connections;
pub mod handshakes;
pub mod limits;
pub mod pair;
pub mod receives;
pub mod teardown;
pub mod transfers;
pub mod tuning;
pub mod violations;

use std::net::IpAddr;

use rocewell_engine::allocations::CountingAllocator;
use rocewell_fabric::Fabric;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

pub trait Provider: Fabric {
    /// Whether a peer can invalidate a region's key. If not, trying ends the connection.
    const INVALIDATES: bool;

    /// An address on which one more fabric can be opened.
    fn address() -> IpAddr;
}

/// Declares a test for each scenario. One that is missing here is dead code, which the lints refuse.
macro_rules! run_on {
    ($provider:ty) => {
        suite::run_on! { $provider:
            connections: [
                the_manager_connects_with_private_data,
                the_server_may_answer_before_it_hears_established,
                a_reject_carries_private_data,
                a_port_listens_only_between_listen_and_stop,
                either_side_may_disconnect,
                a_client_may_give_up_before_the_answer,
                a_client_may_refuse_the_reply,
                an_unanswered_request_expires,
                a_shallow_responder_limits_reads,
                many_connections_keep_their_own_traffic,
                a_second_worker_gets_its_own_connection,
            ]
            handshakes: [
                blobs_connect_and_the_result_can_be_destroyed,
                a_retired_incarnation_is_passed_over,
                a_blob_may_not_name_a_third_party,
            ]
            transfers: [
                sends_of_every_length_arrive_whole,
                inline_payloads_are_copied_during_the_call,
                immediate_data_arrives,
                writes_and_reads_move_exactly_their_bytes,
                a_write_with_immediate_data_uses_up_a_receive,
                empty_transfers_check_no_key,
                one_signalled_completion_stands_for_those_before,
                a_send_follows_the_writes_before_it,
                the_smaller_mtu_is_used,
                a_long_exchange_allocates_nothing,
                a_resting_worker_is_woken,
            ]
            receives: [
                a_send_waits_for_a_receive,
                queue_pairs_share_receives,
                a_message_sent_before_attach_is_not_lost,
                poll_stays_within_its_vector,
            ]
            tuning: [
                a_send_stops_waiting_for_a_receive_after_its_retries,
                the_read_depth_is_what_the_peer_is_told,
            ]
            violations: [
                a_wrong_key_is_refused,
                bounds_are_checked,
                access_rights_are_checked,
                another_domain_is_out_of_reach,
                a_dropped_region_is_out_of_reach,
                an_invalidated_key_is_out_of_reach,
                a_local_key_cannot_be_invalidated,
                a_long_message_stays_within_its_receive,
                a_failure_costs_one_connection,
            ]
            teardown: [
                an_unconnected_queue_pair_drains,
                closing_abandons_work,
                closed_queue_pairs_give_back_shared_receives,
                a_vanished_peer_fails_the_queue_pair,
                a_handle_is_reused_cleanly,
                objects_drop_in_any_order,
            ]
            limits: [
                full_queues_refuse_more,
                queue_pairs_are_limited_and_come_back,
                impossible_queue_pairs_are_refused,
                a_malformed_endpoint_is_refused,
                long_private_data_is_refused,
                an_address_that_is_not_ours_is_unavailable,
            ]
        }
    };
    ($provider:ty: $($subject:ident: [$($scenario:ident,)*])*) => {
        $(mod $subject {
            use super::*;
            $(#[test]
            fn $scenario() {
                suite::$subject::$scenario::<$provider>();
            })*
        })*
    };
}
pub(crate) use run_on;
