// The data-path verbs. Their time is charged to the target, so they do only what a driver does: take a lock,
// check for room, and copy. Keys and bounds are the NIC's to check, in transport.c.
#include "nic.h"

static bool is_full(const struct work_queue *queue) {
    return queue->posted - queue->retired == queue->depth;
}

// Field by field, or the compiler makes a call of memcpy for what is nearly always one element.
static void copy_sges(struct ibv_sge *to, const struct ibv_sge *from, int count) {
    for (int n = 0; n < count; n++) {
        to[n].addr = from[n].addr;
        to[n].length = from[n].length;
        to[n].lkey = from[n].lkey;
    }
}

static int copy_inline(const struct qp *qp, struct send *send, const struct ibv_send_wr *work) {
    uint32_t length = 0;
    if (work->opcode == IBV_WR_RDMA_READ) return refuse(RULE_bad_opcode, EINVAL);
    for (const struct ibv_sge *sge = work->sg_list; sge < work->sg_list + work->num_sge; sge++) {
        if (sge->length > qp->attributes.cap.max_inline_data - length)
            return refuse(RULE_inline_too_long, ENOMEM);
        memcpy((char *)send->sges + length, (void *)(uintptr_t)sge->addr, sge->length);
        length += sge->length;
    }
    send->inline_length = length;
    return 0;
}

static int add_send(struct qp *qp, const struct ibv_send_wr *work) {
    struct work_queue *queue = &qp->sends;
    if (qp->attributes.qp_state < IBV_QPS_RTS) return refuse(RULE_wrong_state, EINVAL);
    if (work->opcode > IBV_WR_RDMA_READ && work->opcode != IBV_WR_SEND_WITH_INV)
        return refuse(RULE_bad_opcode, EINVAL);
    if (is_full(queue)) return refuse(RULE_send_queue_overflow, ENOMEM);
    if ((uint32_t)work->num_sge > queue->sges_max) return refuse(RULE_too_many_sges, EINVAL);
    struct send *send = entry_at(queue, queue->posted);
    send->id = work->wr_id;
    send->remote_address = work->wr.rdma.remote_addr;
    send->remote_key = work->wr.rdma.rkey;
    send->immediate = work->imm_data;
    send->opcode = (uint8_t)work->opcode;
    send->flags = (uint8_t)work->send_flags;
    send->sge_count = (uint8_t)work->num_sge;
    if (work->send_flags & IBV_SEND_INLINE) {
        int error = copy_inline(qp, send, work);
        if (error) return error;
    } else {
        copy_sges(send->sges, work->sg_list, work->num_sge);
    }
    queue->posted++;
    return 0;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *work, struct ibv_send_wr **refused) {
    struct cq *cq = (struct cq *)qp->send_cq, *locked = lock_cq(cq);
    int error = 0;
    while (work && !(error = add_send((struct qp *)qp, work))) work = work->next;
    if (error) *refused = work;
    cq->has_work = true;
    unlock_cq(locked);
    return error;
}

static int add_receives(struct work_queue *queue, struct ibv_recv_wr *work, struct ibv_recv_wr **refused) {
    for (; work; work = work->next) {
        if (is_full(queue) || (uint32_t)work->num_sge > queue->sges_max) {
            *refused = work;
            return is_full(queue) ? refuse(RULE_receive_queue_overflow, ENOMEM)
                                  : refuse(RULE_too_many_sges, EINVAL);
        }
        struct receive *receive = entry_at(queue, queue->posted++);
        receive->id = work->wr_id;
        receive->sge_count = (uint32_t)work->num_sge;
        copy_sges(receive->sges, work->sg_list, work->num_sge);
    }
    return 0;
}

static int post_recv(struct ibv_qp *verbs, struct ibv_recv_wr *work, struct ibv_recv_wr **refused) {
    struct qp *qp = (struct qp *)verbs;
    struct cq *cq = (struct cq *)verbs->send_cq, *locked = lock_cq(cq);
    int error;
    if (verbs->srq || qp->attributes.qp_state == IBV_QPS_RESET) {
        *refused = work;
        error = refuse(RULE_wrong_state, EINVAL);
    } else {
        error = add_receives(&qp->own_receives, work, refused);
    }
    cq->has_work = true;
    unlock_cq(locked);
    return error;
}

static int post_srq_recv(struct ibv_srq *verbs, struct ibv_recv_wr *work, struct ibv_recv_wr **refused) {
    struct srq *srq = (struct srq *)verbs;
    struct cq *locked = lock_cq(srq->cq), *cq = srq->cq;
    int error = add_receives(&srq->receives, work, refused);
    if (cq) cq->has_work = true;
    unlock_cq(locked);
    return error;
}

static int poll_cq(struct ibv_cq *verbs, int most, struct ibv_wc *into) {
    struct cq *cq = (struct cq *)verbs, *locked = lock_cq(cq);
    if (!cq->count && cq->has_work) run_cq(cq);
    uint32_t count = MIN(cq->count, (uint32_t)most);
    for (uint32_t n = 0; n < count; n++) {
        const struct completion *completion = completion_at(cq, n);
        into[n] = completion->wc;
        completion->queue->retired += completion->retires;
    }
    cq->count -= count;
    // Starting again at the front keeps the model out of the target's cache.
    cq->first = cq->count ? (cq->first + count) % cq->capacity : 0;
    unlock_cq(locked);
    return (int)count;
}

// A completion that is already in the queue raises no event.
static int req_notify_cq(struct ibv_cq *verbs, int solicited_only) {
    if (solicited_only || !verbs->channel) return EOPNOTSUPP;
    struct cq *cq = (struct cq *)verbs, *locked = lock_cq(cq);
    // A NIC would have done this work by now, so a program that does not poll after arming must miss it.
    if (cq->has_work) run_cq(cq);
    cq->is_armed = true;
    unlock_cq(locked);
    return 0;
}

const struct ibv_context_ops data_path = {
    .post_send = post_send,
    .post_recv = post_recv,
    .post_srq_recv = post_srq_recv,
    .poll_cq = poll_cq,
    .req_notify_cq = req_notify_cq,
};
