// Making and destroying completion channels, completion queues and shared receive queues.
#include "nic.h"

void open_work_queue(struct work_queue *queue, uint32_t depth, uint32_t sges_max, size_t entry_bytes) {
    uint32_t slots = power_of_two_from(depth);
    *queue = (struct work_queue){.stride = (uint32_t)roundup(entry_bytes, 32),
                                 .mask = slots - 1,
                                 .depth = depth,
                                 .sges_max = sges_max};
    queue->entries = allocate((size_t)slots * queue->stride);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct channel *channel = create_object(CHANNELS, sizeof *channel);
    channel->verbs = (struct ibv_comp_channel){.context = context, .fd = events_open(&channel->events)};
    if (channel->verbs.fd < 0) {
        free_object(CHANNELS, channel);
        return NULL;
    }
    ((struct context *)context)->users++;
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    if (channel->refcnt) return refuse(RULE_object_in_use, EBUSY);
    ((struct context *)channel->context)->users--;
    events_close(&((struct channel *)channel)->events);
    free_object(CHANNELS, channel);
    return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context) {
    struct events *events = &((struct channel *)channel)->events;
    while (events_wait(events)) {
        struct event *event = events_take(events);
        if (!event) continue;
        *cq = event->cq;
        *cq_context = event->cq->cq_context;
        free(event);
        return 0;
    }
    return -1;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {
    ((struct cq *)cq)->unacknowledged -= (int)count;
}

static bool is_cq_size(int entries) {
    return entries >= 1 && entries <= profile()->limits.max_cqe;
}

static void size_cq(struct cq *cq, int entries) {
    uint32_t capacity = profile()->size_cq_or_srq((uint32_t)entries);
    // Not `allocate`: most of a large queue is never touched.
    struct completion *ring = calloc(capacity, sizeof *ring);
    if (!ring) abort();
    for (uint32_t n = 0; n < cq->count; n++) ring[n] = *completion_at(cq, n);
    free(cq->entries);
    cq->entries = ring;
    cq->first = 0;
    cq->capacity = capacity;
    cq->verbs.cqe = (int)capacity;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *cq_context,
                             struct ibv_comp_channel *channel, int vector) {
    if (!is_cq_size(entries) || vector < 0 || vector >= context->num_comp_vectors) {
        refuse(RULE_beyond_limits, EINVAL);
        return NULL;
    }
    struct cq *cq = create_object(CQS, sizeof *cq);
    cq->verbs = (struct ibv_cq){.context = context, .channel = channel, .cq_context = cq_context};
    size_cq(cq, entries);
    TAILQ_INIT(&cq->qps);
    pthread_mutex_init(&cq->lock, NULL);
    ((struct context *)context)->users++;
    lock_device();
    if (channel) channel->refcnt++;
    pthread_mutex_lock(&cq->lock);
    TAILQ_INSERT_TAIL(&device.cqs, cq, link);
    unlock_device();
    return &cq->verbs;
}

int ibv_resize_cq(struct ibv_cq *verbs, int entries) {
    struct cq *cq = (struct cq *)verbs;
    lock_device();
    bool fits = is_cq_size(entries) && (uint32_t)entries >= cq->count;
    if (fits) size_cq(cq, entries);
    unlock_device();
    return fits ? 0 : refuse(RULE_beyond_limits, EINVAL);
}

int ibv_destroy_cq(struct ibv_cq *verbs) {
    struct cq *cq = (struct cq *)verbs;
    struct context *context = (struct context *)verbs->context;
    struct srq *srq;
    lock_device();
    if (cq->users) {
        unlock_device();
        return refuse(RULE_object_in_use, EBUSY);
    }
    TAILQ_FOREACH (srq, &device.srqs, link) {
        if (srq->cq == cq) srq->cq = NULL;
    }
    TAILQ_REMOVE(&device.cqs, cq, link);
    pthread_mutex_unlock(&cq->lock);
    events_withdraw(&context->events, &cq->unacknowledged);
    if (verbs->channel) {
        events_withdraw(&((struct channel *)verbs->channel)->events, &cq->unacknowledged);
        verbs->channel->refcnt--;
    }
    unlock_device();
    context->users--;
    if (!await_acknowledgements(&cq->unacknowledged)) return errno = EBUSY;
    free(cq->entries);
    free_object(CQS, cq);
    return 0;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted) {
    const struct ibv_device_attr *limits = &profile()->limits;
    struct ibv_srq_attr *size = &wanted->attr;
    // No violation: a program may find out by trying.
    if (!limits->max_srq) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    if (!size->max_wr || size->max_wr > (uint32_t)limits->max_srq_wr ||
        size->max_sge > (uint32_t)limits->max_srq_sge) {
        refuse(RULE_beyond_limits, EINVAL);
        return NULL;
    }
    struct srq *srq = create_object(SRQS, sizeof *srq);
    srq->verbs = (struct ibv_srq){.context = pd->context, .srq_context = wanted->srq_context, .pd = pd};
    size->max_wr = profile()->size_cq_or_srq(size->max_wr);
    open_work_queue(&srq->receives, size->max_wr, size->max_sge,
                    sizeof(struct receive) + size->max_sge * sizeof(struct ibv_sge));
    ((struct pd *)pd)->users++;
    lock_device();
    TAILQ_INSERT_TAIL(&device.srqs, srq, link);
    unlock_device();
    return &srq->verbs;
}

int ibv_destroy_srq(struct ibv_srq *verbs) {
    struct srq *srq = (struct srq *)verbs;
    lock_device();
    bool is_used = srq->users;
    if (!is_used) TAILQ_REMOVE(&device.srqs, srq, link);
    unlock_device();
    if (is_used) return refuse(RULE_object_in_use, EBUSY);
    ((struct pd *)verbs->pd)->users--;
    free(srq->receives.entries);
    free_object(SRQS, srq);
    return 0;
}
