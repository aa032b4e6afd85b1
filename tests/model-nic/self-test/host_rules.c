// The hosts' rules, broken by a target that gets no further than the Connect command.
#include "fixture.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { COMMAND_BYTES = 64, RESPONSE_BYTES = 16, CONNECT_DATA_BYTES = 1024, HOST_READ_DEPTH = 16 };
enum { DATA_OFFSET = 4096, RESPONSE_OFFSET = 2048 };

static struct rdma_event_channel *channel;
static FILE *control;
static struct rdma_cm_id *connection;
static struct ibv_cq *cq;

static struct rdma_cm_id *await_event(enum rdma_cm_event_type kind) {
    struct rdma_cm_event *event;
    CHECK(!rdma_get_cm_event(channel, &event) && event->event == kind);
    struct rdma_cm_id *id = event->id;
    rdma_ack_cm_event(event);
    return id;
}

// Accepts a host, and returns a READ of its Connect command's data.
static struct ibv_send_wr accept_host(uint8_t read_depth) {
    CHECK(dprintf(fileno(control), "connect nqn=any\n") > 0);
    connection = await_event(RDMA_CM_EVENT_CONNECT_REQUEST);
    struct ibv_qp_init_attr wanted = {
        .send_cq = cq,
        .recv_cq = cq,
        .qp_type = IBV_QPT_RC,
        .cap = {.max_send_wr = 32, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1}};
    CHECK(!rdma_create_qp(connection, pd, &wanted) && !post_receive(connection->qp, piece(0, COMMAND_BYTES)));
    CHECK(!rdma_accept(connection, &(struct rdma_conn_param){.initiator_depth = read_depth}));
    await_event(RDMA_CM_EVENT_ESTABLISHED);
    while (next_status(cq) != IBV_WC_SUCCESS) usleep(100);
    struct ibv_send_wr read = {.opcode = IBV_WR_RDMA_READ, .send_flags = IBV_SEND_SIGNALED};
    memcpy(&read.wr.rdma.remote_addr, memory + 24, 8);
    memcpy(&read.wr.rdma.rkey, memory + 35, 4);
    return read;
}

// Whether the work ends with this status, and the host then gives up.
static bool ends_with(struct ibv_send_wr work, struct ibv_sge sge, int status) {
    char reply[256];
    CHECK(!post_send(connection->qp, work, sge));
    bool is_as_expected = next_status(cq) == status;
    CHECK(fgets(reply, sizeof reply, control) && strstr(reply, "\"ok\": false"));
    await_event(RDMA_CM_EVENT_DISCONNECTED);
    rdma_destroy_qp(connection);
    CHECK(!rdma_destroy_id(connection));
    return is_as_expected;
}

static void start_listening(void) {
    struct rdma_cm_id *listener;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    channel = rdma_create_event_channel();
    CHECK(!rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP));
    CHECK(!rdma_bind_addr(listener, (struct sockaddr *)&address) && !rdma_listen(listener, 1));

    struct sockaddr_un path = {.sun_family = AF_UNIX};
    snprintf(path.sun_path, sizeof path.sun_path, "%s", getenv("MODEL_NIC_CONTROL"));
    control = fdopen(socket(AF_UNIX, SOCK_STREAM, 0), "r");
    CHECK(control && !connect(fileno(control), (struct sockaddr *)&path, sizeof path));
    cq = ibv_create_cq(context, 64, NULL, NULL, 0);
}

void test_host_rules(void) {
    const struct ibv_sge data = piece(DATA_OFFSET, CONNECT_DATA_BYTES),
                         response = piece(RESPONSE_OFFSET, RESPONSE_BYTES);
    const struct ibv_send_wr respond = {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED};
    start_listening();

    struct ibv_send_wr work = accept_host(HOST_READ_DEPTH);
    work.wr.rdma.rkey ^= 1 << 16;
    BREAKS("remote_key", ends_with(work, data, IBV_WC_REM_ACCESS_ERR));
    work = accept_host(HOST_READ_DEPTH);
    work.opcode = IBV_WR_RDMA_WRITE;
    BREAKS("remote_access", ends_with(work, data, IBV_WC_REM_ACCESS_ERR));
    work = accept_host(HOST_READ_DEPTH);
    work.wr.rdma.remote_addr++;
    BREAKS("remote_bounds", ends_with(work, data, IBV_WC_REM_ACCESS_ERR));
    BREAKS("read_depth", ends_with(accept_host(0), data, IBV_WC_REM_INV_REQ_ERR));

    // Zeroes are a successful response to command 0.
    memset(memory + RESPONSE_OFFSET, 0, RESPONSE_BYTES);
    accept_host(HOST_READ_DEPTH);
    BREAKS("short_transfer", ends_with(respond, response, IBV_WC_SUCCESS));
    accept_host(HOST_READ_DEPTH);
    BREAKS("bad_response",
           ends_with(respond, piece(RESPONSE_OFFSET, RESPONSE_BYTES - 1), IBV_WC_REM_INV_REQ_ERR));
    memory[RESPONSE_OFFSET + 12] = 1;
    accept_host(HOST_READ_DEPTH);
    BREAKS("bad_response", ends_with(respond, response, IBV_WC_REM_INV_REQ_ERR));
}
