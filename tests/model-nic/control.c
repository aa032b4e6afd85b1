// The control socket: a line of `VERB key=value ...` in, and a line of JSON out.
#include "host.h"

#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { WORDS_MAX = 16, LINE_BYTES = 1024 };

static int listener = -1;
static atomic_int wake_ups = -1;
// The process that listened. Its children write no report.
static pid_t owner;

void wake_control(void) {
    if (wake_ups >= 0) eventfd_write(wake_ups, 1);
}

bool await_wake_up(void) {
    eventfd_t count;
    return poll(&(struct pollfd){.fd = wake_ups, .events = POLLIN}, 1, 1000) > 0 &&
           eventfd_read(wake_ups, &count) == 0;
}

bool await(bool (*holds)(void *), void *argument, int seconds) {
    for (;; seconds -= !await_wake_up()) {
        lock_device();
        bool is_over = holds(argument);
        unlock_device();
        if (is_over || seconds <= 0) return is_over;
    }
}

// Each word is struck out as it is used, so that one which is left is an error.
struct request {
    char *words[WORDS_MAX];
    size_t count;
    const char *error;
};

static const char *text(struct request *request, const char *key) {
    size_t length = strlen(key);
    for (size_t n = 0; n < request->count; n++) {
        char *word = request->words[n];
        if (strncmp(word, key, length) || word[length] != '=') continue;
        request->words[n] = request->words[--request->count];
        return word + length + 1;
    }
    return NULL;
}

static double number(struct request *request, const char *key, double otherwise, double least, double most) {
    const char *digits = text(request, key);
    if (!digits) return otherwise;
    char *end;
    double value = strtod(digits, &end);
    if (end != digits && !*end && value >= least && value <= most) return value;
    request->error = "a value is no number, or is out of range";
    return otherwise;
}

static bool flag(struct request *request, const char *key) {
    return number(request, key, 0, 0, 1) != 0;
}

static const char *fault_in(const struct request *request) {
    return request->count ? "a key is unknown or repeated" : request->error;
}

static const char *handle_connect(struct host *host, struct request *request, FILE *out) {
    struct connect_options options;
    options.nqn = text(request, "nqn");
    options.nsid = (uint32_t)number(request, "nsid", 1, 1, UINT32_MAX);
    options.port = (uint16_t)number(request, "port", 0, 1, UINT16_MAX);
    options.queues = (uint16_t)number(request, "queues", 1, 1, HOST_QUEUES_MAX);
    options.depth = (uint16_t)number(request, "depth", 127, 1, HOST_DEPTH_MAX);
    options.traffic_class = (uint8_t)number(request, "traffic_class", 0, 0, UINT8_MAX);
    if (!options.nqn || strlen(options.nqn) >= NQN_BYTES) return "nqn is missing or too long";
    const char *error = fault_in(request);
    if (!error) error = connect_host(host, &options);
    if (!error)
        fprintf(out,
                ", \"blocks\": %" PRIu64
                ", \"block_size\": %u, \"in_capsule_max\": %u, \"transfer_max\": %" PRIu64,
                host->blocks, 1U << host->block_shift, host->in_capsule_max, host->transfer_max);
    return error;
}

static const char *handle_start(struct host *host, struct request *request, FILE *out UNUSED) {
    struct load load = {0};
    load.size = (uint32_t)number(request, "size", 4096, 1, UINT32_MAX);
    load.write_percent = (uint32_t)number(request, "writes", 0, 0, 100);
    load.depth = (uint32_t)number(request, "depth", 0, 1, HOST_DEPTH_MAX);
    load.span = (uint64_t)number(request, "span", 0, 1, 1e18);
    load.ios_per_queue = (uint64_t)number(request, "ios", 0, 1, 1e18);
    load.duration_ns = (uint64_t)(number(request, "seconds", load.ios_per_queue ? 1e6 : 2, 0, 1e6) * 1e9);
    load.is_sequential = flag(request, "sequential");
    load.is_verified = flag(request, "verify");
    load.is_fetched = flag(request, "fetch");
    return fault_in(request) ? fault_in(request) : start_load(host, load);
}

static const char *handle_wait(struct host *host, struct request *request, FILE *out) {
    const char *error = fault_in(request) ? fault_in(request) : await_load(host);
    if (!error) {
        fputs(", ", out);
        write_load_result(host, out);
    }
    return error;
}

static const char *handle_run(struct host *host, struct request *request, FILE *out) {
    const char *error = handle_start(host, request, out);
    return error ? error : handle_wait(host, request, out);
}

static const char *handle_disconnect(struct host *host, struct request *request, FILE *out UNUSED) {
    bool is_abrupt = flag(request, "abrupt");
    return fault_in(request) ? fault_in(request) : disconnect_host(host, is_abrupt);
}

static const char *handle_stall(struct host *host, struct request *request, FILE *out UNUSED) {
    return fault_in(request) ? fault_in(request) : stall_host(host);
}

static const char *handle_report(struct host *host UNUSED, struct request *request, FILE *out) {
    fputs(", ", out);
    write_report(out);
    return fault_in(request);
}

static const struct {
    const char *verb;
    // Writes the reply's fields, each after a comma.
    const char *(*handle)(struct host *host, struct request *request, FILE *out);
} handlers[] = {
    {"connect", handle_connect}, {"start", handle_start},           {"wait", handle_wait},
    {"run", handle_run},         {"disconnect", handle_disconnect}, {"report", handle_report},
    {"stall", handle_stall},
};

static const char *handle(char *line, FILE *out) {
    struct request request = {0};
    char *rest, *verb = strtok_r(line, " \r\n", &rest);
    if (!verb) return "the request is empty";
    for (char *word; (word = strtok_r(NULL, " \r\n", &rest));) {
        if (request.count == WORDS_MAX) return "there are too many keys";
        request.words[request.count++] = word;
    }
    struct host *host = &hosts[(int)number(&request, "host", 0, 0, HOSTS_MAX - 1)];
    for (size_t n = 0; n < COUNT(handlers); n++)
        // cppcheck-suppress returnDanglingLifetime ; every error is a literal
        if (!strcmp(verb, handlers[n].verb)) return handlers[n].handle(host, &request, out);
    return "the verb is unknown";
}

// The fields are gathered in memory, so that a client that does not read holds no lock.
static void answer(char *line, int descriptor) {
    char *fields = NULL;
    size_t length;
    FILE *out = open_memstream(&fields, &length);
    if (!out) abort();
    const char *error = handle(line, out);
    fclose(out);
    if (error) {
        dprintf(descriptor, "{\"ok\": false, \"error\": \"%s\"}\n", error);
    } else {
        dprintf(descriptor, "{\"ok\": true%s}\n", fields);
    }
    free(fields);
}

static void *serve(void *argument UNUSED) {
    pthread_setname_np(pthread_self(), "model-nic");
    for (int client; (client = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        FILE *in = fdopen(client, "r");
        if (!in) abort();
        for (char line[LINE_BYTES]; fgets(line, sizeof line, in);) answer(line, client);
        fclose(in);
    }
    perror("model-nic: the control socket has failed");
    return NULL;
}

static bool listen_at(const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path) {
        errno = ENAMETOOLONG;
        return false;
    }
    strcpy(address.sun_path, path);
    // A target that was killed has left its socket.
    unlink(path);
    listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    return listener >= 0 && bind(listener, (struct sockaddr *)&address, sizeof address) == 0 &&
           listen(listener, 16) == 0;
}

static void start_thread(void) {
    owner = getpid();
    const char *path = getenv("MODEL_NIC_CONTROL");
    if (!path) return;
    if ((wake_ups = eventfd(0, EFD_CLOEXEC)) < 0 || !listen_at(path)) {
        fprintf(stderr, "model-nic: cannot listen at %s: %s\n", path, strerror(errno));
        _Exit(2);
    }
    // The target's signals are for its own threads, and a client that has gone must not raise SIGPIPE.
    sigset_t all, before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, serve, NULL)) abort();
    pthread_detach(thread);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void start_control(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_thread);
}

__attribute__((destructor)) static void write_last_report(void) {
    const char *path = getenv("MODEL_NIC_REPORT");
    FILE *file = path && owner == getpid() ? fopen(path, "we") : NULL;
    if (!file) return;
    answer((char[]){"report"}, fileno(file));
    fclose(file);
}
