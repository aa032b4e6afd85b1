// A program that breaks each of the model's rules on purpose. It knows the model only by the verbs.
#pragma once

#include <errno.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) check(condition, #condition, __FILE__, __LINE__)
// The condition holds, and since the last such check exactly one violation was counted: this one.
#define BREAKS(rule, condition) (CHECK(condition), CHECK(has_broken(rule)))

enum { ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };

extern struct ibv_context *context;
extern struct ibv_pd *pd;
// All of `memory`, with every right.
extern struct ibv_mr *mr;
extern char memory[8192];

void check(bool holds, const char *condition, const char *file, int line);
bool has_broken(const char *rule);
struct ibv_sge piece(size_t offset, uint32_t length);
int post_send(struct ibv_qp *qp, struct ibv_send_wr work, struct ibv_sge sge);
int post_receive(struct ibv_qp *qp, struct ibv_sge sge);
// The status of the next completion, or -1 if there is none.
int next_status(struct ibv_cq *cq);

void test_verbs_rules(void);
void test_host_rules(void);
