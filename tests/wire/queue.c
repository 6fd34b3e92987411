/* A reliable connection, and the pacing of its packets.
 *
 * The sender copies a packet into the peer's ring, and books it on its device's egress. The receiver books
 * it on its own device's ingress, and copies it out when it is due. A booking counts from the time of the
 * post, so a thread that polls late catches up, and yet no byte arrives sooner than the rates allow.
 */
#include "wire.h"

#include <stdlib.h>
#include <string.h>

enum { PACKET_BYTES = 32 << 10, HEADER_BYTES = 64, PAGE_BYTES = 4096 };
/* A long packet waits until its device is this close to idle, so that other queues get their turns. */
enum { BOOKING_HORIZON = 100000, SHORT_PACKET = 1024 };
/* How often a queue that waits for an acknowledgement asks whether its peer is still there. */
enum { CHECK_INTERVAL = 10000000 };

typedef struct {
    uint64_t first_bit, last_bit, remote_address, local_address;
    /* The whole message's, and this packet's. */
    uint64_t message_bytes, bytes;
    uint32_t remote_key;
    Operation operation;
    bool is_last;
} Header;
_Static_assert(sizeof(Header) <= HEADER_BYTES, "packets are aligned to their header");

/* What this process has sent through each device of its node. */
static _Atomic uint64_t own_bytes_sent[MAX_DEVICES];

EXPORT uint64_t wire_own_bytes_sent(int device) { return own_bytes_sent[device]; }

static uint64_t min(uint64_t a, uint64_t b) { return a < b ? a : b; }

static uint64_t max(uint64_t a, uint64_t b) { return a > b ? a : b; }

static Work *at(const WorkRing *ring, uint64_t count) { return &ring->works[count % ring->depth]; }

static uint64_t footprint(uint64_t bytes) { return (bytes + 2 * HEADER_BYTES - 1) / HEADER_BYTES * HEADER_BYTES; }

static uint64_t duration(const Device *device, uint64_t bytes) {
    return device->is.megabits ? (bytes * 8000 + device->is.megabits - 1) / device->is.megabits : 0;
}

static uint64_t latency(const Queue *queue) {
    return (device_of(queue->end)->is.latency + device_of(queue->peer)->is.latency) / 2;
}

/* Books one direction of a cable, and returns the end of the booking. */
static uint64_t book(_Atomic uint64_t *free_at, uint64_t earliest, uint64_t length) {
    uint64_t seen = *free_at;
    while (!atomic_compare_exchange_weak(free_at, &seen, max(seen, earliest) + length)) {}
    return max(seen, earliest) + length;
}

bool queue_open(Queue *queue, Device *device, const void *domain, unsigned sends, unsigned receives) {
    *queue = (Queue){.end = end_open(device), .domain = domain};
    if (!queue->end) return false;
    queue->sends = (WorkRing){.works = calloc(sends, sizeof(Work)), .depth = sends};
    queue->receives = (WorkRing){.works = calloc(receives, sizeof(Work)), .depth = receives};
    return true;
}

/* An adapter takes no page faults, so a timed queue takes its ring's before the first packet. */
static void map_ring(const End *end) {
    for (size_t offset = 0; offset < RING_BYTES; offset += PAGE_BYTES) (void)((volatile char *)ring_of(end))[offset];
}

void queue_connect(Queue *queue, uint32_t peer) {
    queue->peer = end_numbered(peer);
    if (device_of(queue->end)->is.megabits) {
        map_ring(queue->end);
        map_ring(queue->peer);
    }
    queue->end->peer = queue->peer_number = peer;
    queue->end->state = READY;
}

void queue_close(Queue *queue) {
    end_close(queue->end);
    free(queue->sends.works);
    free(queue->receives.works);
}

/* Stops the queue. All work but `cause` that has not been acknowledged is flushed. */
static void fail(Queue *queue, Work *cause, Status status) {
    if (cause) cause->status = status;
    queue->end->state = FAILED;
}

static bool is_reachable(const Queue *queue) {
    const End *own = queue->end, *peer = queue->peer;
    return peer->number == queue->peer_number && peer->state == READY && peer->peer == own->number &&
           is_cable_whole(own, peer) && (!queue->address || is_addressed(own, queue->address, peer));
}

static void transmit(Queue *queue, uint64_t time) {
    WorkRing *sends = &queue->sends;
    Device *device = device_of(queue->end);
    End *peer = queue->peer;
    while (sends->transferred < sends->posted && is_reachable(queue)) {
        Work *work = at(sends, sends->transferred);
        uint64_t written = peer->written, start = (written + HEADER_BYTES) % RING_BYTES;
        uint64_t rest = work->operation == READ ? 0 : work->bytes - sends->moved;
        uint64_t bytes = min(rest, min(PACKET_BYTES, RING_BYTES - start));
        if (written + footprint(bytes) - peer->read > RING_BYTES) return;
        if (bytes > SHORT_PACKET && device->egress > time + BOOKING_HORIZON) return;
        if (work->is_inline) {
            memcpy(ring_of(peer) + start, work->inline_bytes + sends->moved, bytes);
        } else if (work->bytes) {
            const Region *region = region_find(work->key, queue->domain, work->address, work->bytes, 0);
            if (!region) return fail(queue, work, BAD_LOCAL_KEY);
            region_copy(region, ring_of(peer) + start, (char *)work->address + sends->moved, bytes);
        }
        uint64_t length = duration(device, bytes);
        uint64_t last_bit = book(&device->egress, work->posted_at, length) + latency(queue);
        *(Header *)(ring_of(peer) + written % RING_BYTES) = (Header){
            last_bit - length, last_bit, work->remote_address, work->address, work->bytes,
            bytes, work->remote_key, work->operation, bytes == rest,
        };
        device->bytes_sent += bytes;
        own_bytes_sent[queue->end->device % MAX_DEVICES] += bytes;
        peer->written = written + footprint(bytes);
        sends->moved = bytes == rest ? 0 : sends->moved + bytes;
        sends->transferred += bytes == rest;
    }
}

/* Puts a packet's bytes in their place. Only a queue that is its own peer can read. */
static Status deliver(Queue *queue, const Header *packet, const char *bytes) {
    WorkRing *receives = &queue->receives;
    uint64_t address = packet->remote_address, length = packet->message_bytes;
    const Region *region;
    if (packet->operation == SEND) {
        Work *work = at(receives, receives->transferred);
        if (length > work->bytes) return work->status = TOO_LONG;
        region = region_find(work->key, queue->domain, address = work->address, length, 0);
        if (!region && length) return work->status = BAD_LOCAL_KEY;
        if (packet->is_last) work->bytes = length;
    } else {
        unsigned access = packet->operation == READ ? REMOTE_READ : REMOTE_WRITE;
        region = region_find(packet->remote_key, queue->domain, address, length, access);
        if (!region || !(queue->access & access) || (access == REMOTE_READ && queue->peer != queue->end))
            return ACCESS_REFUSED;
    }
    if (packet->operation == READ) region_copy(region, (char *)packet->local_address, (char *)address, length);
    else if (packet->bytes) region_copy(region, (char *)address + receives->moved, bytes, packet->bytes);
    receives->moved = packet->is_last ? 0 : receives->moved + packet->bytes;
    if (packet->is_last && packet->operation == SEND) receives->acknowledged = ++receives->transferred;
    return DONE;
}

static void receive(Queue *queue, uint64_t time) {
    End *end = queue->end;
    Device *device = device_of(end);
    for (uint64_t read; (read = end->read) < end->written && is_cable_whole(queue->peer, end);) {
        const Header *packet = (Header *)(ring_of(end) + read % RING_BYTES);
        bool has_room = packet->operation != SEND || queue->receives.transferred < queue->receives.posted;
        if (time < packet->first_bit || !has_room) return;
        if (!queue->arrives_at) {
            uint64_t booked = book(&device->ingress, packet->first_bit, duration(device, packet->bytes));
            queue->arrives_at = max(booked, packet->last_bit);
        }
        if (time < queue->arrives_at) return;
        queue->arrives_at = 0;
        Status status = deliver(queue, packet, ring_of(end) + (read + HEADER_BYTES) % RING_BYTES);
        if (status != DONE) {
            end->refusal = status == TOO_LONG ? TOO_LONG : ACCESS_REFUSED;
            return fail(queue, NULL, status);
        }
        end->delivered += packet->is_last;
        end->read = read + footprint(packet->bytes);
    }
}

/* A peer that is there but does not poll is waited for, since an adapter would answer in its place. */
static void await_acknowledgements(Queue *queue, uint64_t time) {
    WorkRing *sends = &queue->sends;
    const End *peer = queue->peer;
    if (sends->acknowledged == sends->posted) return;
    if (peer->number == queue->peer_number && peer->peer == queue->end->number) {
        Status refusal = peer->refusal;
        for (uint64_t delivered = peer->delivered; sends->acknowledged < min(delivered, sends->transferred);) {
            at(sends, sends->acknowledged++)->completes_at = time + latency(queue);
            queue->checked_at = time;
            queue->unreachable_since = 0;
        }
        if (refusal != DONE) return fail(queue, at(sends, sends->acknowledged), refusal);
    }
    if (time - queue->checked_at < CHECK_INTERVAL) return;
    queue->checked_at = time;
    if (is_reachable(queue) && is_process_alive(peer)) queue->unreachable_since = 0;
    else if (!queue->unreachable_since) queue->unreachable_since = time;
    else if (queue->patience && time - queue->unreachable_since > queue->patience)
        fail(queue, at(sends, sends->acknowledged), NO_ANSWER);
}

static bool is_running(const Queue *queue) {
    return queue->peer && queue->end->state == READY && device_of(queue->end)->condition < QUEUE_FATAL;
}

void queue_progress(Queue *queue) {
    if (queue->sends.acknowledged == queue->sends.posted && queue->end->read == queue->end->written) return;
    uint64_t time = now();
    if (is_running(queue)) transmit(queue, time);
    if (is_running(queue)) receive(queue, time);
    if (is_running(queue)) await_acknowledgements(queue, time);
}

bool queue_post(Queue *queue, const Work *given) {
    WorkRing *ring = given->operation == RECEIVE ? &queue->receives : &queue->sends;
    if (ring->posted - ring->completed == ring->depth) return false;
    Work *work = at(ring, ring->posted++);
    *work = *given;
    work->status = FLUSHED;
    if (work->operation == RECEIVE) return true;
    work->posted_at = now();
    if (is_running(queue)) transmit(queue, work->posted_at);
    return true;
}

static const Work *completion(WorkRing *ring, bool has_failed) {
    if (ring->completed == ring->posted) return NULL;
    Work *work = at(ring, ring->completed);
    if (ring->completed < ring->acknowledged) {
        if (!has_failed && work->completes_at && now() < work->completes_at) return NULL;
        work->status = DONE;
    } else if (!has_failed) {
        return NULL;
    }
    ring->completed++;
    return work;
}

const Work *queue_completion(Queue *queue) {
    bool has_failed = queue->end->state == FAILED;
    const Work *send = completion(&queue->sends, has_failed);
    return send ? send : completion(&queue->receives, has_failed);
}
