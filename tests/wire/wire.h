/* The test wire: a network in shared memory. README.md says how to use it and what it models. */
#pragma once
#define _GNU_SOURCE
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

/* fabric.c: the shared file, and the devices in it. Times are nanoseconds of CLOCK_MONOTONIC. */

enum { MAX_NODES = 64, MAX_DEVICES = 16, MAX_GIDS = 4, MAX_PKEYS = 4 };
enum { MAX_ENDS = 4096, RING_BYTES = 512 << 10 };

/* A cut cable raises no event. The last two conditions raise one, and complete no work. */
typedef enum { UP, CUT, DOWN, QUEUE_FATAL, DEVICE_FATAL } Condition;
typedef enum { NO_GPU_MEMORY, BY_DMA_BUF, BY_PEERMEM } GpuMemory;

/* An entry of WIRE_DEVICES. A device with a LID is InfiniBand, and any other RoCE v2. */
typedef struct {
    char name[16];
    unsigned megabits, latency, switch_number, lid, gid_count, pkey_count;
    bool needs_grh;
    GpuMemory gpu_memory;
    struct in6_addr gids[MAX_GIDS];
    uint16_t pkeys[MAX_PKEYS];
} Description;

typedef struct {
    Description is;
    _Atomic Condition condition;
    /* When each direction of the cable is next free. */
    _Alignas(64) _Atomic uint64_t egress, bytes_sent;
    _Alignas(64) _Atomic uint64_t ingress;
} Device;

typedef enum { FREE, CREATED, READY, FAILED } EndState;
typedef enum { DONE, FLUSHED, NO_ANSWER, BAD_LOCAL_KEY, ACCESS_REFUSED, TOO_LONG } Status;

/* What a queue shows to its peer. It owns the ring of packets that come to it. */
typedef struct {
    _Atomic EndState state;
    /* The index of the end plus a multiple of MAX_ENDS, so that a reused end has a new number. */
    _Atomic uint32_t number, peer;
    /* Why the message after the last delivered one was refused. */
    _Atomic Status refusal;
    int process, device;
    uint16_t pkey;
    _Alignas(64) _Atomic uint64_t written;
    _Alignas(64) _Atomic uint64_t read, delivered;
} End;

/* How a queue pair addresses its peer. */
typedef struct {
    bool is_global;
    uint16_t lid;
    struct in6_addr gid;
} Address;

uint64_t now(void);
/* The count of this node's devices. The first call attaches, and ends the process on a bad variable. */
int device_count(void);
Device *own_device(int index);
Device *device_of(const End *end);
End *end_open(Device *device);
void end_close(End *end);
End *end_numbered(uint32_t number);
char *ring_of(const End *end);
bool is_process_alive(const End *end);
bool is_cable_whole(const End *from, const End *to);
bool is_addressed(const End *from, const Address *address, const End *to);

/* memory.c: registered memory. */

enum { REMOTE_WRITE = 1, REMOTE_READ = 2 };

typedef struct {
    const void *domain;
    uint64_t start, bytes;
    unsigned access;
    uint32_t key;
    /* The CUDA context, if this is GPU memory. */
    void *context;
} Region;

bool is_gpu_memory(uint64_t address);
Region *region_open(const void *domain, uint64_t start, uint64_t bytes, unsigned access);
void region_close(Region *region);
/* The region with this key, if it is of this domain, holds these bytes and grants this access. */
const Region *region_find(uint32_t key, const void *domain, uint64_t start, uint64_t bytes, unsigned access);
/* One of the two places is in the region. */
void region_copy(const Region *region, void *to, const void *from, uint64_t bytes);

/* queue.c: a reliable connection. One thread at a time may use it. */

typedef enum { SEND, WRITE, READ, RECEIVE } Operation;
enum { MAX_INLINE = 64 };

typedef struct {
    uint64_t id, address, bytes, remote_address;
    uint32_t key, remote_key;
    Operation operation;
    bool is_signalled, is_inline;
    char inline_bytes[MAX_INLINE];
    /* The queue fills in the rest, and the length of what a receive got. */
    Status status;
    uint64_t posted_at, completes_at;
} Work;

/* Each count follows the one before it. `moved` is the part of the next work that has left or arrived. */
typedef struct {
    Work *works;
    uint64_t depth, posted, transferred, acknowledged, completed, moved;
} WorkRing;

typedef struct {
    End *end, *peer;
    uint32_t peer_number;
    const void *domain;
    /* Verbs set these. A plugin's queue has no address, and grants no access. */
    const Address *address;
    unsigned access;
    /* How long an unreachable peer is tried, or 0 for ever. */
    uint64_t patience;
    WorkRing sends, receives;
    /* When the packet at the front of the ring is whole, or 0 if it has yet to get its turn. */
    uint64_t arrives_at;
    uint64_t checked_at, unreachable_since;
} Queue;

bool queue_open(Queue *queue, Device *device, const void *domain, unsigned sends, unsigned receives);
void queue_connect(Queue *queue, uint32_t peer);
void queue_close(Queue *queue);
/* Returns false if the ring of work is full. */
bool queue_post(Queue *queue, const Work *work);
void queue_progress(Queue *queue);
/* The next work that has ended, or NULL. It stays valid until the next post. */
const Work *queue_completion(Queue *queue);
