// The NVMe hosts behind the NIC.
#pragma once

#include "nic.h"

enum { HOSTS_MAX = 16, HOST_QUEUES_MAX = 128, HOST_DEPTH_MAX = 1023, HOST_READ_DEPTH = 16, NQN_BYTES = 224 };

// NVMe base specification, "Submission Queue Entry", with one SGL descriptor. All is little-endian.
struct command {
    uint8_t opcode, flags;
    uint16_t id;
    // A Fabrics command has its type here.
    uint32_t nsid;
    uint64_t reserved[2];
    uint64_t address;
    // The length; or its 24 bits, and a key of 32. Then the descriptor's type.
    uint64_t descriptor;
    uint32_t dword10, dword11, dword12, dword13, dword14, dword15;
};

struct response {
    uint32_t result, reserved;
    uint16_t queue_head, queue_id, command_id, status;
};

_Static_assert(sizeof(struct command) == 64 && sizeof(struct response) == 16, "the sizes on the wire");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the hosts swap no bytes");

// A command id's place in its queue.
struct slot {
    bool is_in_flight, is_in_capsule, is_to_target;
    // Good for this command alone.
    uint32_t key;
    uint32_t length, moved;
    // NULL if the payload does not move.
    uint8_t *data;
    // Of a verified load.
    uint64_t block, turn;
    uint32_t stamp;
};

struct load {
    uint32_t size, write_percent, depth;
    bool is_sequential, is_verified, is_fetched;
    uint64_t span, ios_per_queue, duration_ns;
    // Set as it starts.
    uint64_t began;
};

// What one queue did in the latest load.
struct tally {
    uint64_t sent, answered, failed, verified, mismatches;
    uint64_t ended, model_ns_before, model_ns;
    // Only to tell cores apart.
    const void *core;
};

struct host_queue {
    struct host *host;
    uint16_t queue_id, depth;
    uint32_t number;
    struct id *connection;
    // The target's, from its RTR state until it stops.
    struct qp *qp;
    struct slot *slots;
    // A stack of the command ids that the load may use next.
    uint16_t *idle, idle_count;
    // A command of the set-up, which takes slot 0.
    struct command command;
    struct response response;
    bool has_command, has_response;
    bool is_loaded, is_stopping;
    uint64_t random, turn;
    uint8_t *load_data;
    struct tally tally;
};

struct host {
    char nqn[NQN_BYTES];
    uint32_t nsid, block_shift, in_capsule_max;
    uint64_t blocks, transfer_max;
    // The admin queue is first.
    struct host_queue *queues[1 + HOST_QUEUES_MAX];
    uint32_t queue_count;
    struct load load;
    bool has_load;
    // For each block, the stamp of this host's last write, or 0 if its data is unknown.
    uint32_t *stamps;
};

extern struct host hosts[HOSTS_MAX];

// host_queue.c: a host's end of a connection, as the NIC drives it.

void attach_to_host(struct qp *qp);
void detach_from_host(struct qp *qp);
// Leaves `remote` empty if the payload does not move.
bool expose_host_memory(struct host_queue *queue, const struct send *send, uint64_t length,
                        struct buffer *remote);
// Returns the sender's status.
int take_response(struct host_queue *queue, const struct send *send, const struct buffer *payload);
void send_commands(struct host_queue *queue, uint64_t now);

// load.c: which I/O a load does, and what it found. A function that returns text returns NULL or its error.

void prepare_io(struct host_queue *queue, uint16_t id, struct command *command);
void finish_io(struct host_queue *queue, const struct slot *slot, bool has_succeeded);
void finish_load(struct host_queue *queue, uint64_t now);
const char *start_load(struct host *host, struct load load);
const char *await_load(struct host *host);
void stop_load(struct host *host);
void write_load_result(const struct host *host, FILE *out);

// host.c: connecting and disconnecting, on the control thread.

struct connect_options {
    const char *nqn;
    uint32_t nsid;
    uint16_t port, queues, depth;
    uint8_t traffic_class;
};

const char *connect_host(struct host *host, const struct connect_options *options);
const char *stall_host(struct host *host);
const char *disconnect_host(struct host *host, bool is_abrupt);

// control.c

// Waits for `wake_control`, for a second at most. False if that ran out.
bool await_wake_up(void);
// Calls `holds` under the device's lock until it is true, for `seconds` at most. A pause counts as 1 s.
bool await(bool (*holds)(void *), void *argument, int seconds);
