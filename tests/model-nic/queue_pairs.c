// Making, changing and destroying reliable-connected queue pairs.
#include "host.h"

// Linux's qp_state_table (drivers/infiniband/core/verbs.c), without alternate paths and SQD.
static const struct transition {
    enum ibv_qp_state from, to;
    int required, optional;
} transitions[] = {
    {IBV_QPS_RESET, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, 0},
    {IBV_QPS_INIT, IBV_QPS_INIT, 0, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
    {IBV_QPS_INIT, IBV_QPS_RTR,
     IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
         IBV_QP_MIN_RNR_TIMER,
     IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX},
    {IBV_QPS_RTR, IBV_QPS_RTS,
     IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC,
     IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_RTS, IBV_QPS_RTS, 0, IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER},
    {IBV_QPS_INIT, IBV_QPS_ERR, 0, 0},
    {IBV_QPS_RTR, IBV_QPS_ERR, 0, 0},
    {IBV_QPS_RTS, IBV_QPS_ERR, 0, 0},
    {IBV_QPS_ERR, IBV_QPS_ERR, 0, 0},
};

uint32_t new_qp_number(void) {
    enum { FIRST = 0x100 };
    static uint32_t count;
    return FIRST + count++ % (NUMBER_MASK - FIRST);
}

struct qp *find_qp(uint32_t number) {
    struct cq *cq;
    struct qp *qp;
    TAILQ_FOREACH (cq, &device.cqs, link) {
        TAILQ_FOREACH (qp, &cq->qps, link) {
            if (qp->verbs.qp_num == number) return qp;
        }
    }
    return NULL;
}

static bool grant(struct ibv_qp_cap *cap, bool has_srq) {
    const struct ibv_device_attr *limits = &profile()->limits;
    if (has_srq) cap->max_recv_wr = cap->max_recv_sge = 0;
    return MAX(cap->max_send_wr, cap->max_recv_wr) <= (uint32_t)limits->max_qp_wr &&
           MAX(cap->max_send_sge, cap->max_recv_sge) <= (uint32_t)limits->max_sge && profile()->size_qp(cap);
}

static void share_lock(struct cq *one, struct cq *other) {
    if (one != other) one->needs_device_lock = other->needs_device_lock = true;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    struct cq *send_cq = (struct cq *)wanted->send_cq, *receive_cq = (struct cq *)wanted->recv_cq;
    struct srq *srq = (struct srq *)wanted->srq;
    struct ibv_qp_cap cap = wanted->cap;
    if (wanted->qp_type != IBV_QPT_RC || !send_cq || !receive_cq || !grant(&cap, srq)) {
        refuse(RULE_beyond_limits, EINVAL);
        return NULL;
    }
    struct qp *qp = create_object(QPS, sizeof *qp);
    qp->verbs = (struct ibv_qp){.context = pd->context,
                                .qp_context = wanted->qp_context,
                                .pd = pd,
                                .send_cq = wanted->send_cq,
                                .recv_cq = wanted->recv_cq,
                                .srq = wanted->srq,
                                .qp_type = IBV_QPT_RC};
    qp->attributes.cap = wanted->cap = cap;
    qp->signals_all = wanted->sq_sig_all;
    size_t payload = MAX(cap.max_send_sge * sizeof(struct ibv_sge), cap.max_inline_data);
    open_work_queue(&qp->sends, cap.max_send_wr, cap.max_send_sge,
                    roundup(sizeof(struct send) + payload, 64));
    open_work_queue(&qp->own_receives, cap.max_recv_wr, cap.max_recv_sge,
                    sizeof(struct receive) + cap.max_recv_sge * sizeof(struct ibv_sge));
    qp->receives = srq ? &srq->receives : &qp->own_receives;
    ((struct pd *)pd)->users++;

    lock_device();
    qp->verbs.qp_num = new_qp_number();
    send_cq->users++;
    receive_cq->users++;
    share_lock(send_cq, receive_cq);
    if (srq) {
        srq->users++;
        if (!srq->cq) srq->cq = receive_cq;
        share_lock(srq->cq, receive_cq);
    }
    TAILQ_INSERT_TAIL(&send_cq->qps, qp, link);
    unlock_device();
    return &qp->verbs;
}

static bool is_transition(enum ibv_qp_state from, enum ibv_qp_state to, int mask) {
    for (const struct transition *each = transitions; each < transitions + COUNT(transitions); each++)
        if (each->from == from && each->to == to)
            return (mask & ~(IBV_QP_STATE | each->optional)) == each->required;
    return false;
}

static bool is_within_limits(const struct ibv_qp_attr *attributes, int mask) {
    const struct ibv_device_attr *limits = &profile()->limits;
    // RoCE has no address but the GID.
    bool has_path = attributes->ah_attr.is_global && attributes->ah_attr.port_num == attributes->port_num &&
                    attributes->path_mtu >= IBV_MTU_256 && attributes->path_mtu <= IBV_MTU_4096;
    return attributes->port_num >= 1 && attributes->port_num <= limits->phys_port_cnt &&
           (has_path || !(mask & IBV_QP_AV)) && attributes->max_rd_atomic <= limits->max_qp_init_rd_atom &&
           attributes->max_dest_rd_atomic <= limits->max_qp_rd_atom;
}

static struct ibv_qp_attr merge(struct ibv_qp_attr merged, const struct ibv_qp_attr *wanted, int mask) {
    if (mask & IBV_QP_STATE) merged.qp_state = wanted->qp_state;
    if (mask & IBV_QP_ACCESS_FLAGS) merged.qp_access_flags = wanted->qp_access_flags;
    if (mask & IBV_QP_PORT) merged.port_num = wanted->port_num;
    if (mask & IBV_QP_AV) merged.ah_attr = wanted->ah_attr;
    if (mask & IBV_QP_PATH_MTU) merged.path_mtu = wanted->path_mtu;
    if (mask & IBV_QP_DEST_QPN) merged.dest_qp_num = wanted->dest_qp_num;
    if (mask & IBV_QP_RQ_PSN) merged.rq_psn = wanted->rq_psn & NUMBER_MASK;
    if (mask & IBV_QP_SQ_PSN) merged.sq_psn = wanted->sq_psn & NUMBER_MASK;
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC) merged.max_dest_rd_atomic = wanted->max_dest_rd_atomic;
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC) merged.max_rd_atomic = wanted->max_rd_atomic;
    if (mask & IBV_QP_MIN_RNR_TIMER) merged.min_rnr_timer = wanted->min_rnr_timer;
    if (mask & IBV_QP_TIMEOUT) merged.timeout = wanted->timeout;
    if (mask & IBV_QP_RETRY_CNT) merged.retry_cnt = wanted->retry_cnt;
    if (mask & IBV_QP_RNR_RETRY) merged.rnr_retry = wanted->rnr_retry;
    return merged;
}

static void find_peer(struct qp *qp) {
    struct qp *peer = find_qp(qp->attributes.dest_qp_num);
    if (peer) {
        share_lock((struct cq *)qp->verbs.send_cq, (struct cq *)peer->verbs.send_cq);
    } else {
        attach_to_host(qp);
    }
}

int modify_qp(struct qp *qp, const struct ibv_qp_attr *wanted, int mask) {
    struct ibv_qp_attr merged = merge(qp->attributes, wanted, mask);
    if (!is_transition(qp->attributes.qp_state, merged.qp_state, mask))
        return refuse(RULE_bad_transition, EINVAL);
    if (!is_within_limits(&merged, mask)) return refuse(RULE_beyond_limits, EINVAL);
    qp->verbs.state = merged.qp_state;
    if (merged.qp_state == IBV_QPS_ERR) stop_qp(qp);
    qp->attributes = merged;
    if (merged.qp_state == IBV_QPS_RTR) find_peer(qp);
    ((struct cq *)qp->verbs.send_cq)->has_work = true;
    return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask) {
    lock_device();
    int error = modify_qp((struct qp *)qp, wanted, mask);
    unlock_device();
    return error;
}

int ibv_query_qp(struct ibv_qp *verbs, struct ibv_qp_attr *attributes, int mask UNUSED,
                 struct ibv_qp_init_attr *initial) {
    const struct qp *qp = (struct qp *)verbs;
    lock_device();
    *attributes = qp->attributes;
    unlock_device();
    *initial = (struct ibv_qp_init_attr){.qp_context = verbs->qp_context,
                                         .send_cq = verbs->send_cq,
                                         .recv_cq = verbs->recv_cq,
                                         .srq = verbs->srq,
                                         .cap = attributes->cap,
                                         .qp_type = IBV_QPT_RC,
                                         .sq_sig_all = qp->signals_all};
    return 0;
}

// As providers/mlx5/cq.c (mlx5_cq_clean) does: the program never learns which shared receives these used.
static void remove_completions(struct cq *cq, uint32_t qp_number) {
    uint32_t kept = 0;
    for (uint32_t n = 0; n < cq->count; n++) {
        const struct completion *completion = completion_at(cq, n);
        if (completion->wc.qp_num == qp_number) {
            completion->queue->retired += completion->retires;
        } else {
            *completion_at(cq, kept++) = *completion;
        }
    }
    cq->count = kept;
}

int ibv_destroy_qp(struct ibv_qp *verbs) {
    struct qp *qp = (struct qp *)verbs;
    struct cq *send_cq = (struct cq *)verbs->send_cq, *receive_cq = (struct cq *)verbs->recv_cq;
    lock_device();
    detach_from_host(qp);
    TAILQ_REMOVE(&send_cq->qps, qp, link);
    send_cq->has_work = true;
    remove_completions(send_cq, verbs->qp_num);
    remove_completions(receive_cq, verbs->qp_num);
    qp->receives->retired += qp->is_receiving;
    events_withdraw(&((struct context *)verbs->context)->events, &qp->unacknowledged);
    unlock_device();
    if (!await_acknowledgements(&qp->unacknowledged)) return errno = EBUSY;

    lock_device();
    send_cq->users--;
    receive_cq->users--;
    if (verbs->srq) ((struct srq *)verbs->srq)->users--;
    unlock_device();
    ((struct pd *)verbs->pd)->users--;
    free(qp->sends.entries);
    free(qp->own_receives.entries);
    free_object(QPS, qp);
    return 0;
}
