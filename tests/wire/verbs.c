/* The wire as libibverbs: the functions that oxccl calls, on rdma-core's own structs.
 *
 * A call that an adapter's driver would refuse fails. One thread at a time may use a completion queue and
 * its queue pairs.
 */
#include "wire.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#pragma GCC visibility push(default)
#include <infiniband/verbs.h>
#pragma GCC visibility pop
#undef ibv_query_port

/* A sleeper has to poll for bytes to move, so its channel wakes it after this many nanoseconds. */
enum { WAKE_DELAY = 100000 };
enum { GID_TABLE = 8, PKEY_TABLE = 8, MAX_WORK = 32768 };

/* Each of these starts with the struct that the caller sees. */
typedef struct {
    struct ibv_context verbs;
    Device *device;
    /* What the events so far have told. */
    Condition reported;
    /* The queue pair that QUEUE_FATAL strikes. */
    struct ibv_qp *_Atomic newest;
} Context;

typedef struct {
    struct ibv_comp_channel verbs;
    atomic_bool is_armed;
} Channel;

typedef struct {
    struct ibv_mr verbs;
    Region *region;
} MemoryRegion;

typedef struct QueuePair {
    struct ibv_qp verbs;
    Queue queue;
    Address address;
    uint32_t max_inline;
    struct QueuePair *next;
} QueuePair;

typedef struct {
    struct ibv_cq verbs;
    QueuePair *pairs;
} CompletionQueue;

static struct ibv_device devices[MAX_DEVICES];

#define NEW(type, ...) ((type *)memcpy(malloc(sizeof(type)), &(type){__VA_ARGS__}, sizeof(type)))

static void *refuse(int error) {
    errno = error;
    return NULL;
}

static Description *description(struct ibv_context *context) { return &((Context *)context)->device->is; }

static unsigned remote_access(unsigned flags) {
    return (flags & IBV_ACCESS_REMOTE_WRITE ? REMOTE_WRITE : 0) | (flags & IBV_ACCESS_REMOTE_READ ? REMOTE_READ : 0);
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **bad) {
    QueuePair *pair = (QueuePair *)qp;
    for (; (*bad = request); request = request->next) {
        enum ibv_wr_opcode code = request->opcode;
        bool is_known = code == IBV_WR_SEND || code == IBV_WR_RDMA_WRITE || code == IBV_WR_RDMA_READ;
        if (qp->state != IBV_QPS_RTS || request->num_sge != 1 || !is_known) return EINVAL;
        Work work = {
            .id = request->wr_id,
            .operation = code == IBV_WR_SEND ? SEND : code == IBV_WR_RDMA_WRITE ? WRITE : READ,
            .address = request->sg_list->addr,
            .bytes = request->sg_list->length,
            .key = request->sg_list->lkey,
            .remote_address = request->wr.rdma.remote_addr,
            .remote_key = request->wr.rdma.rkey,
            .is_signalled = request->send_flags & IBV_SEND_SIGNALED,
            .is_inline = request->send_flags & IBV_SEND_INLINE,
        };
        if (work.is_inline && work.bytes > pair->max_inline) return ENOMEM;
        if (work.is_inline) memcpy(work.inline_bytes, (void *)work.address, work.bytes);
        if (!queue_post(&pair->queue, &work)) return ENOMEM;
    }
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **bad) {
    for (; (*bad = request); request = request->next) {
        if (qp->state == IBV_QPS_RESET || request->num_sge != 1) return EINVAL;
        const struct ibv_sge *room = request->sg_list;
        Work work = {request->wr_id, room->addr, room->length, .key = room->lkey, .operation = RECEIVE};
        work.is_signalled = true;
        if (!queue_post(&((QueuePair *)qp)->queue, &work)) return ENOMEM;
    }
    return 0;
}

static const struct {
    enum ibv_wc_status code;
    const char *words;
} STATUSES[] = {
    [DONE] = {IBV_WC_SUCCESS, "success"},
    [FLUSHED] = {IBV_WC_WR_FLUSH_ERR, "flushed"},
    [NO_ANSWER] = {IBV_WC_RETRY_EXC_ERR, "out of retries"},
    [BAD_LOCAL_KEY] = {IBV_WC_LOC_PROT_ERR, "bad local key"},
    [ACCESS_REFUSED] = {IBV_WC_REM_ACCESS_ERR, "access refused"},
    [TOO_LONG] = {IBV_WC_LOC_LEN_ERR, "too long"},
};

const char *ibv_wc_status_str(enum ibv_wc_status code) {
    for (Status status = DONE; status <= TOO_LONG; status++)
        if (STATUSES[status].code == code) return STATUSES[status].words;
    return "unknown";
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *completions) {
    static const enum ibv_wc_opcode CODES[] = {IBV_WC_SEND, IBV_WC_RDMA_WRITE, IBV_WC_RDMA_READ, IBV_WC_RECV};
    int count = 0;
    for (QueuePair *pair = ((CompletionQueue *)cq)->pairs; pair; pair = pair->next) {
        queue_progress(&pair->queue);
        for (const Work *work; count < room && (work = queue_completion(&pair->queue));) {
            if (work->status == DONE && !work->is_signalled) continue;
            completions[count++] = (struct ibv_wc){
                .wr_id = work->id,
                .status = STATUSES[work->status].code,
                .opcode = CODES[work->operation],
                .byte_len = work->bytes,
                .qp_num = pair->verbs.qp_num,
            };
        }
    }
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
    if (!cq->channel || atomic_exchange(&((Channel *)cq->channel)->is_armed, true)) return 0;
    return timerfd_settime(cq->channel->fd, 0, &(struct itimerspec){.it_value.tv_nsec = WAKE_DELAY}, NULL);
}

int ibv_fork_init(void) { return 0; }

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = calloc(device_count() + 1, sizeof *list);
    for (int index = 0; index < device_count(); index++) list[index] = &devices[index];
    if (count) *count = device_count();
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

const char *ibv_get_device_name(struct ibv_device *device) { return own_device(device - devices)->is.name; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    int events = eventfd(0, EFD_CLOEXEC);
    if (events < 0) return NULL;
    struct ibv_context verbs = {
        .device = device,
        .ops = {.poll_cq = poll_cq, .req_notify_cq = req_notify_cq, .post_send = post_send, .post_recv = post_recv},
        .async_fd = events,
    };
    Device *own = own_device(device - devices);
    return &NEW(Context, verbs, own, own->condition == DOWN ? DOWN : UP)->verbs;
}

int ibv_close_device(struct ibv_context *context) {
    close(context->async_fd);
    free(context);
    return 0;
}

/* It never waits, so a caller that has left the descriptor blocking is refused. */
int ibv_get_async_event(struct ibv_context *verbs, struct ibv_async_event *event) {
    static const enum ibv_event_type TYPES[] = {
        [UP] = IBV_EVENT_PORT_ACTIVE,
        [DOWN] = IBV_EVENT_PORT_ERR,
        [QUEUE_FATAL] = IBV_EVENT_QP_FATAL,
        [DEVICE_FATAL] = IBV_EVENT_DEVICE_FATAL,
    };
    Context *context = (Context *)verbs;
    Condition condition = context->device->condition;
    if (condition == CUT) condition = UP;
    errno = fcntl(verbs->async_fd, F_GETFL) & O_NONBLOCK ? EAGAIN : EDEADLK;
    if (errno == EDEADLK || condition == context->reported) return -1;
    context->reported = condition;
    *event = (struct ibv_async_event){.element.port_num = 1, .event_type = TYPES[condition]};
    return condition == QUEUE_FATAL && !(event->element.qp = context->newest) ? -1 : 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *older) {
    if (port != 1) return EINVAL;
    const Description *is = description(context);
    struct ibv_port_attr attributes = {
        .state = ((Context *)context)->device->condition == DOWN ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = GID_TABLE,
        .pkey_tbl_len = is->lid ? PKEY_TABLE : 1,
        .lid = is->lid,
        .link_layer = is->lid ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET,
        .flags = is->needs_grh || !is->lid ? IBV_QPF_GRH_REQUIRED : 0,
    };
    memcpy(older, &attributes, offsetof(struct ibv_port_attr, port_cap_flags2));
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey) {
    if (port != 1 || index < 0 || index >= PKEY_TABLE) return -1;
    *pkey = index < MAX_PKEYS ? htons(description(context)->pkeys[index]) : 0;
    return 0;
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
                      uint32_t flags, size_t entry_bytes) {
    const Description *is = description(context);
    if (port != 1 || entry_bytes < sizeof *entry) return EINVAL;
    if (index >= is->gid_count) return ENODATA;
    *entry = (struct ibv_gid_entry){.gid_index = index, .port_num = 1};
    entry->gid_type = is->lid ? IBV_GID_TYPE_IB : IBV_GID_TYPE_ROCE_V2;
    memcpy(&entry->gid, &is->gids[index], sizeof entry->gid);
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room, uint32_t flags,
                             size_t entry_bytes) {
    unsigned count = description(context)->gid_count;
    if (room < count || entry_bytes != sizeof *entries) return -EINVAL;
    for (unsigned index = 0; index < count; index++)
        _ibv_query_gid_ex(context, 1, index, &entries[index], flags, entry_bytes);
    return count;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) { return NEW(struct ibv_pd, .context = context); }

int ibv_dealloc_pd(struct ibv_pd *pd) {
    free(pd);
    return 0;
}

static struct ibv_mr *pin(struct ibv_pd *pd, uint64_t start, size_t bytes, unsigned flags) {
    if (flags & IBV_ACCESS_REMOTE_WRITE && !(flags & IBV_ACCESS_LOCAL_WRITE)) return refuse(EINVAL);
    Region *region = region_open(pd, start, bytes, remote_access(flags));
    if (!region) return NULL;
    struct ibv_mr verbs = {pd->context, pd, (void *)start, bytes, .lkey = region->key, .rkey = region->key};
    return &NEW(MemoryRegion, verbs, region)->verbs;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *start, size_t bytes, uint64_t iova, unsigned flags) {
    if (iova != (uint64_t)start) return refuse(EOPNOTSUPP);
    if (is_gpu_memory(iova) && description(pd->context)->gpu_memory != BY_PEERMEM) return refuse(EFAULT);
    return pin(pd, iova, bytes, flags);
}

/* The CPU cannot map a GPU's dma-buf, so `iova` must be the memory's address on the GPU. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t bytes, uint64_t iova, int fd, int flags) {
    if (description(pd->context)->gpu_memory != BY_DMA_BUF) return refuse(EOPNOTSUPP);
    if (fcntl(fd, F_GETFD) < 0) return NULL;
    if ((iova - offset) % sysconf(_SC_PAGESIZE) || !is_gpu_memory(iova)) return refuse(EINVAL);
    return pin(pd, iova, bytes, flags);
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    region_close(((MemoryRegion *)mr)->region);
    free(mr);
    return 0;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    int timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC);
    return timer < 0 ? NULL : &NEW(Channel, .verbs = {.context = context, .fd = timer})->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    close(channel->fd);
    free(channel);
    return 0;
}

/* The timer names no queue, so there is never an event to take. */
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **tag) {
    if (read(channel->fd, &(uint64_t){0}, sizeof(uint64_t)) > 0) ((Channel *)channel)->is_armed = false;
    errno = EAGAIN;
    return -1;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *tag, struct ibv_comp_channel *channel,
                             int vector) {
    struct ibv_cq verbs = {.context = context, .channel = channel, .cq_context = tag, .cqe = entries};
    return &NEW(CompletionQueue, verbs)->verbs;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    if (((CompletionQueue *)cq)->pairs) return EBUSY;
    free(cq);
    return 0;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    const struct ibv_qp_cap *cap = &wanted->cap;
    if (wanted->qp_type != IBV_QPT_RC || wanted->send_cq != wanted->recv_cq || wanted->srq || wanted->sq_sig_all)
        return refuse(EOPNOTSUPP);
    if (cap->max_inline_data > MAX_INLINE || cap->max_send_wr > MAX_WORK || cap->max_recv_wr > MAX_WORK)
        return refuse(EINVAL);
    /* As adapters do, this grants more than is asked for. */
    wanted->cap.max_inline_data = MAX_INLINE;
    Queue queue;
    if (!queue_open(&queue, ((Context *)pd->context)->device, pd, cap->max_send_wr, cap->max_recv_wr)) return NULL;
    struct ibv_qp verbs = {pd->context, wanted->qp_context, pd, wanted->send_cq, wanted->recv_cq};
    verbs.qp_num = queue.end->number;
    CompletionQueue *cq = (CompletionQueue *)wanted->send_cq;
    cq->pairs = NEW(QueuePair, verbs, queue, .max_inline = cap->max_inline_data, .next = cq->pairs);
    return ((Context *)pd->context)->newest = &cq->pairs->verbs;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *to, int fields) {
    static const int REQUIRED[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
    };
    QueuePair *pair = (QueuePair *)qp;
    const Description *is = description(qp->context);
    const struct ibv_ah_attr *path = &to->ah_attr;
    if (to->qp_state != qp->state + 1 || to->qp_state > IBV_QPS_RTS || fields != (IBV_QP_STATE | REQUIRED[to->qp_state]))
        return EINVAL;
    if (to->qp_state == IBV_QPS_INIT) {
        if (to->port_num != 1 || to->pkey_index >= is->pkey_count) return EINVAL;
        pair->queue.end->pkey = is->pkeys[to->pkey_index];
        pair->queue.access = remote_access(to->qp_access_flags);
    } else if (to->qp_state == IBV_QPS_RTR) {
        if (path->is_global ? path->grh.sgid_index >= is->gid_count : is->needs_grh || !is->lid) return EINVAL;
        pair->address = (Address){.is_global = path->is_global, .lid = path->dlid};
        memcpy(&pair->address.gid, &path->grh.dgid, sizeof pair->address.gid);
        pair->queue.address = &pair->address;
        queue_connect(&pair->queue, to->dest_qp_num);
    } else {
        pair->queue.patience = to->timeout ? (UINT64_C(4096) << to->timeout) * (to->retry_cnt + 1) : 0;
    }
    qp->state = to->qp_state;
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    QueuePair *pair = (QueuePair *)qp, **link = &((CompletionQueue *)qp->send_cq)->pairs;
    while (*link != pair) link = &(*link)->next;
    *link = pair->next;
    atomic_compare_exchange_strong(&((Context *)qp->context)->newest, &qp, NULL);
    queue_close(&pair->queue);
    free(pair);
    return 0;
}
