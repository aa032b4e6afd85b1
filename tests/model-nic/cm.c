// librdmacm: listeners, and connections from the hosts or from this process's own ids.
#include "nic.h"

// What an InfiniBand CM message has room for. The kernel pads private data to these lengths.
enum { REQUEST_BYTES = 56, REPLY_BYTES = 196, REJECT_BYTES = 148 };
enum { REJECT_NO_LISTENER = 8, REJECT_BY_CONSUMER = 28, FIRST_FREE_PORT = 32768 };

struct cm_channel {
    struct rdma_event_channel cm;
    struct events events;
    atomic_int users;
};

// A host's id has no channel, and is in no list.
struct id {
    struct rdma_cm_id cm;
    enum {
        IDLE,
        LISTENING,
        REQUESTING,
        REQUESTED,
        ACCEPTED,
        REPLIED,
        ESTABLISHED,
        DISCONNECTED,
        REFUSED
    } state;
    struct id *peer;
    // Until the program has taken the request's event.
    const struct id *listener;
    bool owns_port;
    uint8_t traffic_class, gid_index;
    struct rdma_conn_param ours, theirs;
    atomic_int unacknowledged;
    TAILQ_ENTRY(id) link;
};

static TAILQ_HEAD(, id) ids = TAILQ_HEAD_INITIALIZER(ids);

// Ends a call that took the device's lock, in librdmacm's convention.
static int finish(int error) {
    unlock_device();
    if (error) errno = error;
    return error ? -1 : 0;
}

static struct events *events_of(const struct id *id) {
    return &((struct cm_channel *)id->cm.channel)->events;
}

// `terms` are the peer's. The kernel turns their READ depths round to the reader's point of view.
static void announce(struct id *id, enum rdma_cm_event_type kind, int status,
                     const struct rdma_conn_param *terms, uint8_t padded) {
    if (!id->cm.channel) {
        wake_control();
        return;
    }
    struct id *owner = kind == RDMA_CM_EVENT_CONNECT_REQUEST ? (struct id *)id->listener : id;
    struct event event = {
        .cm = {.id = &id->cm, .listen_id = owner == id ? NULL : &owner->cm, .event = kind, .status = status},
        .unacknowledged = &owner->unacknowledged};
    if (terms) {
        event.cm.param.conn = *terms;
        event.cm.param.conn.responder_resources = terms->initiator_depth;
        event.cm.param.conn.initiator_depth = terms->responder_resources;
        if (terms->private_data_len) memcpy(event.private_data, terms->private_data, terms->private_data_len);
    }
    event.cm.param.conn.private_data_len = padded;
    events_add(events_of(id), &event);
}

struct rdma_event_channel *rdma_create_event_channel(void) {
    struct cm_channel *channel = create_object(CM_CHANNELS, sizeof *channel);
    if ((channel->cm.fd = events_open(&channel->events)) >= 0) return &channel->cm;
    free_object(CM_CHANNELS, channel);
    return NULL;
}

void rdma_destroy_event_channel(struct rdma_event_channel *cm) {
    struct cm_channel *channel = (struct cm_channel *)cm;
    if (channel->users) {
        violate(RULE_leak);
        return;
    }
    events_close(&channel->events);
    free_object(CM_CHANNELS, channel);
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **into) {
    struct events *events = &((struct cm_channel *)channel)->events;
    while (events_wait(events)) {
        lock_device();
        struct event *event = events_take(events);
        if (event) ((struct id *)event->cm.id)->listener = NULL;
        unlock_device();
        if (!event) continue;
        event->cm.param.conn.private_data =
            event->cm.param.conn.private_data_len ? event->private_data : NULL;
        *into = &event->cm;
        return 0;
    }
    return -1;
}

int rdma_ack_cm_event(struct rdma_cm_event *event) {
    --*((struct event *)event)->unacknowledged;
    free(event);
    return 0;
}

struct ibv_context **rdma_get_devices(int *count) {
    struct ibv_context **list = allocate(2 * sizeof *list);
    list[0] = cm_context();
    if (count) *count = 1;
    return list;
}

void rdma_free_devices(struct ibv_context **list) {
    free(list);
}

// Ids and their addresses.

static struct id *create_id(struct rdma_event_channel *channel, void *context) {
    struct id *id = create_object(CM_IDS, sizeof *id);
    id->cm =
        (struct rdma_cm_id){.channel = channel, .context = context, .ps = RDMA_PS_TCP, .qp_type = IBV_QPT_RC};
    ((struct cm_channel *)channel)->users++;
    TAILQ_INSERT_TAIL(&ids, id, link);
    return id;
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
                   enum rdma_port_space space) {
    lock_device();
    if (!channel || space != RDMA_PS_TCP) return finish(EOPNOTSUPP);
    *id = &create_id(channel, context)->cm;
    return finish(0);
}

int rdma_set_option(struct rdma_cm_id *id, int level, int name, void *value, size_t length) {
    lock_device();
    if (level != RDMA_OPTION_ID) return finish(ENOSYS);
    if (name == RDMA_OPTION_ID_TOS) {
        if (length != 1) return finish(EINVAL);
        ((struct id *)id)->traffic_class = *(uint8_t *)value;
    }
    return finish(0);
}

// Both families keep the port in the same place.
__be16 rdma_get_src_port(struct rdma_cm_id *id) {
    return id->route.addr.src_sin.sin_port;
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id) {
    return id->route.addr.dst_sin.sin_port;
}

static void copy_address(struct sockaddr_storage *to, const struct sockaddr *from) {
    memcpy(to, from, from->sa_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6));
}

static struct id *owner_of(int gid_index, __be16 port) {
    struct id *id;
    TAILQ_FOREACH (id, &ids, link) {
        if (id->owns_port && id->gid_index == gid_index && rdma_get_src_port(&id->cm) == port) return id;
    }
    return NULL;
}

static void attach_to_device(struct id *id, const struct sockaddr *address, int gid_index) {
    copy_address(&id->cm.route.addr.src_storage, address);
    id->cm.verbs = cm_context();
    id->cm.port_num = profile()->limits.phys_port_cnt;
    id->gid_index = (uint8_t)gid_index;
}

static int bind_id(struct id *id, const struct sockaddr *address) {
    if (id->cm.verbs) return EINVAL;
    int gid_index = claim_address(address);
    if (gid_index < 0) return EADDRNOTAVAIL;
    __be16 port = ((const struct sockaddr_in *)address)->sin_port;
    for (uint16_t candidate = FIRST_FREE_PORT; !port && candidate; candidate++)
        if (!owner_of(gid_index, htons(candidate))) port = htons(candidate);
    if (!port || owner_of(gid_index, port)) return EADDRINUSE;
    attach_to_device(id, address, gid_index);
    id->cm.route.addr.src_sin.sin_port = port;
    id->owns_port = true;
    return 0;
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *address) {
    lock_device();
    return finish(bind_id((struct id *)id, address));
}

int rdma_listen(struct rdma_cm_id *cm, int backlog UNUSED) {
    struct id *id = (struct id *)cm;
    start_control();
    lock_device();
    if (!id->owns_port || id->state != IDLE) return finish(EINVAL);
    id->state = LISTENING;
    wake_control();
    return finish(0);
}

void write_listeners(FILE *out) {
    struct id *id;
    int written = 0;
    TAILQ_FOREACH (id, &ids, link) {
        if (id->state == LISTENING)
            fprintf(out, "%s%u", written++ ? ", " : "", ntohs(rdma_get_src_port(&id->cm)));
    }
}

int rdma_resolve_addr(struct rdma_cm_id *cm, struct sockaddr *source, struct sockaddr *destination,
                      int timeout_ms UNUSED) {
    struct id *id = (struct id *)cm;
    lock_device();
    int error = cm->verbs ? 0 : source ? bind_id(id, source) : EOPNOTSUPP;
    if (error) return finish(error);
    copy_address(&cm->route.addr.dst_storage, destination);
    bool is_local = claim_address(destination) >= 0;
    announce(id, is_local ? RDMA_CM_EVENT_ADDR_RESOLVED : RDMA_CM_EVENT_ADDR_ERROR,
             is_local ? 0 : -EHOSTUNREACH, NULL, 0);
    return finish(0);
}

int rdma_resolve_route(struct rdma_cm_id *id, int timeout_ms UNUSED) {
    lock_device();
    announce((struct id *)id, RDMA_CM_EVENT_ROUTE_RESOLVED, 0, NULL, 0);
    return finish(0);
}

// Queue pairs.

static uint32_t first_psn(uint32_t qp_number) {
    return qp_number * 40503 & NUMBER_MASK;
}

// Returns the mask, or 0 if the id does not know its peer.
static int attributes_for(const struct id *id, struct ibv_qp_attr *attributes) {
    enum ibv_qp_state state = attributes->qp_state;
    *attributes = (struct ibv_qp_attr){
        .qp_state = state,
        .port_num = id->cm.port_num,
        .qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
        .ah_attr = {.grh = {.sgid_index = id->gid_index, .hop_limit = 64, .traffic_class = id->traffic_class},
                    .is_global = 1,
                    .port_num = id->cm.port_num},
        .path_mtu = IBV_MTU_4096,
        .dest_qp_num = id->theirs.qp_num,
        .max_dest_rd_atomic = id->theirs.initiator_depth,
        .max_rd_atomic = id->theirs.responder_resources,
        .timeout = 17,
        .retry_cnt = id->theirs.retry_count,
        .rnr_retry = id->theirs.rnr_retry_count,
    };
    if (state == IBV_QPS_INIT) return IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    if (!id->peer || id->state == REQUESTING) return 0;
    attributes->rq_psn = attributes->sq_psn =
        first_psn(id->state == REPLIED ? id->ours.qp_num : id->theirs.qp_num);
    if (state == IBV_QPS_RTR)
        return IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
               IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    return IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
           IBV_QP_MAX_QP_RD_ATOMIC;
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attributes, int *mask) {
    lock_device();
    *mask = attributes_for((struct id *)id, attributes);
    return finish(*mask ? 0 : EINVAL);
}

// For an id that owns its queue pair.
static int move_qp(struct id *id, enum ibv_qp_state state) {
    if (!id->cm.qp) return 0;
    struct ibv_qp_attr attributes = {.qp_state = state};
    int mask = state == IBV_QPS_ERR ? IBV_QP_STATE : attributes_for(id, &attributes);
    attributes.max_dest_rd_atomic = id->ours.responder_resources;
    attributes.max_rd_atomic = id->ours.initiator_depth;
    return modify_qp((struct qp *)id->cm.qp, &attributes, mask);
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    if (id->qp || !pd || pd->context != id->verbs) {
        errno = EINVAL;
        return -1;
    }
    if (!(id->qp = ibv_create_qp(pd, wanted))) return -1;
    id->pd = pd;
    lock_device();
    return finish(move_qp((struct id *)id, IBV_QPS_INIT));
}

void rdma_destroy_qp(struct rdma_cm_id *id) {
    ibv_destroy_qp(id->qp);
    id->qp = NULL;
}

// Making connections.

static int set_terms(struct id *id, const struct rdma_conn_param *terms, uint8_t room) {
    const struct ibv_device_attr *limits = &profile()->limits;
    if (!terms || terms->private_data_len > room || terms->responder_resources > limits->max_qp_rd_atom ||
        terms->initiator_depth > limits->max_qp_init_rd_atom)
        return refuse(RULE_beyond_limits, EINVAL);
    id->ours = *terms;
    if (id->cm.qp) id->ours.qp_num = id->cm.qp->qp_num;
    return 0;
}

static void request(struct id *active, const struct id *listener) {
    struct id *passive = create_id(listener->cm.channel, listener->cm.context);
    attach_to_device(passive, &listener->cm.route.addr.src_addr, listener->gid_index);
    passive->cm.route.addr.dst_storage = active->cm.route.addr.src_storage;
    // The request's path decides the class, whatever the listener has set.
    passive->traffic_class = active->traffic_class;
    passive->theirs = active->ours;
    passive->listener = listener;
    passive->state = REQUESTED;
    passive->peer = active;
    active->state = REQUESTING;
    active->peer = passive;
    announce(passive, RDMA_CM_EVENT_CONNECT_REQUEST, 0, &active->ours, REQUEST_BYTES);
}

// Only for an id that leaves its queue pair to the program, as Rocewell's do.
int rdma_connect(struct rdma_cm_id *cm, struct rdma_conn_param *terms) {
    struct id *id = (struct id *)cm;
    lock_device();
    if (cm->qp) return finish(EOPNOTSUPP);
    int error = id->state == IDLE ? set_terms(id, terms, REQUEST_BYTES) : EINVAL;
    if (error) return finish(error);
    const struct id *listener = owner_of(claim_address(&cm->route.addr.dst_addr), rdma_get_dst_port(cm));
    if (listener && listener->state == LISTENING) {
        request(id, listener);
    } else {
        id->state = REFUSED;
        announce(id, RDMA_CM_EVENT_REJECTED, REJECT_NO_LISTENER, NULL, REJECT_BYTES);
    }
    return finish(0);
}

static void establish(struct id *active) {
    active->state = active->peer->state = ESTABLISHED;
    announce(active->peer, RDMA_CM_EVENT_ESTABLISHED, 0, NULL, 0);
}

int rdma_accept(struct rdma_cm_id *cm, struct rdma_conn_param *terms) {
    struct id *id = (struct id *)cm;
    lock_device();
    int error = id->state == REQUESTED ? set_terms(id, terms, REPLY_BYTES) : EINVAL;
    if (!error) error = move_qp(id, IBV_QPS_RTR);
    if (!error) error = move_qp(id, IBV_QPS_RTS);
    if (error) return finish(error);
    id->state = ACCEPTED;
    id->peer->state = REPLIED;
    id->peer->theirs = id->ours;
    announce(id->peer, RDMA_CM_EVENT_CONNECT_RESPONSE, 0, &id->ours, REPLY_BYTES);
    if (!id->peer->cm.channel) establish(id->peer);
    return finish(0);
}

int rdma_establish(struct rdma_cm_id *cm) {
    struct id *id = (struct id *)cm;
    lock_device();
    if (id->state != REPLIED) return finish(EINVAL);
    establish(id);
    return finish(0);
}

// Ending them.

// Disconnects or rejects the peer, if there is one.
static void leave(struct id *id, const struct rdma_conn_param *rejection) {
    struct id *peer = id->peer;
    if (!peer) return;
    // The kernel reports nothing of a request that has not been accepted.
    if (id->state == ESTABLISHED) {
        announce(peer, RDMA_CM_EVENT_DISCONNECTED, 0, NULL, 0);
    } else if (peer->state != REQUESTED) {
        announce(peer, RDMA_CM_EVENT_REJECTED, REJECT_BY_CONSUMER, rejection, REJECT_BYTES);
    }
    id->state = peer->state = id->state == ESTABLISHED ? DISCONNECTED : REFUSED;
    id->peer = peer->peer = NULL;
}

int rdma_reject(struct rdma_cm_id *cm, const void *private_data, uint8_t length) {
    struct id *id = (struct id *)cm;
    lock_device();
    if ((id->state != REQUESTED && id->state != REPLIED) || length > REJECT_BYTES) return finish(EINVAL);
    leave(id, &(struct rdma_conn_param){.private_data = private_data, .private_data_len = length});
    return finish(0);
}

int rdma_disconnect(struct rdma_cm_id *cm) {
    struct id *id = (struct id *)cm;
    lock_device();
    int error = move_qp(id, IBV_QPS_ERR);
    if (id->state != ESTABLISHED) return finish(id->state == DISCONNECTED ? error : EINVAL);
    leave(id, NULL);
    announce(id, RDMA_CM_EVENT_DISCONNECTED, 0, NULL, 0);
    return finish(error);
}

static void retire(struct id *id) {
    leave(id, NULL);
    events_withdraw(events_of(id), &id->unacknowledged);
    ((struct cm_channel *)id->cm.channel)->users--;
    TAILQ_REMOVE(&ids, id, link);
}

int rdma_destroy_id(struct rdma_cm_id *cm) {
    struct id *id = (struct id *)cm;
    lock_device();
    retire(id);
    for (struct id *unseen = TAILQ_FIRST(&ids), *next; unseen; unseen = next) {
        next = TAILQ_NEXT(unseen, link);
        if (unseen->listener != id) continue;
        retire(unseen);
        free_object(CM_IDS, unseen);
    }
    unlock_device();
    if (!await_acknowledgements(&id->unacknowledged)) {
        errno = EBUSY;
        return -1;
    }
    free_object(CM_IDS, id);
    return 0;
}

// The hosts' side. Their callers hold the device's lock.

struct id *cm_connect_host(uint16_t port, uint8_t traffic_class, const struct rdma_conn_param *terms) {
    struct id *listener;
    TAILQ_FOREACH (listener, &ids, link) {
        if (listener->state != LISTENING || (port && rdma_get_src_port(&listener->cm) != htons(port)))
            continue;
        struct id *id = allocate(sizeof *id);
        id->cm.route.addr.src_storage = listener->cm.route.addr.src_storage;
        id->cm.route.addr.src_sin.sin_port = htons((uint16_t)(FIRST_FREE_PORT | terms->qp_num));
        id->traffic_class = traffic_class;
        id->ours = *terms;
        request(id, listener);
        return id;
    }
    return NULL;
}

enum host_connection cm_host_state(const struct id *id) {
    if (id->state == ESTABLISHED) return CONNECTED;
    return id->peer ? CONNECTING : ENDED;
}

void cm_disconnect_host(struct id *id) {
    leave(id, NULL);
    free(id);
}
