//! What the soft provider counts. `docs/reference/soft-roce.md` explains each name.

use rocewell_engine::counter_set;

counter_set! {
    pub enum Counter {
        /// RoCE packets sent.
        PacketsSent = "packets_sent",
        /// Messages given to the kernel, each of one or more packets.
        DatagramsSent = "datagrams_sent",
        /// RoCE packets received.
        PacketsReceived = "packets_received",
        /// Messages taken from the kernel, each of one or more packets.
        DatagramsReceived = "datagrams_received",
        /// Packets that arrived on the wrong thread's socket.
        Forwarded = "packets_forwarded",
        /// RoCE packets or TCP segments sent again.
        Retransmitted = "packets_retransmitted",
        /// Connections ended because the host fell silent. For soft, acknowledgements overdue.
        Timeouts = "timeouts",
        /// Negative acknowledgements sent.
        NaksSent = "naks_sent",
        /// Negative acknowledgements received.
        NaksReceived = "naks_received",
        /// Receiver-not-ready answers sent.
        NotReadySent = "not_ready_sent",
        /// Receiver-not-ready answers received.
        NotReadyReceived = "not_ready_received",
        /// Congestion notification packets received.
        CongestionNotices = "congestion_notices",
        /// Congestion notification packets sent, for packets with an ECN mark.
        CongestionNoticesSent = "congestion_notices_sent",
        /// Peers that lose all but the first packet of a batch, and now get single packets.
        SegmentationStopped = "segmentation_stopped",
        /// Queue pairs that ended in an error.
        Failures = "queue_pair_failures",
        /// Sends that the kernel refused.
        SendErrors = "send_errors",
        /// Receives that the kernel failed.
        ReceiveErrors = "receive_errors",
        SocketFull = "dropped_socket_full",
        Malformed = "dropped_malformed",
        Unsupported = "dropped_unsupported",
        BadIcrc = "dropped_bad_icrc",
        UnknownQueuePair = "dropped_unknown_queue_pair",
        WrongSource = "dropped_wrong_source",
        Duplicate = "dropped_duplicate",
        OutOfSequence = "dropped_out_of_sequence",
        TooManyReads = "dropped_too_many_reads",
        UnknownConnection = "dropped_unknown_connection",
        Backlog = "dropped_backlog_full",
    }
}

pub type Counters = rocewell_engine::Counters<Counter>;
