// The model's objects, and what its files offer each other. docs/internals/model-nic.md has the design.
//
// Each object starts with the structure that libibverbs hands out, so a cast leads from one to the other.
#pragma once

// The libraries' own functions are all that is exported.
#pragma GCC visibility push(default)
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>
#pragma GCC visibility pop

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <sys/uio.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define UNUSED __attribute__((unused))

enum { SGES_MAX = 32, NUMBER_MASK = 0xffffff };

// profiles.c: what differs between devices.

struct profile {
    const char *name, *device_name;
    struct ibv_device_attr limits;
    int gids_per_port;
    bool has_roce_v1, drops_flushed_shared_receives;
    // Turns what was asked for into what the driver grants. False if it refuses.
    bool (*size_qp)(struct ibv_qp_cap *cap);
    uint32_t (*size_cq_or_srq)(uint32_t entries);
};

const struct profile *profile(void);
uint32_t power_of_two_from(uint32_t least);

// report.c: violations and counts.

// clang-format off
#define RULES(X) \
    X(beyond_limits) X(bad_registration) X(bad_transition) X(wrong_state) X(bad_opcode) \
    X(send_queue_overflow) X(receive_queue_overflow) X(cq_overrun) X(too_many_sges) X(inline_too_long) \
    X(local_key) X(local_domain) X(local_access) X(local_bounds) \
    X(remote_key) X(remote_domain) X(remote_access) X(remote_bounds) \
    X(receive_too_short) X(read_depth) X(object_in_use) X(unacknowledged_event) X(leak) \
    X(bad_response) X(short_transfer)
// clang-format on
#define RULE_CONSTANT(name) RULE_##name,
enum rule { RULES(RULE_CONSTANT) RULE_COUNT };

enum kind { CONTEXTS, PDS, MRS, CHANNELS, CQS, SRQS, QPS, CM_CHANNELS, CM_IDS, KIND_COUNT };

void violate(enum rule rule);
// Counts the violation, sets errno, and returns `error`.
int refuse(enum rule rule, int error);
void write_report(FILE *out);
// Zeroed, and on cache lines of its own. Ends the process if there is no memory.
void *allocate(size_t bytes);
void *create_object(enum kind kind, size_t bytes);
void free_object(enum kind kind, void *object);

// events.c: a queue of events behind a descriptor. It has a lock of its own.

struct event {
    union {
        struct rdma_cm_event cm;
        struct ibv_async_event async;
        struct ibv_cq *cq;
    };
    uint8_t private_data[196];
    // The count in the object that cannot be destroyed until this event is acknowledged.
    atomic_int *unacknowledged;
    TAILQ_ENTRY(event) link;
};

struct events {
    int descriptor;
    pthread_mutex_t lock;
    TAILQ_HEAD(, event) queue;
};

// The descriptor, or -1 with errno set.
int events_open(struct events *events);
void events_close(struct events *events);
void events_add(struct events *events, const struct event *event);
// Blocks unless the descriptor is non-blocking. False with errno set.
bool events_wait(struct events *events);
// After `events_wait`. NULL if the event has been withdrawn. The caller frees it.
struct event *events_take(struct events *events);
void events_withdraw(struct events *events, const atomic_int *unacknowledged);
// Call it with no lock held. False if the events are never acknowledged.
bool await_acknowledgements(const atomic_int *unacknowledged);

// device.c: the device, its ports and its contexts.

struct context {
    struct ibv_context verbs;
    struct events events;
    atomic_int users;
};

// The context that librdmacm shares within a process.
struct ibv_context *cm_context(void);
// Gives a loopback address a GID on the last port, and returns its index. -1 for any other address.
int claim_address(const struct sockaddr *address);
void raise_event(struct ibv_context *context, struct ibv_async_event event, atomic_int *unacknowledged);

// memory.c: protection domains and registered memory.

struct pd {
    struct ibv_pd verbs;
    atomic_int users;
};

struct mr {
    struct ibv_mr verbs;
    uint64_t iova;
    unsigned access;
    // Whether the registering thread had chosen a NUMA node for the pages that it touched.
    bool is_placed;
};

// Memory whose keys have been checked.
struct buffer {
    uint32_t count;
    uint64_t length;
    struct iovec parts[SGES_MAX];
};

enum side { LOCAL, REMOTE };

// Appends `sge` to `buffer`, or counts a violation and returns false.
bool reach(struct buffer *buffer, const struct ibv_pd *pd, struct ibv_sge sge, enum side side,
           unsigned access);
// Copies as much as both hold.
void copy_buffer(const struct buffer *to, const struct buffer *from);
const struct mr *next_mr(size_t *cursor);

static inline void clear_buffer(struct buffer *buffer) {
    buffer->count = 0;
    buffer->length = 0;
}

static inline void append(struct buffer *buffer, void *bytes, size_t length) {
    buffer->parts[buffer->count++] = (struct iovec){bytes, length};
    buffer->length += length;
}

// queues.c and queue_pairs.c: making, changing and destroying queues. post.c: their data-path verbs.

// A ring of sends or of receives. An entry is posted, then started by the NIC, and then retired when its
// completion, or a later one, is polled. Only then is there room for another.
struct work_queue {
    uint8_t *entries;
    uint32_t stride, mask, depth, sges_max;
    uint32_t posted, started, retired;
};

struct receive {
    uint64_t id;
    uint32_t sge_count;
    struct ibv_sge sges[];
};

struct send {
    uint64_t id, remote_address;
    uint32_t remote_key, immediate, inline_length;
    uint8_t opcode, flags, sge_count;
    // Or the inline bytes.
    struct ibv_sge sges[];
};

struct completion {
    struct ibv_wc wc;
    struct work_queue *queue;
    uint32_t retires;
};

struct channel {
    struct ibv_comp_channel verbs;
    struct events events;
};

struct cq {
    struct ibv_cq verbs;
    // Guards this queue, the queue pairs in `qps`, their shared receives and their hosts' queues.
    pthread_mutex_t lock;
    // Its work reaches another completion queue's, so its own lock is not enough.
    bool needs_device_lock;
    bool has_work, is_armed, has_overrun;
    struct completion *entries;
    uint32_t capacity, first, count;
    // Those that send to it.
    TAILQ_HEAD(, qp) qps;
    uint32_t users;
    uint64_t model_ns, rnr;
    atomic_int unacknowledged;
    TAILQ_ENTRY(cq) link;
};

struct srq {
    struct ibv_srq verbs;
    struct work_queue receives;
    // Of its first queue pair.
    struct cq *_Atomic cq;
    uint32_t users;
    TAILQ_ENTRY(srq) link;
};

struct qp {
    struct ibv_qp verbs;
    // The NIC's view. `verbs.state` is only what the program last asked for.
    struct ibv_qp_attr attributes;
    bool signals_all;
    struct work_queue sends, own_receives;
    struct work_queue *receives;
    // Sends that have finished since the last completion.
    uint32_t unsignalled;
    // The receive that a message has begun to fill.
    bool is_receiving;
    uint64_t receiving_id;
    bool is_waiting_for_receive;
    struct host_queue *host;
    atomic_int unacknowledged;
    TAILQ_ENTRY(qp) link;
};

void open_work_queue(struct work_queue *queue, uint32_t depth, uint32_t sges_max, size_t entry_bytes);
// Unique among queue pairs and hosts' queues.
uint32_t new_qp_number(void);
struct qp *find_qp(uint32_t number);
// `ibv_modify_qp`, for a caller that holds the device's lock.
int modify_qp(struct qp *qp, const struct ibv_qp_attr *wanted, int mask);
extern const struct ibv_context_ops data_path;

static inline void *entry_at(const struct work_queue *queue, uint32_t position) {
    return queue->entries + (size_t)(position & queue->mask) * queue->stride;
}

static inline struct completion *completion_at(const struct cq *cq, uint32_t index) {
    uint32_t position = cq->first + index;
    return &cq->entries[position < cq->capacity ? position : position - cq->capacity];
}

// locks.c: who may touch what, and when the NIC runs.

struct device {
    TAILQ_HEAD(, cq) cqs;
    TAILQ_HEAD(, srq) srqs;
    _Alignas(128) atomic_ulong live[KIND_COUNT], dropped_flushes;
};
extern struct device device;

// Takes every completion queue's lock. All but the data path runs under it.
void lock_device(void);
// First lets the NIC do whatever has become possible.
void unlock_device(void);
// Takes the queue's lock, or else the device's, and then returns NULL. `cq` may be NULL.
struct cq *lock_cq(struct cq *cq);
// Takes what `lock_cq` returned.
void unlock_cq(struct cq *locked);
// Lets the NIC work for one completion queue, and adds the time to that queue's `model_ns`.
void run_cq(struct cq *cq);
uint64_t now_ns(void);

// transport.c: what the NIC does with work requests.

// A result beside those of `enum ibv_wc_status`: the work stays in its queue.
enum { NOT_YET = -1 };

struct message {
    enum ibv_wr_opcode opcode;
    uint32_t immediate;
    // A timed run's `payload` is shorter than this.
    uint64_t length;
    const struct buffer *payload;
};

void run_qp(struct qp *qp, uint64_t now);
// If not, the sender gets an RNR NAK, which is counted once for each wait.
bool has_receive(struct qp *qp);
// Puts a message in the queue pair's next receive. Returns the sender's status, or NOT_YET if there is none.
int deliver(struct qp *qp, const struct message *message);
// Takes a receive for a message whose last packet never comes.
void deliver_first_packet(struct qp *qp);
// Moves it to the error state.
void stop_qp(struct qp *qp);

// cm.c: the connection manager.

struct id;
// Asks the listener on `port`, or the first one if that is 0, for a connection. NULL if there is none.
struct id *cm_connect_host(uint16_t port, uint8_t traffic_class, const struct rdma_conn_param *terms);
enum host_connection { CONNECTING, CONNECTED, ENDED };
enum host_connection cm_host_state(const struct id *id);
void cm_disconnect_host(struct id *id);
// The ports, with commas between them.
void write_listeners(FILE *out);

// control.c

// Starts the control socket's thread, once.
void start_control(void);
// Tells that thread to look again at what it waits for. Any lock may be held.
void wake_control(void);
