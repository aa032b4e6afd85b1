// Which I/O a load does, the check of its data, and its result.
#include "host.h"

#include <inttypes.h>

enum { OPCODE_WRITE = 1, OPCODE_READ = 2, STALL_SECONDS = 60 };

// SplitMix64.
static uint64_t mix(uint64_t value) {
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

static uint64_t random_below(struct host_queue *queue, uint64_t limit) {
    return (uint64_t)((unsigned __int128)mix(queue->random += 0x9e3779b97f4a7c15) * limit >> 64);
}

// Every word of a block depends on its place and on the write, so misplaced or stale data shows.
static uint64_t stamped_word(uint64_t block, uint32_t stamp, size_t index) {
    return mix(block << 32 ^ stamp) + index * 0x9e3779b97f4a7c15;
}

static uint64_t *words_of(const struct host *host, const struct slot *slot, uint32_t block) {
    return (uint64_t *)(slot->data + ((size_t)block << host->block_shift));
}

static void prepare_data(struct host_queue *queue, struct slot *slot) {
    const struct host *host = queue->host;
    if (!slot->is_to_target) {
        memset(slot->data, 0xdb, slot->length);
        return;
    }
    slot->stamp = (uint32_t)random_below(queue, UINT32_MAX) + 1;
    for (uint32_t n = 0; n < slot->length >> host->block_shift; n++) {
        uint64_t *words = words_of(host, slot, n);
        for (size_t index = 0; index < (size_t)1 << (host->block_shift - 3); index++)
            words[index] = stamped_word(slot->block + n, slot->stamp, index);
        // A write that is never answered may or may not happen.
        host->stamps[slot->block + n] = 0;
    }
}

static void check_data(struct host_queue *queue, const struct slot *slot) {
    const struct host *host = queue->host;
    for (uint32_t n = 0; n < slot->length >> host->block_shift; n++) {
        uint32_t *stamp = &host->stamps[slot->block + n];
        if (slot->is_to_target) *stamp = slot->stamp;
        if (slot->is_to_target || !*stamp) continue;
        const uint64_t *words = words_of(host, slot, n);
        uint64_t difference = 0;
        for (size_t index = 0; index < (size_t)1 << (host->block_shift - 3); index++)
            difference |= words[index] ^ stamped_word(slot->block + n, *stamp, index);
        queue->tally.verified++;
        queue->tally.mismatches += difference != 0;
    }
}

// In units of the load's size.
static uint64_t choose_place(struct host_queue *queue, uint16_t id) {
    const struct load *load = &queue->host->load;
    uint64_t places = load->span / load->size, queues = queue->host->queue_count - 1,
             index = queue->queue_id - 1U;
    if (!load->is_verified)
        return load->is_sequential ? (index * (places / queues) + queue->turn++) % places
                                   : random_below(queue, places);
    // Each slot has places of its own, so no two commands in flight overlap.
    uint64_t slots = queues * load->depth, own = places / slots;
    uint64_t turn = load->is_sequential ? queue->slots[id].turn++ % own : random_below(queue, own);
    return turn * slots + index * load->depth + id;
}

void prepare_io(struct host_queue *queue, uint16_t id, struct command *command) {
    const struct host *host = queue->host;
    const struct load *load = &host->load;
    struct slot *slot = &queue->slots[id];
    uint32_t blocks = load->size >> host->block_shift;
    slot->block = choose_place(queue, id) * blocks;
    slot->is_to_target = random_below(queue, 100) < load->write_percent;
    slot->is_in_capsule = slot->is_to_target && !load->is_fetched && load->size <= host->in_capsule_max;
    if (slot->data) prepare_data(queue, slot);
    *command = (struct command){.opcode = slot->is_to_target ? OPCODE_WRITE : OPCODE_READ,
                                .nsid = host->nsid,
                                .dword10 = (uint32_t)slot->block,
                                .dword11 = (uint32_t)(slot->block >> 32),
                                .dword12 = blocks - 1};
}

void finish_io(struct host_queue *queue, const struct slot *slot, bool has_succeeded) {
    queue->tally.answered++;
    queue->tally.failed += !has_succeeded;
    if (has_succeeded && slot->data) check_data(queue, slot);
}

static struct cq *cq_of(const struct host_queue *queue) {
    return (struct cq *)queue->qp->verbs.send_cq;
}

void finish_load(struct host_queue *queue, uint64_t now) {
    queue->is_loaded = false;
    queue->tally.ended = now;
    queue->tally.model_ns = cq_of(queue)->model_ns - queue->tally.model_ns_before;
    wake_control();
}

static const char *check_load(const struct host *host, const struct load *load) {
    if (!load->size || load->size % (1U << host->block_shift)) return "size must be a whole number of blocks";
    if (load->size > host->transfer_max) return "size is more than the target's largest transfer";
    if (load->span > host->blocks << host->block_shift) return "span is larger than the namespace";
    if (load->depth > host->queues[1]->depth) return "depth is more than the connection has";
    uint64_t places = load->is_verified ? (uint64_t)(host->queue_count - 1) * load->depth : 1;
    return load->span / load->size < places ? "span is too small for so many commands of this size" : NULL;
}

static void prepare_queue(struct host_queue *queue, const struct load *load) {
    free(queue->load_data);
    queue->load_data = load->is_verified ? allocate((size_t)load->depth * load->size) : NULL;
    for (uint16_t id = 0; id < load->depth; id++) {
        uint8_t *data = queue->load_data ? queue->load_data + (size_t)id * load->size : NULL;
        queue->slots[id] = (struct slot){.key = queue->slots[id].key, .length = load->size, .data = data};
        queue->idle[load->depth - 1 - id] = id;
    }
    queue->idle_count = (uint16_t)load->depth;
    queue->turn = 0;
}

static bool is_connected(const struct host *host) {
    for (uint32_t n = 0; n < host->queue_count; n++)
        if (!host->queues[n]->qp || cm_host_state(host->queues[n]->connection) != CONNECTED) return false;
    return true;
}

const char *start_load(struct host *host, struct load load) {
    if (!host->queue_count) return "the host is not connected";
    if (host->has_load) return "a load is running";
    if (!load.span) load.span = host->blocks << host->block_shift;
    if (!load.depth) load.depth = host->queues[1]->depth;
    const char *error = check_load(host, &load);
    if (error) return error;
    if (load.is_verified && !host->stamps) {
        if (!(host->stamps = calloc(host->blocks, sizeof *host->stamps)))
            return "the namespace is too large to verify";
    } else if (!load.is_verified && load.write_percent) {
        free(host->stamps);
        host->stamps = NULL;
    }

    lock_device();
    host->has_load = is_connected(host);
    for (uint32_t n = 1; n < host->queue_count && host->has_load; n++) {
        struct host_queue *queue = host->queues[n];
        prepare_queue(queue, &load);
        queue->tally = (struct tally){.core = cq_of(queue), .model_ns_before = cq_of(queue)->model_ns};
        queue->is_stopping = false;
        queue->is_loaded = cq_of(queue)->has_work = true;
    }
    load.began = now_ns();
    host->load = load;
    unlock_device();
    return host->has_load ? NULL : "the target ended the connection";
}

void stop_load(struct host *host) {
    lock_device();
    for (uint32_t n = 1; n < host->queue_count; n++) {
        struct host_queue *queue = host->queues[n];
        queue->is_stopping = true;
        if (queue->qp) cq_of(queue)->has_work = true;
    }
    unlock_device();
}

struct progress {
    const struct host *host;
    uint64_t answered;
    bool is_running, is_connected;
};

static bool has_progressed(void *argument) {
    struct progress *progress = argument;
    const struct host *host = progress->host;
    uint64_t before = progress->answered;
    *progress = (struct progress){.host = host, .is_connected = is_connected(host)};
    for (uint32_t n = 1; n < host->queue_count; n++) {
        progress->answered += host->queues[n]->tally.answered;
        progress->is_running |= host->queues[n]->is_loaded;
    }
    return !progress->is_running || !progress->is_connected || progress->answered != before;
}

const char *await_load(struct host *host) {
    if (!host->has_load) return "no load is running";
    struct progress progress = {.host = host};
    for (;;) {
        if (!await(has_progressed, &progress, STALL_SECONDS)) return "the target has stopped answering";
        if (!progress.is_running) break;
        if (!progress.is_connected) return "the target ended the connection";
        // Each look stops every core, so it is rare.
        await_wake_up();
    }
    host->has_load = false;
    return NULL;
}

// Adds up the queues of one core, or of all if `core` is NULL. The times are those of the last to end.
static struct tally sum(const struct host *host, const void *core, uint32_t *queues) {
    struct tally total = {0};
    *queues = 0;
    for (uint32_t n = 1; n < host->queue_count; n++) {
        const struct tally *tally = &host->queues[n]->tally;
        if (core && tally->core != core) continue;
        ++*queues;
        total.answered += tally->answered;
        total.failed += tally->failed;
        total.verified += tally->verified;
        total.mismatches += tally->mismatches;
        if (tally->ended < total.ended) continue;
        total.ended = tally->ended;
        total.model_ns = tally->model_ns;
    }
    return total;
}

static bool is_first_on_its_core(const struct host *host, uint32_t index) {
    for (uint32_t n = 1; n < index; n++)
        if (host->queues[n]->tally.core == host->queues[index]->tally.core) return false;
    return true;
}

static double ratio(double dividend, double divisor) {
    return divisor > 0 ? dividend / divisor : 0;
}

void write_load_result(const struct host *host, FILE *out) {
    uint32_t queues;
    double target_ns = 0, target_iops = 0;
    fputs("\"cores\": [", out);
    for (uint32_t n = 1; n < host->queue_count; n++) {
        if (!is_first_on_its_core(host, n)) continue;
        struct tally core = sum(host, host->queues[n]->tally.core, &queues);
        double ios = (double)core.answered,
               ns = (double)(core.ended - host->load.began) - (double)core.model_ns;
        target_ns += ns;
        target_iops += ratio(ios * 1e9, ns);
        fprintf(out,
                "%s{\"queues\": %u, \"ios\": %" PRIu64 ", \"model_ns_per_io\": %.1f, \"ns_per_io\": %.1f}",
                n > 1 ? ", " : "", queues, core.answered, ratio((double)core.model_ns, ios), ratio(ns, ios));
    }
    struct tally all = sum(host, NULL, &queues);
    double ios = (double)all.answered, seconds = (double)(all.ended - host->load.began) / 1e9;
    fprintf(out,
            "], \"ios\": %" PRIu64 ", \"failed\": %" PRIu64 ", \"verified\": %" PRIu64
            ", \"mismatches\": %" PRIu64,
            all.answered, all.failed, all.verified, all.mismatches);
    fprintf(out, ", \"seconds\": %.6f, \"iops\": %.0f, \"target_iops\": %.0f, \"ns_per_io\": %.1f", seconds,
            ratio(ios, seconds), target_iops, ratio(target_ns, ios));
}
