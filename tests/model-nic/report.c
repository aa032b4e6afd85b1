// Counts objects and violations, and writes the report.
#include "nic.h"

#define RULE_NAME(name) #name,
static const char *const rule_names[] = {RULES(RULE_NAME)};
static const char *const kind_names[KIND_COUNT] = {"contexts", "pds", "mrs",         "channels", "cqs",
                                                   "srqs",     "qps", "cm_channels", "cm_ids"};
static const char *const state_names[] = {"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR"};

static atomic_ulong violations[RULE_COUNT];

void violate(enum rule rule) {
    if (violations[rule]++ == 0) fprintf(stderr, "model-nic: violation: %s\n", rule_names[rule]);
}

int refuse(enum rule rule, int error) {
    violate(rule);
    return errno = error;
}

void *allocate(size_t bytes) {
    // Processors fetch lines in pairs.
    enum { ALIGNMENT = 128 };
    size_t rounded = roundup(MAX(bytes, 1), ALIGNMENT);
    void *memory = aligned_alloc(ALIGNMENT, rounded);
    if (!memory) abort();
    return memset(memory, 0, rounded);
}

void *create_object(enum kind kind, size_t bytes) {
    device.live[kind]++;
    return allocate(bytes);
}

void free_object(enum kind kind, void *object) {
    device.live[kind]--;
    free(object);
}

static const char *boolean(bool value) {
    return value ? "true" : "false";
}

static void write_counts(FILE *out) {
    fputs("\"live\": {", out);
    for (int kind = 0; kind < KIND_COUNT; kind++)
        fprintf(out, "%s\"%s\": %lu", kind ? ", " : "", kind_names[kind], atomic_load(&device.live[kind]));
    fputs("}, \"violations\": {", out);
    for (int rule = 0, written = 0; rule < RULE_COUNT; rule++)
        if (violations[rule])
            fprintf(out, "%s\"%s\": %lu", written++ ? ", " : "", rule_names[rule],
                    atomic_load(&violations[rule]));
    fprintf(out, "}, \"dropped_flushes\": %lu", atomic_load(&device.dropped_flushes));
}

static void write_mrs(FILE *out) {
    fputs("\"mrs\": [", out);
    size_t cursor = 0, written = 0;
    for (const struct mr *mr; (mr = next_mr(&cursor));) {
        bool is_relaxed = mr->access & IBV_ACCESS_RELAXED_ORDERING;
        fprintf(out, "%s{\"length\": %zu, \"access\": %u, \"relaxed_ordering\": %s, \"placed\": %s}",
                written++ ? ", " : "", mr->verbs.length, mr->access, boolean(is_relaxed),
                boolean(mr->is_placed));
    }
    fputs("]", out);
}

static void write_queues(FILE *out) {
    unsigned long posted = 0, rnr = 0, written = 0;
    const struct srq *srq;
    const struct cq *cq;
    const struct qp *qp;
    TAILQ_FOREACH (srq, &device.srqs, link) posted += srq->receives.posted - srq->receives.started;
    fputs("\"qps\": [", out);
    TAILQ_FOREACH (cq, &device.cqs, link) {
        rnr += cq->rnr;
        TAILQ_FOREACH (qp, &cq->qps, link) {
            uint32_t own = qp->own_receives.posted - qp->own_receives.started;
            posted += own;
            fprintf(out,
                    "%s{\"number\": %u, \"state\": \"%s\", \"shared_receives\": %s, \"posted_receives\": %u, "
                    "\"traffic_class\": %u}",
                    written++ ? ", " : "", qp->verbs.qp_num, state_names[qp->attributes.qp_state],
                    boolean(qp->verbs.srq), own, qp->attributes.ah_attr.grh.traffic_class);
        }
    }
    fprintf(out, "], \"posted_receives\": %lu, \"rnr\": %lu", posted, rnr);
}

void write_report(FILE *out) {
    lock_device();
    fprintf(out, "\"profile\": \"%s\", \"listeners\": [", profile()->name);
    write_listeners(out);
    fputs("], ", out);
    write_counts(out);
    fputs(", ", out);
    write_mrs(out);
    fputs(", ", out);
    write_queues(out);
    unlock_device();
}

// For a test that is linked against the model.
__attribute__((visibility("default"))) unsigned long model_nic_violations(const char *name) {
    unsigned long sum = 0;
    for (int rule = 0; rule < RULE_COUNT; rule++)
        if (!name || !strcmp(name, rule_names[rule])) sum += violations[rule];
    return sum;
}
