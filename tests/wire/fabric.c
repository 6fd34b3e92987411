/* The file that all processes share: devices, the ends of queues and their rings. */
#include "wire.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { FULL_MEMBER = 0x8000 };

/* All zeros is a wire without devices, so no process has to be the first. */
typedef struct {
    char rings[MAX_ENDS][RING_BYTES];
    Device devices[MAX_NODES * MAX_DEVICES];
    End ends[MAX_ENDS];
    _Atomic uint32_t ends_opened;
} Fabric;

static Fabric *fabric;
static int file, node, devices;

static void require(bool condition, const char *subject, const char *complaint) {
    if (condition) return;
    fprintf(stderr, "wire: %s: %s\n", subject, complaint);
    exit(2);
}

static const char *variable(const char *name) {
    require(getenv(name), name, "it must be set");
    return getenv(name);
}

static unsigned number(const char *text, unsigned long limit) {
    char *end;
    unsigned long value = strtoul(text, &end, strncmp(text, "0x", 2) ? 10 : 16);
    require(end != text && !*end && value <= limit, text, "it is no whole number in range");
    return value;
}

static void set(Description *is, const char *key, const char *value) {
    if (!strcmp(key, "rate")) is->megabits = number(value, 10000000);
    else if (!strcmp(key, "latency")) is->latency = 1000 * number(value, 1000000);
    else if (!strcmp(key, "switch")) is->switch_number = number(value, UINT16_MAX);
    else if (!strcmp(key, "lid")) is->lid = number(value, UINT16_MAX);
    else if (!strcmp(key, "grh")) is->needs_grh = number(value, 1);
    else if (!strcmp(key, "gpu") && !strcmp(value, "dma-buf")) is->gpu_memory = BY_DMA_BUF;
    else if (!strcmp(key, "gpu") && !strcmp(value, "peermem")) is->gpu_memory = BY_PEERMEM;
    else if (!strcmp(key, "pkey") && is->pkey_count < MAX_PKEYS) is->pkeys[is->pkey_count++] = number(value, UINT16_MAX);
    else if (!strcmp(key, "gid") && is->gid_count < MAX_GIDS)
        require(inet_pton(AF_INET6, value, &is->gids[is->gid_count++]) == 1, value, "it is no IPv6 address");
    else require(false, key, "no such key or value, or too many of it");
}

static Description describe(char *words, int index) {
    Description is = {0};
    snprintf(is.name, sizeof is.name, "wire%d", index % MAX_DEVICES);
    for (char *word; (word = strtok_r(words, " \t\r\n", &words));) {
        char *key = strsep(&word, "=");
        require(word, key, "expected KEY=VALUE");
        set(&is, key, word);
    }
    char address[INET6_ADDRSTRLEN];
    snprintf(address, sizeof address, is.lid ? "fe80::%d:%d" : "::ffff:198.18.%d.%d", index, node + 1);
    if (!is.gid_count) set(&is, "gid", address);
    if (!is.pkey_count) set(&is, "pkey", "0xffff");
    return is;
}

/* A process holds a lock on the byte at its id until it ends, in whatever way. */
static struct flock lock_of(int process) {
    return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = process, .l_len = 1};
}

static void attach(void) {
    node = number(variable("WIRE_NODE"), MAX_NODES - 1);
    const char *path = variable("WIRE_FILE");
    file = open(path, O_RDWR | O_CLOEXEC);
    off_t length = lseek(file, 0, SEEK_END);
    require(file >= 0 && (length == 0 || length == sizeof *fabric), path, "expected an empty file, or a wire's");
    struct flock lock = lock_of(getpid());
    bool is_open = ftruncate(file, sizeof *fabric) == 0 && fcntl(file, F_SETLK, &lock) == 0;
    fabric = is_open ? mmap(NULL, sizeof *fabric, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    require(fabric != MAP_FAILED, path, strerror(errno));
    char *list = strdup(variable("WIRE_DEVICES"));
    for (char *rest = list; rest; devices++) {
        require(devices < MAX_DEVICES, "WIRE_DEVICES", "it has too many devices");
        own_device(devices)->is = describe(strsep(&rest, ","), devices);
    }
    free(list);
}

int device_count(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, attach);
    return devices;
}

Device *own_device(int index) { return &fabric->devices[node * MAX_DEVICES + index]; }

Device *device_of(const End *end) { return &fabric->devices[end->device]; }

uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

/* Ends are taken in turn, so a peer notices that one has closed long before it is reused. */
End *end_open(Device *device) {
    for (int tries = 0; tries < MAX_ENDS; tries++) {
        uint32_t next = ++fabric->ends_opened & 0xffffff;
        End *end = end_numbered(next);
        if (!next || !atomic_compare_exchange_strong(&end->state, &(EndState){FREE}, CREATED)) continue;
        end->number = next;
        end->peer = end->written = end->read = end->delivered = 0;
        end->refusal = DONE;
        end->process = getpid();
        end->device = device - fabric->devices;
        return end;
    }
    errno = ENOMEM;
    return NULL;
}

void end_close(End *end) {
    madvise(ring_of(end), RING_BYTES, MADV_REMOVE);
    end->state = FREE;
}

End *end_numbered(uint32_t number) { return &fabric->ends[number % MAX_ENDS]; }

char *ring_of(const End *end) { return fabric->rings[end - fabric->ends]; }

bool is_process_alive(const End *end) {
    struct flock lock = lock_of(end->process);
    return end->process == getpid() || fcntl(file, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

bool is_cable_whole(const End *from, const End *to) {
    const Device *a = device_of(from), *b = device_of(to);
    return a->condition == UP && b->condition == UP && a->is.switch_number == b->is.switch_number;
}

/* Group 2 of an InfiniBand GID is the LID by which routers know the port, and group 3 is its subnet. */
static uint16_t group(const struct in6_addr *gid, int index) { return ntohs(gid->s6_addr16[index]); }

bool is_addressed(const End *from, const Address *address, const End *to) {
    const Description *a = &device_of(from)->is, *b = &device_of(to)->is;
    bool has_gid = false;
    for (unsigned index = 0; index < b->gid_count; index++)
        has_gid |= address->is_global && IN6_ARE_ADDR_EQUAL(&address->gid, &b->gids[index]);
    bool share_partition = ((from->pkey ^ to->pkey) & ~FULL_MEMBER) == 0 && ((from->pkey | to->pkey) & FULL_MEMBER);
    if (!share_partition || !a->lid != !b->lid) return false;
    if (!a->lid) return has_gid;
    if (group(a->gids, 3) != group(b->gids, 3)) return has_gid && address->lid && address->lid == group(&address->gid, 2);
    return address->lid == b->lid && (has_gid || !(address->is_global || a->needs_grh || b->needs_grh));
}

/* For tests, on a device of the caller's node. */

static Device *named(int index) {
    require(index >= 0 && index < device_count(), "a test", "no such device");
    return own_device(index);
}

EXPORT void wire_set_condition(int device, Condition condition) { named(device)->condition = condition; }

EXPORT uint64_t wire_bytes_sent(int device) { return named(device)->bytes_sent; }
