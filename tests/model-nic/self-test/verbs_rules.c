// The rules of the verbs, broken between two queue pairs.
#include "fixture.h"

enum { READ_DEPTH = 2, RNR_FOR_EVER = 7 };

static struct ibv_device_attr limits;
// What the device granted to the last queue pair.
static struct ibv_qp_cap granted;

static const struct ibv_send_wr signalled_send = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};

struct pair {
    struct ibv_qp *ours, *theirs;
};

static struct ibv_qp *create(struct ibv_cq *cq, struct ibv_srq *srq, struct ibv_qp_cap cap) {
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = cap, .qp_type = IBV_QPT_RC};
    struct ibv_qp *qp = ibv_create_qp(pd, &wanted);
    granted = wanted.cap;
    return qp;
}

static struct ibv_qp *create_small(int cq_entries, struct ibv_srq *srq) {
    struct ibv_qp_cap cap = {
        .max_send_wr = 8, .max_recv_wr = 8, .max_send_sge = 1, .max_recv_sge = 1, .max_inline_data = 64};
    return create(ibv_create_cq(context, cq_entries, NULL, NULL, 0), srq, cap);
}

static int initialise(struct ibv_qp *qp) {
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = ALL_ACCESS};
    return ibv_modify_qp(qp, &attributes,
                         IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

static int make_ready_to_receive(struct ibv_qp *qp, const struct ibv_qp *peer, int reads) {
    struct ibv_qp_attr attributes = {.qp_state = IBV_QPS_RTR,
                                     .path_mtu = IBV_MTU_1024,
                                     .dest_qp_num = peer->qp_num,
                                     .max_dest_rd_atomic = (uint8_t)reads,
                                     .ah_attr = {.is_global = 1, .port_num = 1}};
    return ibv_modify_qp(qp, &attributes,
                         IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                             IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
}

static int make_ready_to_send(struct ibv_qp *qp, uint8_t reads, uint8_t rnr_retries) {
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_RTS, .max_rd_atomic = reads, .rnr_retry = rnr_retries};
    return ibv_modify_qp(qp, &attributes,
                         IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
                             IBV_QP_MAX_QP_RD_ATOMIC);
}

static void stop(struct ibv_qp *qp) {
    CHECK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE) == 0);
}

static struct pair join(struct ibv_qp *ours, struct ibv_qp *theirs, uint8_t reads, uint8_t rnr_retries) {
    CHECK(!initialise(ours) && !make_ready_to_receive(ours, theirs, READ_DEPTH) &&
          !make_ready_to_send(ours, reads, rnr_retries));
    CHECK(!initialise(theirs) && !make_ready_to_receive(theirs, ours, READ_DEPTH));
    return (struct pair){ours, theirs};
}

static struct pair usual_pair(void) {
    return join(create_small(1000, NULL), create_small(1000, NULL), READ_DEPTH, RNR_FOR_EVER);
}

static int next_event(void) {
    struct ibv_async_event event;
    if (ibv_get_async_event(context, &event)) return -1;
    ibv_ack_async_event(&event);
    return event.event_type;
}

static struct ibv_send_wr rdma(enum ibv_wr_opcode opcode, size_t offset, uint32_t key) {
    return (struct ibv_send_wr){.opcode = opcode,
                                .wr.rdma = {.remote_addr = (uintptr_t)memory + offset, .rkey = key}};
}

static void test_limits(void) {
    struct ibv_cq *cq = ibv_create_cq(context, 1, NULL, NULL, 0);
    BREAKS("beyond_limits", !ibv_create_cq(context, limits.max_cqe + 1, NULL, NULL, 0) && errno == EINVAL);
    BREAKS("beyond_limits",
           !create(cq, NULL, (struct ibv_qp_cap){.max_send_wr = (uint32_t)limits.max_qp_wr + 1}));
    BREAKS("beyond_limits",
           !create(cq, NULL, (struct ibv_qp_cap){.max_recv_sge = (uint32_t)limits.max_sge + 1}));
    BREAKS("beyond_limits", !create(cq, NULL, (struct ibv_qp_cap){.max_inline_data = 1024}));
    BREAKS("bad_registration", !ibv_reg_mr(pd, memory, 0, 0) && errno == EINVAL);
    BREAKS("bad_registration", !ibv_reg_mr(pd, memory, 8, IBV_ACCESS_REMOTE_WRITE) && errno == EINVAL);
    void *unmapped = (void *)8;
    BREAKS("bad_registration", !ibv_reg_mr(pd, unmapped, 8, 0) && errno == EFAULT);
    CHECK(ibv_reg_mr(pd, memory, 8, IBV_ACCESS_RELAXED_ORDERING));

    static struct ibv_gid_entry table[2048];
    CHECK(ibv_query_gid_table(context, table, 2048, 0) == -EINVAL);
    CHECK(ibv_query_gid_table(context, table, 2047, 0) >= limits.phys_port_cnt);
    CHECK(ibv_query_gid_ex(context, limits.phys_port_cnt, 0, table, 0) == 0);
    CHECK(ibv_query_gid_ex(context, 1, 31, table, 0) == ENODATA);
}

static void test_states(void) {
    struct ibv_qp *qp = create_small(1000, NULL);
    BREAKS("wrong_state", post_receive(qp, piece(0, 8)) == EINVAL);
    BREAKS("bad_transition", make_ready_to_receive(qp, qp, 1) == EINVAL);
    BREAKS("bad_transition",
           ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT}, IBV_QP_STATE) == EINVAL);
    CHECK(!initialise(qp) && !post_receive(qp, piece(0, 8)));
    BREAKS("beyond_limits", make_ready_to_receive(qp, qp, limits.max_qp_rd_atom + 1) == EINVAL);
    CHECK(!make_ready_to_receive(qp, qp, 1));
    BREAKS("wrong_state", post_send(qp, signalled_send, piece(0, 8)) == EINVAL);

    // The error state flushes what was posted before it, and what is posted after it, signalled or not.
    stop(qp);
    CHECK(next_status(qp->recv_cq) == IBV_WC_WR_FLUSH_ERR);
    CHECK(!post_send(qp, rdma(IBV_WR_RDMA_WRITE, 0, mr->rkey), piece(0, 8)));
    CHECK(next_status(qp->send_cq) == IBV_WC_WR_FLUSH_ERR);
    CHECK(next_status(qp->send_cq) == -1);
}

static void test_posting(void) {
    struct pair pair = usual_pair();
    struct ibv_send_wr write = rdma(IBV_WR_RDMA_WRITE, 0, mr->rkey);
    BREAKS("too_many_sges", post_send(pair.ours, (struct ibv_send_wr){.num_sge = 2}, piece(0, 8)) == EINVAL);
    BREAKS("bad_opcode",
           post_send(pair.ours, (struct ibv_send_wr){.opcode = IBV_WR_TSO}, piece(0, 8)) == EINVAL);
    struct ibv_send_wr inlined = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE};
    BREAKS("inline_too_long", post_send(pair.ours, inlined, piece(0, granted.max_inline_data + 1)) == ENOMEM);

    // Finished work holds its entry until a later completion has been polled.
    for (uint32_t n = 1; n < granted.max_send_wr; n++) CHECK(!post_send(pair.ours, write, piece(8, 8)));
    write.send_flags = IBV_SEND_SIGNALED;
    CHECK(!post_send(pair.ours, write, piece(8, 8)));
    BREAKS("send_queue_overflow", post_send(pair.ours, write, piece(8, 8)) == ENOMEM);
    CHECK(next_status(pair.ours->send_cq) == IBV_WC_SUCCESS);
    for (uint32_t n = 0; n < granted.max_send_wr; n++) CHECK(!post_send(pair.ours, write, piece(8, 8)));

    for (uint32_t n = 0; n < granted.max_recv_wr; n++) CHECK(!post_receive(pair.theirs, piece(0, 8)));
    BREAKS("receive_queue_overflow", post_receive(pair.theirs, piece(0, 8)) == ENOMEM);
}

// The status of one piece of work on a new connection. Since it fails, what follows it must be flushed.
static int failure_of(struct ibv_send_wr work, struct ibv_sge sge) {
    struct pair pair = usual_pair();
    CHECK(!post_send(pair.ours, work, sge) && !post_send(pair.ours, signalled_send, piece(0, 8)));
    int status = next_status(pair.ours->send_cq);
    CHECK(next_status(pair.ours->send_cq) == IBV_WC_WR_FLUSH_ERR);
    return status;
}

static bool is_refused_locally(uint32_t key, size_t offset) {
    struct ibv_sge sge = {.addr = (uintptr_t)memory + offset, .length = 8, .lkey = key};
    return failure_of(rdma(IBV_WR_RDMA_READ, 0, mr->rkey), sge) == IBV_WC_LOC_PROT_ERR;
}

static bool is_refused_remotely(uint32_t key, size_t offset) {
    return failure_of(rdma(IBV_WR_RDMA_WRITE, offset, key), piece(0, 8)) == IBV_WC_REM_ACCESS_ERR &&
           next_event() == IBV_EVENT_QP_ACCESS_ERR;
}

static void test_keys(void) {
    const struct ibv_mr *foreign = ibv_reg_mr(ibv_alloc_pd(context), memory, 8, ALL_ACCESS);
    const struct ibv_mr *read_only = ibv_reg_mr(pd, memory, 8, IBV_ACCESS_REMOTE_READ);
    struct ibv_mr *gone = ibv_reg_mr(pd, memory, 8, ALL_ACCESS);
    uint32_t stale = gone->lkey;
    CHECK(!ibv_dereg_mr(gone) && ibv_reg_mr(pd, memory, 8, ALL_ACCESS));

    BREAKS("local_key", is_refused_locally(mr->lkey ^ 1, 0));
    BREAKS("local_key", is_refused_locally(stale, 0));
    BREAKS("local_domain", is_refused_locally(foreign->lkey, 0));
    BREAKS("local_access", is_refused_locally(read_only->lkey, 0));
    BREAKS("local_bounds", is_refused_locally(mr->lkey, sizeof memory - 7));
    BREAKS("local_bounds", is_refused_locally(mr->lkey, (size_t)-1));
    BREAKS("remote_key", is_refused_remotely(mr->rkey ^ 1, 0));
    BREAKS("remote_key", is_refused_remotely(stale, 0));
    BREAKS("remote_domain", is_refused_remotely(foreign->rkey, 0));
    BREAKS("remote_access", is_refused_remotely(read_only->rkey, 0));
    BREAKS("remote_bounds", is_refused_remotely(mr->rkey, sizeof memory - 7));
}

static bool fails_both_ends(struct ibv_sge receive, int ours, int theirs) {
    struct pair pair = usual_pair();
    CHECK(!post_receive(pair.theirs, receive) && !post_send(pair.ours, signalled_send, piece(0, 8)));
    return next_status(pair.ours->send_cq) == ours && next_status(pair.theirs->recv_cq) == theirs;
}

static void test_receives(void) {
    BREAKS("receive_too_short", fails_both_ends(piece(0, 7), IBV_WC_REM_INV_REQ_ERR, IBV_WC_LOC_LEN_ERR));
    BREAKS("local_bounds",
           fails_both_ends(piece(sizeof memory - 7, 8), IBV_WC_REM_OP_ERR, IBV_WC_LOC_PROT_ERR));

    struct pair patient = usual_pair(),
                impatient = join(create_small(1000, NULL), create_small(1000, NULL), 1, 6);
    CHECK(!post_send(patient.ours, signalled_send, piece(0, 8)) && next_status(patient.ours->send_cq) == -1);
    CHECK(!post_receive(patient.theirs, piece(8, 8)) && next_status(patient.ours->send_cq) == IBV_WC_SUCCESS);
    CHECK(!post_send(impatient.ours, signalled_send, piece(0, 8)));
    CHECK(next_status(impatient.ours->send_cq) == IBV_WC_RNR_RETRY_EXC_ERR);
}

static int status_of_a_burst_of_reads(uint8_t our_depth) {
    struct pair pair = join(create_small(1000, NULL), create_small(1000, NULL), our_depth, RNR_FOR_EVER);
    struct ibv_sge sge = piece(8, 8);
    struct ibv_send_wr reads[READ_DEPTH + 1], *refused;
    for (int n = 0; n <= READ_DEPTH; n++) {
        reads[n] = rdma(IBV_WR_RDMA_READ, 0, mr->rkey);
        reads[n].sg_list = &sge;
        reads[n].num_sge = 1;
        reads[n].next = n < READ_DEPTH ? &reads[n + 1] : NULL;
    }
    reads[READ_DEPTH].send_flags = IBV_SEND_SIGNALED;
    CHECK(!ibv_post_send(pair.ours, reads, &refused));
    return next_status(pair.ours->send_cq);
}

static void test_read_depth(void) {
    CHECK(status_of_a_burst_of_reads(READ_DEPTH) == IBV_WC_SUCCESS);
    BREAKS("read_depth", status_of_a_burst_of_reads(READ_DEPTH + 1) == IBV_WC_REM_INV_REQ_ERR);
    CHECK(next_event() == IBV_EVENT_QP_REQ_ERR);
}

static void test_overrun(void) {
    struct pair pair = join(create_small(3, NULL), create_small(1000, NULL), 1, RNR_FOR_EVER);
    struct ibv_send_wr write = rdma(IBV_WR_RDMA_WRITE, 0, mr->rkey);
    write.send_flags = IBV_SEND_SIGNALED;
    for (int n = 0; n < pair.ours->send_cq->cqe; n++) CHECK(!post_send(pair.ours, write, piece(8, 8)));
    CHECK(next_event() == -1);
    BREAKS("cq_overrun", !post_send(pair.ours, write, piece(8, 8)) && next_event() == IBV_EVENT_CQ_ERR);
    CHECK(next_event() == IBV_EVENT_QP_FATAL);
}

static void test_shared_receives(void) {
    struct ibv_srq_init_attr wanted = {.attr = {.max_wr = 3, .max_sge = 1}};
    struct ibv_srq *srq = ibv_create_srq(pd, &wanted);
    if (!limits.max_srq) {
        CHECK(!srq && errno == EOPNOTSUPP);
        return;
    }
    struct pair pair = join(create_small(1000, NULL), create_small(1000, srq), 1, RNR_FOR_EVER);
    for (uint32_t n = 0; n < wanted.attr.max_wr; n++) CHECK(!post_receive(pair.theirs, piece(0, 8)));
    BREAKS("receive_queue_overflow", post_receive(pair.theirs, piece(0, 8)) == ENOMEM);
    BREAKS("object_in_use", ibv_destroy_srq(srq) == EBUSY);

    // The receives stay for other queue pairs. A completion goes with its queue pair.
    struct ibv_cq *cq = pair.theirs->recv_cq;
    CHECK(!post_send(pair.ours, signalled_send, piece(8, 8)));
    stop(pair.theirs);
    CHECK(next_event() == IBV_EVENT_QP_LAST_WQE_REACHED);
    CHECK(!ibv_destroy_qp(pair.theirs) && next_status(cq) == -1 && !ibv_destroy_srq(srq));
}

static void test_destruction(void) {
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    struct ibv_cq *cq = ibv_create_cq(context, 8, NULL, channel, 0), *woken;
    struct ibv_qp *qp =
        create(cq, NULL, (struct ibv_qp_cap){.max_send_wr = 1, .max_recv_wr = 1, .max_recv_sge = 1});
    BREAKS("object_in_use", ibv_destroy_cq(cq) == EBUSY);
    BREAKS("object_in_use", ibv_destroy_comp_channel(channel) == EBUSY);
    BREAKS("object_in_use", ibv_dealloc_pd(pd) == EBUSY);

    void *cq_context;
    CHECK(!initialise(qp) && !post_receive(qp, piece(0, 8)) && !ibv_req_notify_cq(cq, 0));
    stop(qp);
    CHECK(!ibv_get_cq_event(channel, &woken, &cq_context) && woken == cq && !ibv_destroy_qp(qp));
    BREAKS("unacknowledged_event", ibv_destroy_cq(cq) == EBUSY);

    struct ibv_context *own = ibv_open_device(context->device);
    BREAKS("leak", ibv_alloc_pd(own) && !ibv_close_device(own));
}

void test_verbs_rules(void) {
    CHECK(!ibv_query_device(context, &limits));
    test_limits();
    test_states();
    test_posting();
    test_keys();
    test_receives();
    test_read_depth();
    test_overrun();
    test_shared_receives();
    test_destruction();
}
