// What the NIC does with work requests: it checks them, moves their data, and completes or flushes them.
//
// A peer is a host's queue, or another queue pair of this process. There are no packets and no timers: work
// that retries cannot save fails at once.
#include "host.h"

enum { RNR_RETRY_FOR_EVER = 7 };

static void raise_qp_event(struct qp *qp, enum ibv_event_type kind) {
    raise_event(qp->verbs.context, (struct ibv_async_event){.element.qp = &qp->verbs, .event_type = kind},
                &qp->unacknowledged);
}

static bool has_stopped(const struct qp *qp) {
    return qp->attributes.qp_state == IBV_QPS_ERR;
}

void stop_qp(struct qp *qp) {
    if (has_stopped(qp)) return;
    qp->attributes.qp_state = IBV_QPS_ERR;
    ((struct cq *)qp->verbs.send_cq)->has_work = true;
    detach_from_host(qp);
    // hw/mlx5/qp.c and hw/bnxt_re/main.c (bnxt_re_handle_qp_async_event) both pass this on.
    if (qp->verbs.srq) raise_qp_event(qp, IBV_EVENT_QP_LAST_WQE_REACHED);
}

// For an error that no completion reports.
static void stop_with_event(struct qp *qp, enum ibv_event_type kind) {
    if (!has_stopped(qp)) raise_qp_event(qp, kind);
    stop_qp(qp);
}

static void overrun(struct cq *cq, struct qp *qp) {
    if (!cq->has_overrun) {
        violate(RULE_cq_overrun);
        raise_event(cq->verbs.context,
                    (struct ibv_async_event){.element.cq = &cq->verbs, .event_type = IBV_EVENT_CQ_ERR},
                    &cq->unacknowledged);
    }
    cq->has_overrun = true;
    stop_with_event(qp, IBV_EVENT_QP_FATAL);
}

static void complete(struct qp *qp, struct work_queue *queue, uint32_t retires, struct ibv_wc wc) {
    struct cq *cq = (struct cq *)(queue == &qp->sends ? qp->verbs.send_cq : qp->verbs.recv_cq);
    if (cq->has_overrun || cq->count == cq->capacity) {
        overrun(cq, qp);
        return;
    }
    wc.qp_num = qp->verbs.qp_num;
    *completion_at(cq, cq->count++) = (struct completion){wc, queue, retires};
    if (cq->is_armed) {
        cq->is_armed = false;
        events_add(&((struct channel *)cq->verbs.channel)->events,
                   &(struct event){.cq = &cq->verbs, .unacknowledged = &cq->unacknowledged});
    }
}

// Only the id, the status and the queue pair's number mean anything in a failure (ibv_poll_cq(3)).
static struct ibv_wc failure(uint64_t id, int status) {
    return (struct ibv_wc){.wr_id = id, .status = status, .opcode = 0x7f, .byte_len = UINT32_MAX};
}

// The responder.

bool has_receive(struct qp *qp) {
    bool is_empty = qp->receives->started == qp->receives->posted;
    if (is_empty && !qp->is_waiting_for_receive) ((struct cq *)qp->verbs.send_cq)->rnr++;
    qp->is_waiting_for_receive = is_empty;
    return !is_empty;
}

static const struct receive *take_receive(struct qp *qp) {
    return has_receive(qp) ? entry_at(qp->receives, qp->receives->started++) : NULL;
}

// Returns `theirs`, the status for the sender.
static int fail_receive(struct qp *qp, const struct receive *receive, int ours, int theirs) {
    complete(qp, qp->receives, 1, failure(receive->id, ours));
    stop_qp(qp);
    return theirs;
}

int deliver(struct qp *qp, const struct message *message) {
    const struct receive *receive = take_receive(qp);
    if (!receive) return NOT_YET;
    // Only a memory window or a fast registration can be invalidated, and the model has neither.
    if (message->opcode == IBV_WR_SEND_WITH_INV) {
        violate(RULE_remote_key);
        return fail_receive(qp, receive, IBV_WC_LOC_ACCESS_ERR, IBV_WC_REM_ACCESS_ERR);
    }
    bool is_write = message->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    if (!is_write) {
        const struct ibv_pd *pd = qp->verbs.srq ? qp->verbs.srq->pd : qp->verbs.pd;
        struct buffer into;
        clear_buffer(&into);
        for (uint32_t n = 0; n < receive->sge_count && into.length < message->length; n++)
            if (!reach(&into, pd, receive->sges[n], LOCAL, IBV_ACCESS_LOCAL_WRITE))
                return fail_receive(qp, receive, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR);
        if (into.length < message->length) {
            violate(RULE_receive_too_short);
            return fail_receive(qp, receive, IBV_WC_LOC_LEN_ERR, IBV_WC_REM_INV_REQ_ERR);
        }
        copy_buffer(&into, message->payload);
    }
    complete(qp, qp->receives, 1,
             (struct ibv_wc){.wr_id = receive->id,
                             .opcode = is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
                             .byte_len = (uint32_t)message->length,
                             .imm_data = message->immediate,
                             .wc_flags = message->opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM});
    return IBV_WC_SUCCESS;
}

void deliver_first_packet(struct qp *qp) {
    const struct receive *receive = take_receive(qp);
    if (!receive) return;
    qp->is_receiving = true;
    qp->receiving_id = receive->id;
}

static bool expose(struct qp *qp, const struct send *send, uint64_t length, struct buffer *remote) {
    unsigned access = send->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    struct ibv_sge sge = {.addr = send->remote_address, .length = (uint32_t)length, .lkey = send->remote_key};
    if (!(qp->attributes.qp_access_flags & access)) {
        violate(RULE_remote_access);
    } else if (reach(remote, qp->verbs.pd, sge, REMOTE, access)) {
        return true;
    }
    stop_with_event(qp, IBV_EVENT_QP_ACCESS_ERR);
    return false;
}

// The requester.

static bool is_rdma(const struct send *send) {
    return send->opcode == IBV_WR_RDMA_READ || send->opcode == IBV_WR_RDMA_WRITE ||
           send->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
}

static void move_data(const struct send *send, const struct buffer *local, const struct buffer *remote) {
    if (send->opcode == IBV_WR_RDMA_READ) {
        copy_buffer(local, remote);
    } else {
        copy_buffer(remote, local);
    }
}

// A NIC holds back the READs beyond its own depth. It is a fault to have more out than the peer allows.
static bool may_read(const struct qp *qp, uint32_t reads, uint32_t peer_allows) {
    uint32_t outstanding = MIN(reads, qp->attributes.max_rd_atomic);
    if (outstanding && outstanding <= peer_allows) return true;
    violate(RULE_read_depth);
    return false;
}

static int send_to_host(struct qp *qp, const struct send *send, const struct buffer *local, uint32_t reads) {
    if (!is_rdma(send)) return take_response(qp->host, send, local);
    if (send->opcode == IBV_WR_RDMA_READ && !may_read(qp, reads, HOST_READ_DEPTH))
        return IBV_WC_REM_INV_REQ_ERR;
    struct buffer remote;
    clear_buffer(&remote);
    if (!expose_host_memory(qp->host, send, local->length, &remote)) return IBV_WC_REM_ACCESS_ERR;
    move_data(send, local, &remote);
    return IBV_WC_SUCCESS;
}

static int send_to_qp(struct qp *qp, const struct send *send, const struct buffer *local, uint32_t reads) {
    struct qp *peer = find_qp(qp->attributes.dest_qp_num);
    if (peer && peer->attributes.qp_state < IBV_QPS_RTR) return NOT_YET;
    if (!peer || has_stopped(peer) || peer->attributes.dest_qp_num != qp->verbs.qp_num ||
        peer->attributes.rq_psn != qp->attributes.sq_psn)
        return IBV_WC_RETRY_EXC_ERR;
    if (send->opcode == IBV_WR_RDMA_READ && !may_read(qp, reads, peer->attributes.max_dest_rd_atomic)) {
        stop_with_event(peer, IBV_EVENT_QP_REQ_ERR);
        return IBV_WC_REM_INV_REQ_ERR;
    }
    if (is_rdma(send)) {
        struct buffer remote;
        clear_buffer(&remote);
        if (!expose(peer, send, local->length, &remote)) return IBV_WC_REM_ACCESS_ERR;
        move_data(send, local, &remote);
        if (send->opcode != IBV_WR_RDMA_WRITE_WITH_IMM) return IBV_WC_SUCCESS;
    }
    int status = deliver(peer, &(struct message){send->opcode, send->immediate, local->length, local});
    return status == NOT_YET && qp->attributes.rnr_retry != RNR_RETRY_FOR_EVER ? IBV_WC_RNR_RETRY_EXC_ERR
                                                                               : status;
}

static bool gather(const struct qp *qp, struct send *send, struct buffer *local) {
    clear_buffer(local);
    if (send->flags & IBV_SEND_INLINE) {
        append(local, send->sges, send->inline_length);
        return true;
    }
    unsigned access = send->opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
    for (uint32_t n = 0; n < send->sge_count; n++)
        if (!reach(local, qp->verbs.pd, send->sges[n], LOCAL, access)) return false;
    return true;
}

static void finish_send(struct qp *qp, const struct send *send, int status, uint64_t length) {
    qp->sends.started++;
    qp->unsignalled++;
    struct ibv_wc wc = failure(send->id, status);
    if (status == IBV_WC_SUCCESS) {
        if (!(send->flags & IBV_SEND_SIGNALED) && !qp->signals_all) return;
        wc.byte_len = (uint32_t)length;
        wc.opcode = is_rdma(send) ? IBV_WC_RDMA_WRITE : IBV_WC_SEND;
        if (send->opcode == IBV_WR_RDMA_READ) wc.opcode = IBV_WC_RDMA_READ;
    }
    complete(qp, &qp->sends, qp->unsignalled, wc);
    qp->unsignalled = 0;
    if (status != IBV_WC_SUCCESS) stop_qp(qp);
}

static void transmit(struct qp *qp) {
    // All the READs that one run finds count as outstanding together.
    uint32_t reads = 0;
    while (qp->sends.started != qp->sends.posted && !has_stopped(qp)) {
        struct send *send = entry_at(&qp->sends, qp->sends.started);
        struct buffer local;
        int status = IBV_WC_LOC_PROT_ERR;
        reads += send->opcode == IBV_WR_RDMA_READ;
        if (gather(qp, send, &local))
            status = qp->host ? send_to_host(qp, send, &local, reads) : send_to_qp(qp, send, &local, reads);
        if (status == NOT_YET) return;
        finish_send(qp, send, status, local.length);
    }
}

// Of a shared receive queue, only the entry that this queue pair has begun to fill is flushed.
static void flush(struct qp *qp) {
    if (qp->is_receiving && qp->verbs.srq && profile()->drops_flushed_shared_receives) {
        qp->receives->retired++;
        device.dropped_flushes++;
    } else if (qp->is_receiving) {
        complete(qp, qp->receives, 1, failure(qp->receiving_id, IBV_WC_WR_FLUSH_ERR));
    }
    qp->is_receiving = false;
    for (struct work_queue *own = &qp->own_receives; own->started != own->posted;) {
        const struct receive *receive = entry_at(own, own->started++);
        complete(qp, own, 1, failure(receive->id, IBV_WC_WR_FLUSH_ERR));
    }
    while (qp->sends.started != qp->sends.posted)
        finish_send(qp, entry_at(&qp->sends, qp->sends.started), IBV_WC_WR_FLUSH_ERR, 0);
}

void run_qp(struct qp *qp, uint64_t now) {
    transmit(qp);
    if (qp->host) send_commands(qp->host, now);
    if (has_stopped(qp)) flush(qp);
}
