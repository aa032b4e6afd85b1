// What differs between devices. Paths name rdma-core's providers, or Linux's drivers/infiniband/hw.
// A limit marked "firmware" is in no source: it is a usual value, not read from a device.
#include "nic.h"

uint32_t power_of_two_from(uint32_t least) {
    uint32_t power = 1;
    while (power < least) power *= 2;
    return power;
}

static uint32_t as_asked(uint32_t entries) {
    return entries;
}

// providers/mlx5/verbs.c (create_cq) and srq.c: a power of two, of which one entry stays empty.
static uint32_t mlx5_size_cq_or_srq(uint32_t entries) {
    return power_of_two_from(entries + 1) - 1;
}

// providers/mlx5/verbs.c (mlx5_calc_sq_size): each send entry has room to bind a memory window, and the
// ring is a power of two of 64-byte blocks. So a deep queue with inline data is refused below max_qp_wr.
static bool mlx5_size_qp(struct ibv_qp_cap *cap) {
    enum { OVERHEAD = 192, INLINE_HEADER = 4, BLOCK = 64, ENTRY_MAX = 1024, BLOCKS_MAX = 32768 };
    if (cap->max_inline_data > ENTRY_MAX - OVERHEAD - INLINE_HEADER) return false;
    uint32_t payload = MAX(cap->max_send_sge * 16, INLINE_HEADER + cap->max_inline_data);
    uint32_t entry = roundup(OVERHEAD + payload, BLOCK);
    uint32_t ring = power_of_two_from(cap->max_send_wr * entry);
    cap->max_inline_data = entry - OVERHEAD - INLINE_HEADER;
    cap->max_send_wr = ring / entry;
    if (cap->max_recv_wr) cap->max_recv_wr = power_of_two_from(cap->max_recv_wr);
    return ring / BLOCK <= BLOCKS_MAX;
}

// providers/bnxt_re/main.h (bnxt_re_init_depth): with a recent kernel nothing is rounded up.
// providers/bnxt_re/bnxt_re-abi.h: BNXT_RE_MAX_INLINE_SIZE.
static bool bnxt_re_size_qp(struct ibv_qp_cap *cap) {
    return cap->max_inline_data <= 96;
}

// providers/irdma/uk.c (irdma_get_wqe_shift, irdma_get_sqdepth): a ring is a power of two of 32-byte
// quanta, some of them reserved, and an entry takes 1, 2, 4 or 8.
static uint32_t irdma_depth(uint32_t entries, uint32_t sges, uint32_t inline_bytes, uint32_t reserved) {
    uint32_t quanta = 8;
    if (sges < 8) quanta = 4;
    if (sges < 4 && inline_bytes <= 39) quanta = 2;
    if (sges < 2 && inline_bytes <= 8) quanta = 1;
    return (power_of_two_from(entries * quanta + reserved) - reserved) / quanta;
}

// providers/irdma/defs.h: IRDMA_SQ_RSVD and IRDMA_RQ_RSVD. user.h: IRDMA_MAX_INLINE_DATA_SIZE.
static bool irdma_size_qp(struct ibv_qp_cap *cap) {
    cap->max_send_wr = irdma_depth(cap->max_send_wr, cap->max_send_sge, cap->max_inline_data, 258);
    cap->max_recv_wr = irdma_depth(cap->max_recv_wr, cap->max_recv_sge, 0, 1);
    return cap->max_inline_data <= 101;
}

// All of mlx5's limits are the firmware's.
#define MLX5(profile_name, part, ports)                                     \
    {                                                                       \
        .name = profile_name, .device_name = "mlx5_0",                      \
        .limits = {.vendor_id = 0x2c9,                                      \
                   .vendor_part_id = part,                                  \
                   .phys_port_cnt = ports,                                  \
                   .max_qp_wr = 32768,                                      \
                   .max_sge = 30,                                           \
                   .max_sge_rd = 30,                                        \
                   .max_cqe = (1 << 22) - 1,                                \
                   .max_qp_rd_atom = 16,                                    \
                   .max_qp_init_rd_atom = 16,                               \
                   .max_srq = 1 << 23,                                      \
                   .max_srq_wr = 32767,                                     \
                   .max_srq_sge = 31},                                      \
        .gids_per_port = 255, .has_roce_v1 = true, .size_qp = mlx5_size_qp, \
        .size_cq_or_srq = mlx5_size_cq_or_srq,                              \
    }

static const struct profile profiles[] = {
    MLX5("connectx", 4125, 1),
    // With several planes, one device has many ports.
    MLX5("connectx8", 4131, 12),
    {
        .name = "broadcom",
        .device_name = "bnxt_re0",
        // hw/bnxt_re/qplib_sp.c, for entries of a fixed size. The sizes of a CQ and an SRQ are the
        // firmware's.
        .limits = {.vendor_id = 0x14e4,
                   .vendor_part_id = 0x1750,
                   .phys_port_cnt = 1,
                   .max_qp_wr = 65534,
                   .max_sge = 6,
                   .max_sge_rd = 6,
                   .max_cqe = (1 << 20) - 1,
                   .max_qp_rd_atom = 126,
                   .max_qp_init_rd_atom = 126,
                   .max_srq = 4096,
                   .max_srq_wr = 65534,
                   .max_srq_sge = 6},
        .gids_per_port = 256,
        .has_roce_v1 = true,
        // providers/bnxt_re/verbs.c (bnxt_re_poll_err_rcqe) frees the entry, and reports nothing.
        .drops_flushed_shared_receives = true,
        .size_qp = bnxt_re_size_qp,
        .size_cq_or_srq = as_asked,
    },
    {
        .name = "e810",
        .device_name = "irdma0",
        // hw/irdma/icrdma_hw.h. providers/irdma/umain.c offers shared receive queues only on later devices.
        // AMD's Pollara has none either: providers/ionic/ionic_verbs.c has no verb to create one.
        .limits = {.vendor_id = 0x8086,
                   .vendor_part_id = 0x1592,
                   .phys_port_cnt = 1,
                   .max_qp_wr = 4063,
                   .max_sge = 13,
                   .max_sge_rd = 13,
                   .max_cqe = (1 << 20) - 2,
                   .max_qp_rd_atom = 32,
                   .max_qp_init_rd_atom = 64},
        .gids_per_port = 32,
        .size_qp = irdma_size_qp,
        .size_cq_or_srq = as_asked,
    },
    {
        // No real device: every queue is smaller than a target would like.
        .name = "small",
        .device_name = "small0",
        .limits = {.phys_port_cnt = 1,
                   .max_qp_wr = 32,
                   .max_sge = 1,
                   .max_sge_rd = 1,
                   .max_cqe = 511,
                   .max_qp_rd_atom = 4,
                   .max_qp_init_rd_atom = 4,
                   .max_srq = 16,
                   .max_srq_wr = 15,
                   .max_srq_sge = 1},
        .gids_per_port = 32,
        .size_qp = bnxt_re_size_qp,
        .size_cq_or_srq = as_asked,
    },
};

static const struct profile *chosen;

__attribute__((constructor)) static void choose_profile(void) {
    const char *name = getenv("MODEL_NIC_PROFILE");
    for (size_t n = 0; n < COUNT(profiles); n++)
        if (!strcmp(profiles[n].name, name ? name : "connectx")) chosen = &profiles[n];
    if (!chosen) {
        fputs("model-nic: MODEL_NIC_PROFILE must be connectx, connectx8, broadcom, e810 or small\n", stderr);
        _Exit(2);
    }
}

const struct profile *profile(void) {
    return chosen;
}
