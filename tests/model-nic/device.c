// The device, its ports and GIDs, its contexts and their asynchronous events.
#include "nic.h"

#include <net/if.h>

// The header hides the exported function behind a macro.
#undef ibv_query_port

enum { ADDRESSES_MAX = 15 };

static struct ibv_device the_device = {.node_type = IBV_NODE_CA, .transport_type = IBV_TRANSPORT_IB};
static struct context shared_context;
// Every port has the first, a link-local address. The last port has the others too.
static union ibv_gid addresses[ADDRESSES_MAX] = {{.raw = {0xfe, 0x80, [15] = 1}}};
static uint32_t address_count = 1;

static bool open_context(struct context *context) {
    context->verbs =
        (struct ibv_context){.device = &the_device, .ops = data_path, .cmd_fd = -1, .num_comp_vectors = 8};
    return (context->verbs.async_fd = events_open(&context->events)) >= 0;
}

static void open_shared_context(void) {
    snprintf(the_device.name, sizeof the_device.name, "%s", profile()->device_name);
    snprintf(the_device.dev_name, sizeof the_device.dev_name, "uverbs0");
    if (!open_context(&shared_context)) abort();
}

struct ibv_context *cm_context(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_shared_context);
    return &shared_context.verbs;
}

struct ibv_device **(ibv_get_device_list)(int *count) {
    struct ibv_device **list = allocate(2 * sizeof *list);
    list[0] = cm_context()->device;
    if (count) *count = 1;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {
    free(list);
}

const char *ibv_get_device_name(struct ibv_device *which) {
    return which->name;
}

struct ibv_context *ibv_open_device(struct ibv_device *which UNUSED) {
    struct context *context = create_object(CONTEXTS, sizeof *context);
    if (open_context(context)) return &context->verbs;
    free_object(CONTEXTS, context);
    return NULL;
}

int ibv_close_device(struct ibv_context *verbs) {
    struct context *context = (struct context *)verbs;
    // The real call succeeds too, and the library's memory for those objects is lost.
    if (context->users) {
        violate(RULE_leak);
        return 0;
    }
    events_close(&context->events);
    free_object(CONTEXTS, context);
    return 0;
}

int ibv_query_device(struct ibv_context *context UNUSED, struct ibv_device_attr *limits) {
    *limits = profile()->limits;
    limits->max_mr_size = UINT64_MAX;
    limits->max_qp = limits->max_cq = limits->max_mr = limits->max_pd = 1 << 16;
    limits->device_cap_flags = IBV_DEVICE_MEM_MGT_EXTENSIONS;
    return 0;
}

static bool is_port(uint32_t port) {
    return port >= 1 && port <= profile()->limits.phys_port_cnt;
}

// The caller's structure may be an older and shorter one, so this sets fields one by one.
int ibv_query_port(struct ibv_context *context UNUSED, uint8_t port, struct _compat_ibv_port_attr *into) {
    struct ibv_port_attr *attributes = (struct ibv_port_attr *)into;
    if (!is_port(port)) return errno = EINVAL;
    attributes->state = IBV_PORT_ACTIVE;
    attributes->max_mtu = attributes->active_mtu = IBV_MTU_4096;
    attributes->gid_tbl_len = profile()->gids_per_port;
    attributes->max_msg_sz = 1 << 30;
    attributes->link_layer = IBV_LINK_LAYER_ETHERNET;
    return 0;
}

// Where a device has RoCEv1, each address has that GID first, and then the one for RoCEv2.
static uint32_t gids_per_address(void) {
    return profile()->has_roce_v1 ? 2 : 1;
}

int claim_address(const struct sockaddr *address) {
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
    if (address->sa_family == AF_INET) {
        memcpy(gid.raw + 12, &((const struct sockaddr_in *)address)->sin_addr, 4);
        if (gid.raw[12] != 127) return -1;
    } else {
        const struct in6_addr *ip = &((const struct sockaddr_in6 *)address)->sin6_addr;
        if (address->sa_family != AF_INET6 || !IN6_IS_ADDR_LOOPBACK(ip)) return -1;
        memcpy(gid.raw, ip, sizeof gid.raw);
    }
    uint32_t index = 0;
    while (index < address_count && memcmp(addresses[index].raw, gid.raw, sizeof gid.raw)) index++;
    if (index == ADDRESSES_MAX) return -1;
    if (index == address_count) addresses[address_count++] = gid;
    return (int)((index + 1) * gids_per_address() - 1);
}

static uint32_t gids_in_use(uint32_t port) {
    return (port == profile()->limits.phys_port_cnt ? address_count : 1) * gids_per_address();
}

static struct ibv_gid_entry gid_entry(uint32_t port, uint32_t index) {
    bool is_v2 = (index + 1) % gids_per_address() == 0;
    return (struct ibv_gid_entry){.gid = addresses[index / gids_per_address()],
                                  .gid_index = index,
                                  .port_num = port,
                                  .gid_type = is_v2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1,
                                  .ndev_ifindex = if_nametoindex("lo")};
}

int _ibv_query_gid_ex(struct ibv_context *context UNUSED, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t entry_size) {
    if (!is_port(port) || index >= (uint32_t)profile()->gids_per_port || flags || entry_size < sizeof *entry)
        return EINVAL;
    lock_device();
    bool is_used = index < gids_in_use(port);
    if (is_used) *entry = gid_entry(port, index);
    unlock_device();
    return is_used ? 0 : ENODATA;
}

// libibverbs/cmd_device.c passes the table as one attribute of an ioctl, whose length has 16 bits.
// The kernel refuses a table that is too small for the entries in use.
ssize_t _ibv_query_gid_table(struct ibv_context *context UNUSED, struct ibv_gid_entry *table, size_t room,
                             uint32_t flags, size_t entry_size) {
    if (flags || entry_size != sizeof *table || room > UINT16_MAX / entry_size) return -EINVAL;
    size_t count = 0;
    lock_device();
    for (uint32_t port = 1; is_port(port); port++)
        for (uint32_t index = 0; index < gids_in_use(port); index++, count++)
            if (count < room) table[count] = gid_entry(port, index);
    unlock_device();
    return count <= room ? (ssize_t)count : -EINVAL;
}

void raise_event(struct ibv_context *context, struct ibv_async_event event, atomic_int *unacknowledged) {
    events_add(&((struct context *)context)->events,
               &(struct event){.async = event, .unacknowledged = unacknowledged});
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *into) {
    struct events *events = &((struct context *)context)->events;
    while (events_wait(events)) {
        struct event *event = events_take(events);
        if (!event) continue;
        *into = event->async;
        free(event);
        return 0;
    }
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
    if (event->event_type == IBV_EVENT_CQ_ERR) {
        ((struct cq *)event->element.cq)->unacknowledged--;
    } else {
        ((struct qp *)event->element.qp)->unacknowledged--;
    }
}

const char *ibv_event_type_str(enum ibv_event_type kind) {
    switch (kind) {
    case IBV_EVENT_CQ_ERR:
        return "CQ error";
    case IBV_EVENT_QP_LAST_WQE_REACHED:
        return "last WQE reached";
    default:
        return "QP error";
    }
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    switch (status) {
    case IBV_WC_SUCCESS:
        return "success";
    case IBV_WC_WR_FLUSH_ERR:
        return "flushed";
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RNR_RETRY_EXC_ERR:
        return "retries exceeded";
    default:
        return "a violation, which the model NIC's report names";
    }
}
