// Connects a host as Linux does, and disconnects it (NVMe over Fabrics). This runs on the control thread.
#include "host.h"

enum { OPCODE_IDENTIFY = 0x06, OPCODE_FABRICS = 0x7f };
enum { FABRICS_PROPERTY_SET = 0, FABRICS_CONNECT = 1, FABRICS_PROPERTY_GET = 4 };
enum { IDENTIFY_NAMESPACE = 0, IDENTIFY_CONTROLLER = 1, PAGE_BYTES = 4096 };
enum { PROPERTY_CC = 0x14, PROPERTY_CSTS = 0x1c, CC_ENABLED = 0x460001, CSTS_READY = 1 };
enum { ANY_CONTROLLER = 0xffff, ADMIN_DEPTH = 31, LISTENER_SECONDS = 10, ANSWER_SECONDS = 60 };

// NVMe over RDMA specification, "RDMA_CM_REQUEST Private Data Format".
struct request_data {
    uint16_t format, queue_id, receive_queue_size, send_queue_size, controller;
    uint8_t reserved[22];
};

struct connect_data {
    uint8_t host_id[16];
    uint16_t controller;
    uint8_t reserved[238];
    char subsystem_nqn[256], host_nqn[256];
    uint8_t reserved_too[256];
};

struct host hosts[HOSTS_MAX];

static bool is_settled(void *argument) {
    const struct host_queue *queue = argument;
    return cm_host_state(queue->connection) != CONNECTING;
}

static bool is_answered(void *argument) {
    const struct host_queue *queue = argument;
    return queue->has_response || !queue->qp || cm_host_state(queue->connection) == ENDED;
}

// Sends one command and waits for its response, which is then in the queue.
static const char *execute(struct host_queue *queue, struct command command, void *data, uint32_t length) {
    lock_device();
    queue->slots[0] = (struct slot){.key = queue->slots[0].key,
                                    .data = data,
                                    .length = length,
                                    .is_to_target = command.opcode == OPCODE_FABRICS};
    queue->command = command;
    queue->has_command = true;
    queue->has_response = false;
    if (queue->qp) ((struct cq *)queue->qp->verbs.send_cq)->has_work = true;
    unlock_device();
    bool is_in_time = await(is_answered, queue, ANSWER_SECONDS);
    lock_device();
    queue->slots[0].data = NULL;
    bool has_response = queue->has_response;
    unlock_device();
    if (!has_response)
        return is_in_time ? "the target ended the connection" : "the target did not answer a command";
    return queue->response.status ? "the target refused a command" : NULL;
}

struct attempt {
    struct host_queue *queue;
    const struct connect_options *options;
    uint16_t controller;
};

static bool has_found_listener(void *argument) {
    const struct attempt *attempt = argument;
    struct host_queue *queue = attempt->queue;
    struct request_data data = {.queue_id = queue->queue_id,
                                .receive_queue_size = queue->depth + 1,
                                .send_queue_size = queue->depth,
                                .controller = attempt->controller};
    struct rdma_conn_param terms = {.private_data = &data,
                                    .private_data_len = sizeof data,
                                    .responder_resources = HOST_READ_DEPTH,
                                    .retry_count = 7,
                                    .rnr_retry_count = 7,
                                    .qp_num = queue->number};
    queue->connection = cm_connect_host(attempt->options->port, attempt->options->traffic_class, &terms);
    return queue->connection;
}

static struct host_queue *add_queue(struct host *host, uint16_t depth) {
    struct host_queue *queue = allocate(sizeof *queue);
    queue->host = host;
    queue->depth = depth;
    queue->slots = allocate(depth * sizeof *queue->slots);
    queue->idle = allocate(depth * sizeof *queue->idle);
    lock_device();
    queue->number = new_qp_number();
    queue->random = (uint64_t)queue->number << 32;
    queue->queue_id = (uint16_t)host->queue_count;
    host->queues[host->queue_count++] = queue;
    unlock_device();
    return queue;
}

// It asks for no keep-alive, so that the target may be paused.
static const char *connect_queue(struct host *host, const struct connect_options *options, uint16_t depth,
                                 uint16_t controller) {
    struct host_queue *queue = add_queue(host, depth);
    if (!await(has_found_listener, &(struct attempt){queue, options, controller}, LISTENER_SECONDS))
        return "nothing listens";
    if (!await(is_settled, queue, ANSWER_SECONDS)) return "the target did not answer a connection request";
    struct connect_data data = {.host_id = {1, (uint8_t)(host - hosts)}, .controller = controller};
    snprintf(data.subsystem_nqn, sizeof data.subsystem_nqn, "%s", options->nqn);
    snprintf(data.host_nqn, sizeof data.host_nqn, "nqn.2026-12.io.rocewell:model-host-%d",
             (int)(host - hosts));
    struct command command = {.opcode = OPCODE_FABRICS,
                              .nsid = FABRICS_CONNECT,
                              .dword10 = (uint32_t)queue->queue_id << 16,
                              .dword11 = depth};
    return execute(queue, command, &data, sizeof data);
}

static const char *enable(struct host_queue *admin) {
    struct command set = {.opcode = OPCODE_FABRICS,
                          .nsid = FABRICS_PROPERTY_SET,
                          .dword11 = PROPERTY_CC,
                          .dword12 = CC_ENABLED};
    struct command get = {.opcode = OPCODE_FABRICS, .nsid = FABRICS_PROPERTY_GET, .dword11 = PROPERTY_CSTS};
    const char *error = execute(admin, set, NULL, 0);
    for (int tries = 0; !error && tries < 10000; tries++)
        if (!(error = execute(admin, get, NULL, 0)) && (admin->response.result & CSTS_READY)) return NULL;
    return error ? error : "the controller did not become ready";
}

static uint64_t field(const uint8_t *page, size_t offset, size_t bytes) {
    uint64_t value = 0;
    memcpy(&value, page + offset, bytes);
    return value;
}

static const char *identify(struct host *host, const struct connect_options *options) {
    enum { MDTS = 77, IOCCSZ = 1792, NSZE = 0, FLBAS = 26, LBADS = 130, SGL_LENGTH_BITS = 23 };
    uint8_t page[PAGE_BYTES] = {0};
    struct command command = {.opcode = OPCODE_IDENTIFY, .dword10 = IDENTIFY_CONTROLLER};
    const char *error = execute(host->queues[0], command, page, sizeof page);
    if (error) return error;
    host->in_capsule_max = (uint32_t)(field(page, IOCCSZ, 4) * 16 - sizeof(struct command));
    host->transfer_max = 1U << (page[MDTS] ? MIN(12 + page[MDTS], SGL_LENGTH_BITS) : SGL_LENGTH_BITS);

    command =
        (struct command){.opcode = OPCODE_IDENTIFY, .nsid = options->nsid, .dword10 = IDENTIFY_NAMESPACE};
    if ((error = execute(host->queues[0], command, page, sizeof page))) return error;
    uint64_t blocks = field(page, NSZE, 8);
    uint8_t block_shift = page[LBADS + 4 * (page[FLBAS] & 15)];
    if (!blocks || block_shift < 9 || block_shift > 16) return "there is no such namespace";
    // What the host wrote is still checked after it has reconnected to the same namespace.
    if (strcmp(host->nqn, options->nqn) || host->nsid != options->nsid || host->blocks != blocks) {
        free(host->stamps);
        host->stamps = NULL;
    }
    snprintf(host->nqn, sizeof host->nqn, "%s", options->nqn);
    host->nsid = options->nsid;
    host->blocks = blocks;
    host->block_shift = block_shift;
    return NULL;
}

static void drop_queues(struct host *host, bool is_abrupt) {
    lock_device();
    while (host->queue_count) {
        struct host_queue *queue = host->queues[--host->queue_count];
        if (queue->qp) {
            if (is_abrupt && queue->queue_id) deliver_first_packet(queue->qp);
            ((struct cq *)queue->qp->verbs.send_cq)->has_work = true;
            detach_from_host(queue->qp);
        }
        if (queue->connection) cm_disconnect_host(queue->connection);
        free(queue->load_data);
        free(queue->idle);
        free(queue->slots);
        free(queue);
    }
    host->has_load = false;
    unlock_device();
}

const char *connect_host(struct host *host, const struct connect_options *options) {
    if (host->queue_count) return "the host is connected already";
    const char *error = connect_queue(host, options, ADMIN_DEPTH, ANY_CONTROLLER);
    uint16_t controller = (uint16_t)host->queues[0]->response.result;
    if (!error) error = enable(host->queues[0]);
    if (!error) error = identify(host, options);
    while (!error && host->queue_count <= options->queues)
        error = connect_queue(host, options, options->depth, controller);
    if (error) drop_queues(host, false);
    return error;
}

const char *stall_host(struct host *host) {
    if (!host->queue_count || host->has_load) return "the host is not connected and idle";
    lock_device();
    for (uint32_t n = 1; n < host->queue_count; n++)
        if (host->queues[n]->qp) deliver_first_packet(host->queues[n]->qp);
    unlock_device();
    return NULL;
}

const char *disconnect_host(struct host *host, bool is_abrupt) {
    if (!host->queue_count) return "the host is not connected";
    const char *error = NULL;
    if (host->has_load && !is_abrupt) {
        stop_load(host);
        error = await_load(host);
    }
    drop_queues(host, is_abrupt);
    return error;
}
