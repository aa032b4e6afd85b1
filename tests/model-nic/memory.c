// Protection domains and registered memory.
#include "nic.h"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

// The header hides the exported function behind a macro.
#undef ibv_reg_mr

// A key is an index, and a byte that changes each time that the index is used.
enum { MRS_MAX = 1 << 16, VARIANT_BITS = 8 };
static struct mr *mrs[MRS_MAX];
static uint32_t registrations;

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct pd *pd = create_object(PDS, sizeof *pd);
    pd->verbs.context = context;
    ((struct context *)context)->users++;
    return &pd->verbs;
}

int ibv_dealloc_pd(struct ibv_pd *pd) {
    if (((struct pd *)pd)->users) return refuse(RULE_object_in_use, EBUSY);
    ((struct context *)pd->context)->users--;
    free_object(PDS, pd);
    return 0;
}

// Linux's ib_check_mr_access. A driver ignores the optional flags that it does not know.
static bool is_valid_access(unsigned access) {
    unsigned known = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
                     IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
    return !(access & ~known) && (!(access & IBV_ACCESS_REMOTE_WRITE) || (access & IBV_ACCESS_LOCAL_WRITE));
}

// Pinning faults every page in, so a target meets no page fault later. A kernel before 5.14 says EINVAL.
static bool fault_in(void *address, size_t length, unsigned access) {
    size_t offset = (uintptr_t)address % (size_t)getpagesize();
    int advice = access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    return madvise((char *)address - offset, length + offset, advice) == 0 || errno == EINVAL;
}

static bool prefers_a_node(void) {
    int mode = MPOL_DEFAULT;
    return syscall(SYS_get_mempolicy, &mode, NULL, 0UL, NULL, 0UL) == 0 && mode == MPOL_PREFERRED;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova,
                                unsigned access) {
    int error = 0;
    if (!length || !is_valid_access(access)) error = EINVAL;
    if (!error && !fault_in(address, length, access)) error = EFAULT;
    if (error) {
        refuse(RULE_bad_registration, error);
        return NULL;
    }
    struct mr *mr = NULL;
    lock_device();
    if (device.live[MRS] < MRS_MAX) {
        do registrations++;
        while (mrs[registrations % MRS_MAX]);
        uint32_t index = registrations % MRS_MAX,
                 key = index << VARIANT_BITS | (uint8_t)(registrations / MRS_MAX + 1);
        mr = mrs[index] = create_object(MRS, sizeof *mr);
        mr->verbs = (struct ibv_mr){
            .context = pd->context, .pd = pd, .addr = address, .length = length, .lkey = key, .rkey = key};
        mr->iova = iova;
        mr->access = access;
        mr->is_placed = prefers_a_node();
        ((struct pd *)pd)->users++;
    } else {
        refuse(RULE_beyond_limits, ENOMEM);
    }
    unlock_device();
    return (struct ibv_mr *)mr;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access) {
    return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, (unsigned)access);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    lock_device();
    mrs[mr->lkey >> VARIANT_BITS] = NULL;
    ((struct pd *)mr->pd)->users--;
    free_object(MRS, mr);
    unlock_device();
    return 0;
}

const struct mr *next_mr(size_t *cursor) {
    while (*cursor < MRS_MAX)
        if (mrs[(*cursor)++]) return mrs[*cursor - 1];
    return NULL;
}

static bool deny(enum side side, enum rule local, enum rule remote) {
    violate(side == LOCAL ? local : remote);
    return false;
}

bool reach(struct buffer *buffer, const struct ibv_pd *pd, struct ibv_sge sge, enum side side,
           unsigned access) {
    // InfiniBand C9-88: an empty transfer checks no key.
    if (!sge.length) return true;
    const struct mr *mr = mrs[(sge.lkey >> VARIANT_BITS) % MRS_MAX];
    if (!mr || mr->verbs.lkey != sge.lkey) return deny(side, RULE_local_key, RULE_remote_key);
    if (mr->verbs.pd != pd) return deny(side, RULE_local_domain, RULE_remote_domain);
    if (access & ~mr->access) return deny(side, RULE_local_access, RULE_remote_access);
    uint64_t offset = sge.addr - mr->iova;
    if (offset > mr->verbs.length || sge.length > mr->verbs.length - offset)
        return deny(side, RULE_local_bounds, RULE_remote_bounds);
    append(buffer, (char *)mr->verbs.addr + offset, sge.length);
    return true;
}

void copy_buffer(const struct buffer *to, const struct buffer *from) {
    size_t written = 0, read = 0;
    for (uint32_t target = 0, source = 0; target < to->count && source < from->count;) {
        const struct iovec *into = &to->parts[target], *out_of = &from->parts[source];
        size_t length = MIN(into->iov_len - written, out_of->iov_len - read);
        memmove((char *)into->iov_base + written, (char *)out_of->iov_base + read, length);
        written += length;
        read += length;
        if (written == into->iov_len) target++, written = 0;
        if (read == out_of->iov_len) source++, read = 0;
    }
}
