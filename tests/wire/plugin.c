/* The wire as an NCCL network plugin. Every NCCL since 2.19 loads version 7 of the ABI. */
#include "wire.h"

#include <stdlib.h>
#include <string.h>

enum { OK = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, REMOTE_ERROR = 6 };
enum { HOST_POINTERS = 1, GPU_POINTERS = 2 };
enum { LEVEL_WARN = 2, NET = 16 };
enum { MAX_REQUESTS = 32, PATIENCE = 1000000000, UNLIMITED_MEGABITS = 400000, MAGIC = 0x77697265 };

static void (*logger)(int level, unsigned long subsystem, const char *file, int line, const char *format, ...);

static int refuse(int result, const Device *device, const char *why) {
    logger(LEVEL_WARN, NET, __FILE__, __LINE__, "%s: %s", device->is.name, why);
    return result;
}

typedef struct {
    char *name, *pci_path;
    uint64_t guid;
    int pointers, megabits, port;
    float microseconds;
    int max_connections, max_grouped_receives, offload, offload_version;
} DeviceProperties;

typedef struct {
    uint32_t magic, end;
} Invitation;

typedef struct Comm Comm;

typedef struct {
    /* NULL while the request is not in use. */
    Comm *comm;
    bool is_done;
    int bytes;
} Pending;

struct Comm {
    Queue queue;
    Status failure;
    Pending requests[MAX_REQUESTS];
};

/* A listener takes one connection, whose queue it holds until then. */
typedef struct {
    Comm *comm;
} Acceptor;

static int start(void *given) {
    logger = given;
    device_count();
    return OK;
}

static int count(int *devices) {
    *devices = device_count();
    return OK;
}

static int describe(int index, DeviceProperties *properties) {
    if (index < 0 || index >= device_count()) return INVALID_ARGUMENT;
    Description *is = &own_device(index)->is;
    *properties = (DeviceProperties){
        .name = is->name,
        .guid = index,
        .pointers = HOST_POINTERS | (is->gpu_memory ? GPU_POINTERS : 0),
        .megabits = is->megabits ? is->megabits : UNLIMITED_MEGABITS,
        .microseconds = is->latency / 1e3f,
        .max_connections = MAX_ENDS,
        .max_grouped_receives = 1,
    };
    return OK;
}

static int open_comm(int index, Comm **made) {
    if (index < 0 || index >= device_count()) return INVALID_ARGUMENT;
    Comm *comm = calloc(1, sizeof *comm);
    if (!queue_open(&comm->queue, own_device(index), comm, MAX_REQUESTS, MAX_REQUESTS)) {
        free(comm);
        return refuse(SYSTEM_ERROR, own_device(index), "the wire has no more queues");
    }
    comm->queue.patience = PATIENCE;
    *made = comm;
    return OK;
}

static int close_comm(Comm *comm) {
    if (comm) queue_close(&comm->queue);
    free(comm);
    return OK;
}

static int invite(int index, void *handle, Acceptor **made) {
    Comm *comm;
    int result = open_comm(index, &comm);
    if (result != OK) return result;
    /* Sends may start before the connection is accepted. */
    comm->queue.end->state = READY;
    memcpy(handle, &(Invitation){MAGIC, comm->queue.end->number}, sizeof(Invitation));
    *made = malloc(sizeof **made);
    (*made)->comm = comm;
    return OK;
}

static int follow(int index, const void *handle, Comm **made, void **offload) {
    Invitation invitation;
    memcpy(&invitation, handle, sizeof invitation);
    Comm *comm;
    int result = open_comm(index, &comm);
    if (result != OK) return result;
    queue_connect(&comm->queue, invitation.end);
    End *peer = comm->queue.peer;
    if (invitation.magic != MAGIC || peer->number != invitation.end || peer->state != READY ||
        !atomic_compare_exchange_strong(&peer->peer, &(uint32_t){0}, comm->queue.end->number)) {
        close_comm(comm);
        return refuse(REMOTE_ERROR, own_device(index), "nothing on this wire listens at that handle");
    }
    *made = comm;
    return OK;
}

static int admit(Acceptor *acceptor, Comm **made, void **offload) {
    uint32_t peer = acceptor->comm ? acceptor->comm->queue.end->peer : 0;
    *made = peer ? acceptor->comm : NULL;
    if (!peer) return OK;
    queue_connect(&acceptor->comm->queue, peer);
    acceptor->comm = NULL;
    return OK;
}

static int close_acceptor(Acceptor *acceptor) {
    close_comm(acceptor->comm);
    free(acceptor);
    return OK;
}

static int pin(Comm *comm, void *start, int bytes, int kind, Region **region) {
    const Device *device = device_of(comm->queue.end);
    if (kind != HOST_POINTERS && !device->is.gpu_memory) return refuse(INVALID_ARGUMENT, device, "it reaches no GPU memory");
    *region = region_open(comm, (uint64_t)start, bytes, 0);
    return *region ? OK : refuse(SYSTEM_ERROR, device, "the memory cannot be registered");
}

static int unpin(Comm *comm, Region *region) {
    if (region) region_close(region);
    return OK;
}

/* No request means that the caller must try again. */
static int post(Comm *comm, Operation operation, void *start, int bytes, const Region *region, Pending **request) {
    *request = NULL;
    for (unsigned index = 0; index < MAX_REQUESTS && !*request; index++) {
        if (comm->requests[index].comm) continue;
        *request = &comm->requests[index];
        **request = (Pending){.comm = comm};
        Work work = {.id = index, .operation = operation, .address = (uint64_t)start, .bytes = bytes};
        work.key = region ? region->key : 0;
        queue_post(&comm->queue, &work);
    }
    return OK;
}

static int post_send(Comm *comm, void *start, int bytes, int tag, Region *region, Pending **request) {
    return post(comm, SEND, start, bytes, region, request);
}

static int post_receive(Comm *comm, int buffers, void **starts, int *bytes, int *tags, Region **regions, Pending **request) {
    return buffers == 1 ? post(comm, RECEIVE, *starts, *bytes, *regions, request) : INVALID_ARGUMENT;
}

/* A copy to the GPU has ended before its receive does. */
static int flush(Comm *comm, int buffers, void **starts, int *bytes, Region **regions, Pending **request) {
    *request = NULL;
    return OK;
}

static int poll_request(Pending *request, int *is_done, int *bytes) {
    static const char *const FAILURES[] = {
        [FLUSHED] = "the connection has stopped",
        [NO_ANSWER] = "the other end does not answer",
        [BAD_LOCAL_KEY] = "a buffer is not registered",
        [ACCESS_REFUSED] = "the other end's buffer is not registered",
        [TOO_LONG] = "a message is longer than its receive",
    };
    Comm *comm = request->comm;
    queue_progress(&comm->queue);
    for (const Work *work; (work = queue_completion(&comm->queue));) {
        comm->requests[work->id] = (Pending){comm, work->status == DONE, work->bytes};
        if (work->status > comm->failure) comm->failure = work->status;
    }
    *is_done = request->is_done;
    if (!*is_done) return comm->failure ? refuse(REMOTE_ERROR, device_of(comm->queue.end), FAILURES[comm->failure]) : OK;
    if (bytes) *bytes = request->bytes;
    request->comm = NULL;
    return OK;
}

/* The entries that are left out are for dma-bufs and offload. */
EXPORT const void *ncclNetPlugin_v7[19] = {
    "Wire", start, count, describe, invite, follow, admit, pin, NULL, unpin,
    post_send, post_receive, flush, poll_request, close_comm, close_comm, close_acceptor,
};
