// A queue of events behind a descriptor: the device's, a completion channel's or the connection manager's.
#include "nic.h"

#include <sys/eventfd.h>
#include <unistd.h>

int events_open(struct events *events) {
    pthread_mutex_init(&events->lock, NULL);
    TAILQ_INIT(&events->queue);
    return events->descriptor = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
}

void events_close(struct events *events) {
    events_withdraw(events, NULL);
    close(events->descriptor);
}

void events_add(struct events *events, const struct event *event) {
    struct event *copy = allocate(sizeof *copy);
    *copy = *event;
    pthread_mutex_lock(&events->lock);
    TAILQ_INSERT_TAIL(&events->queue, copy, link);
    pthread_mutex_unlock(&events->lock);
    eventfd_write(events->descriptor, 1);
}

bool events_wait(struct events *events) {
    eventfd_t one;
    return eventfd_read(events->descriptor, &one) == 0;
}

struct event *events_take(struct events *events) {
    pthread_mutex_lock(&events->lock);
    struct event *event = TAILQ_FIRST(&events->queue);
    if (event) {
        TAILQ_REMOVE(&events->queue, event, link);
        ++*event->unacknowledged;
    }
    pthread_mutex_unlock(&events->lock);
    return event;
}

// NULL withdraws every object's.
void events_withdraw(struct events *events, const atomic_int *unacknowledged) {
    pthread_mutex_lock(&events->lock);
    for (struct event *event = TAILQ_FIRST(&events->queue), *next; event; event = next) {
        next = TAILQ_NEXT(event, link);
        if (unacknowledged && event->unacknowledged != unacknowledged) continue;
        TAILQ_REMOVE(&events->queue, event, link);
        free(event);
    }
    pthread_mutex_unlock(&events->lock);
}

// The real libraries wait for ever.
bool await_acknowledgements(const atomic_int *unacknowledged) {
    enum { STEPS = 300, STEP_US = 10000 };
    for (int step = 0; step<STEPS && * unacknowledged> 0; step++) usleep(STEP_US);
    if (*unacknowledged <= 0) return true;
    violate(RULE_unacknowledged_event);
    return false;
}
