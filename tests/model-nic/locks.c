// Who may touch what, and when the NIC runs.
//
// The NIC has no thread. It runs on the thread that polls a completion queue, under that queue's lock, so
// two cores share nothing that either writes. Everything else takes the device's lock, which is all of them.
#include "nic.h"

#include <time.h>

struct device device = {.cqs = TAILQ_HEAD_INITIALIZER(device.cqs),
                        .srqs = TAILQ_HEAD_INITIALIZER(device.srqs)};

static struct {
    _Alignas(128) pthread_mutex_t lock;
    // A mutex is not fair, so without this a core that polls would keep its queue's lock for ever.
    atomic_bool is_taken;
    uint64_t clock_ns;
} shared = {.lock = PTHREAD_MUTEX_INITIALIZER};

uint64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

// Two readings of the clock leave out the cost of one. The least of several tries never credits too much.
__attribute__((constructor)) static void measure_clock(void) {
    enum { TRIES = 16, READINGS = 64 };
    shared.clock_ns = UINT64_MAX;
    for (int try = 0; try < TRIES; try++) {
        uint64_t first = now_ns(), last = first;
        for (int reading = 0; reading < READINGS; reading++) last = now_ns();
        shared.clock_ns = MIN(shared.clock_ns, (last - first) / READINGS);
    }
}

void run_cq(struct cq *cq) {
    uint64_t start = now_ns();
    struct qp *qp;
    do {
        cq->has_work = false;
        TAILQ_FOREACH (qp, &cq->qps, link) run_qp(qp, start);
    } while (cq->has_work);
    // Each takes its turn to be first, for when shared receives are short.
    if ((qp = TAILQ_FIRST(&cq->qps))) {
        TAILQ_REMOVE(&cq->qps, qp, link);
        TAILQ_INSERT_TAIL(&cq->qps, qp, link);
    }
    cq->model_ns += now_ns() - start + shared.clock_ns;
}

void lock_device(void) {
    struct cq *cq;
    pthread_mutex_lock(&shared.lock);
    shared.is_taken = true;
    TAILQ_FOREACH (cq, &device.cqs, link) pthread_mutex_lock(&cq->lock);
}

// One queue pair's failure is work for its peer, so this goes round until nothing is left.
static void run_device(void) {
    struct cq *cq;
    for (bool again = true; again;) {
        again = false;
        TAILQ_FOREACH (cq, &device.cqs, link) {
            if (!cq->has_work) continue;
            run_cq(cq);
            again = true;
        }
    }
}

void unlock_device(void) {
    struct cq *cq;
    int error = errno;
    TAILQ_FOREACH (cq, &device.cqs, link) cq->has_work |= cq->needs_device_lock;
    run_device();
    TAILQ_FOREACH (cq, &device.cqs, link) pthread_mutex_unlock(&cq->lock);
    shared.is_taken = false;
    pthread_mutex_unlock(&shared.lock);
    errno = error;
}

struct cq *lock_cq(struct cq *cq) {
    if (cq) {
        if (shared.is_taken) {
            pthread_mutex_lock(&shared.lock);
            pthread_mutex_unlock(&shared.lock);
        }
        pthread_mutex_lock(&cq->lock);
        if (!cq->needs_device_lock) return cq;
        pthread_mutex_unlock(&cq->lock);
    }
    lock_device();
    return NULL;
}

void unlock_cq(struct cq *locked) {
    if (!locked) {
        unlock_device();
        return;
    }
    // Nobody need poll an armed queue, so its work cannot wait for that.
    if (locked->is_armed && locked->has_work) run_cq(locked);
    pthread_mutex_unlock(&locked->lock);
}
