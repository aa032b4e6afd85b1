#include "fixture.h"

#include <fcntl.h>

unsigned long model_nic_violations(const char *rule);

struct ibv_context *context;
struct ibv_pd *pd;
struct ibv_mr *mr;
char memory[8192];

// The rules that have been broken so far, in order.
static const char *broken[128];
static unsigned long broken_count;

void check(bool holds, const char *condition, const char *file, int line) {
    if (holds) return;
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, condition);
    exit(1);
}

bool has_broken(const char *rule) {
    unsigned long expected = 0;
    CHECK(broken_count < sizeof broken / sizeof *broken);
    broken[broken_count++] = rule;
    for (unsigned long n = 0; n < broken_count; n++) expected += !strcmp(broken[n], rule);
    return model_nic_violations(rule) == expected && model_nic_violations(NULL) == broken_count;
}

struct ibv_sge piece(size_t offset, uint32_t length) {
    return (struct ibv_sge){.addr = (uintptr_t)memory + offset, .length = length, .lkey = mr->lkey};
}

int post_send(struct ibv_qp *qp, struct ibv_send_wr work, struct ibv_sge sge) {
    struct ibv_send_wr *refused = NULL;
    work.sg_list = &sge;
    work.num_sge = work.num_sge ? work.num_sge : 1;
    int error = ibv_post_send(qp, &work, &refused);
    CHECK(refused == (error ? &work : NULL));
    return error;
}

int post_receive(struct ibv_qp *qp, struct ibv_sge sge) {
    struct ibv_recv_wr work = {.sg_list = &sge, .num_sge = 1}, *refused;
    return qp->srq ? ibv_post_srq_recv(qp->srq, &work, &refused) : ibv_post_recv(qp, &work, &refused);
}

int next_status(struct ibv_cq *cq) {
    struct ibv_wc wc;
    return ibv_poll_cq(cq, 1, &wc) == 1 ? (int)wc.status : -1;
}

int main(void) {
    struct ibv_context **contexts = rdma_get_devices(NULL);
    context = contexts[0];
    rdma_free_devices(contexts);
    CHECK(fcntl(context->async_fd, F_SETFL, O_NONBLOCK) == 0);
    pd = ibv_alloc_pd(context);
    mr = ibv_reg_mr(pd, memory, sizeof memory, ALL_ACCESS);
    test_verbs_rules();
    test_host_rules();
    CHECK(model_nic_violations(NULL) == broken_count);
    return 0;
}
