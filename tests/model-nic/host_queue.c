// A host's end of a connection (NVMe over RDMA specification). The NIC drives it, on the target's core.
#include "host.h"

enum { USES_SGL = 0x40, SGL_IN_CAPSULE = 0x01, SGL_KEYED = 0x40 };

void attach_to_host(struct qp *qp) {
    for (const struct host *host = hosts; host < hosts + HOSTS_MAX; host++) {
        for (uint32_t n = 0; n < host->queue_count; n++) {
            struct host_queue *queue = host->queues[n];
            if (queue->number != qp->attributes.dest_qp_num || queue->qp) continue;
            queue->qp = qp;
            qp->host = queue;
        }
    }
}

void detach_from_host(struct qp *qp) {
    if (!qp->host) return;
    qp->host->qp = NULL;
    qp->host = NULL;
    wake_control();
}

// A key has the command's id in its lower half. Its address is made up, so that a target cannot use it.
static uint64_t address_of(uint32_t key) {
    return ((uint64_t)(uint16_t)key + 1) << 32;
}

static struct slot *slot_with_key(const struct host_queue *queue, uint32_t key) {
    struct slot *slot = (uint16_t)key < queue->depth ? &queue->slots[(uint16_t)key] : NULL;
    if (slot && slot->is_in_flight && !slot->is_in_capsule && slot->key == key) return slot;
    violate(RULE_remote_key);
    return NULL;
}

bool expose_host_memory(struct host_queue *queue, const struct send *send, uint64_t length,
                        struct buffer *remote) {
    if (!length) return true;
    struct slot *slot = slot_with_key(queue, send->remote_key);
    if (!slot) return false;
    if (send->opcode != (slot->is_to_target ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE)) {
        violate(RULE_remote_access);
        return false;
    }
    uint64_t offset = send->remote_address - address_of(slot->key);
    if (offset > slot->length || length > slot->length - offset) {
        violate(RULE_remote_bounds);
        return false;
    }
    slot->moved += (uint32_t)length;
    if (slot->data) append(remote, slot->data + offset, length);
    return true;
}

int take_response(struct host_queue *queue, const struct send *send, const struct buffer *payload) {
    struct response response = {0};
    struct buffer into;
    clear_buffer(&into);
    append(&into, &response, sizeof response);
    copy_buffer(&into, payload);
    if (payload->length != sizeof response || response.command_id >= queue->depth ||
        !queue->slots[response.command_id].is_in_flight) {
        violate(RULE_bad_response);
        return IBV_WC_REM_INV_REQ_ERR;
    }
    if (send->opcode == IBV_WR_SEND_WITH_INV && !slot_with_key(queue, send->immediate))
        return IBV_WC_REM_ACCESS_ERR;
    struct slot *slot = &queue->slots[response.command_id];
    slot->is_in_flight = false;
    response.status >>= 1;
    // So a timed run, which looks at no data, still cannot be won by sending none.
    if (!response.status && !slot->is_in_capsule && slot->moved < slot->length) {
        violate(RULE_short_transfer);
        response.status = UINT16_MAX;
    }
    if (queue->is_loaded) {
        finish_io(queue, slot, !response.status);
        queue->idle[queue->idle_count++] = response.command_id;
    } else {
        queue->response = response;
        queue->has_response = true;
        wake_control();
    }
    return IBV_WC_SUCCESS;
}

// The slot says where the command's data is.
static bool send_command(struct host_queue *queue, uint16_t id, struct command *command) {
    struct slot *slot = &queue->slots[id];
    slot->key = ((slot->key >> 16) + 1) << 16 | id;
    slot->moved = 0;
    command->id = id;
    command->flags = USES_SGL;
    struct buffer capsule;
    clear_buffer(&capsule);
    append(&capsule, command, sizeof *command);
    struct message message = {.opcode = IBV_WR_SEND, .length = sizeof *command, .payload = &capsule};
    if (slot->is_in_capsule) {
        command->descriptor = slot->length | (uint64_t)SGL_IN_CAPSULE << 56;
        message.length += slot->length;
        if (slot->data) append(&capsule, slot->data, slot->length);
    } else {
        command->address = slot->length ? address_of(slot->key) : 0;
        command->descriptor =
            slot->length | (uint64_t)(slot->length ? slot->key : 0) << 24 | (uint64_t)SGL_KEYED << 56;
    }
    return slot->is_in_flight = deliver(queue->qp, &message) == IBV_WC_SUCCESS;
}

void send_commands(struct host_queue *queue, uint64_t now) {
    if (queue->has_command && send_command(queue, 0, &queue->command)) queue->has_command = false;
    if (!queue->is_loaded) return;
    const struct load *load = &queue->host->load;
    queue->is_stopping |= now - load->began >= load->duration_ns;
    while (queue->qp && queue->idle_count && !queue->is_stopping) {
        struct command command;
        uint16_t id = queue->idle[queue->idle_count - 1];
        if (!has_receive(queue->qp)) return;
        prepare_io(queue, id, &command);
        if (!send_command(queue, id, &command)) return;
        queue->idle_count--;
        queue->is_stopping = ++queue->tally.sent == load->ios_per_queue;
    }
    if (queue->qp && queue->is_stopping && queue->tally.answered == queue->tally.sent)
        finish_load(queue, now);
}
