/* An NCCL network plugin over loopback TCP, for the tests.
 *
 * It is as awkward as the ABI allows: connect, accept, isend and irecv often say "try later", a buffer
 * is touched only while its request is tested, and a send waits for its receive. A caller that breaks
 * a rule ends the process. These macros choose a variant:
 *
 *   NAME, DEVICES, MEMORIES, OFFLOAD   what it declares
 *   VERSION                            its ABI, from 6 to 12
 *   SYMBOL                             the name of its table
 *   DEVICE_NAMES                       the names of its two devices
 *   FAIL_INIT                          init fails
 *   FAIL_REGISTER                      regMr fails
 *   FAIL_AFTER=n                       a connection fails once it has moved n messages
 *   GARBLE                             the first word of every message is spoilt
 *   LINGER                             a peer hears nothing of a close, as over RDMA
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#ifndef NAME
#define NAME "Loopback"
#endif
#ifndef DEVICES
#define DEVICES 2
#endif
#ifndef MEMORIES
#define MEMORIES HOST
#endif
#ifndef OFFLOAD
#define OFFLOAD 0
#endif
#ifndef VERSION
#define VERSION 7
#endif
#ifndef DEVICE_NAMES
#define DEVICE_NAMES "loop0", "loop1"
#endif
#ifndef SYMBOL
#define PASTE(prefix, version) prefix##version
#define VERSIONED(prefix, version) PASTE(prefix, version)
#define SYMBOL VERSIONED(ncclNetPlugin_v, VERSION)
#endif
#ifndef FAIL_AFTER
#define FAIL_AFTER UINT64_MAX
#endif

enum { OK = 0, SYSTEM_ERROR = 2, REMOTE_ERROR = 6 };
enum { HOST = 1, GPU = 2 };
enum { WARN = 2, INFO = 3, SUBSYSTEM_NET = 16 };
enum { MOST_REQUESTS = VERSION < 7 ? 8 : 32, LONG_BYTES = 32 << 10 };

/* What only some versions have. */
#define IF(...) __VA_ARGS__
#define UNLESS(...)
#if VERSION >= 7
#define FROM_7 IF
#else
#define FROM_7 UNLESS
#endif
#if VERSION >= 8
#define FROM_8 IF
typedef size_t RegisteredLength;
#else
#define FROM_8 UNLESS
typedef int RegisteredLength;
#endif
#if VERSION >= 9
#define FROM_9 IF
typedef size_t Length;
#else
#define FROM_9 UNLESS
typedef int Length;
#endif
#if VERSION >= 10
#define FROM_10 IF
#else
#define FROM_10 UNLESS
#endif
#if VERSION == 10
#define ONLY_10 IF
#else
#define ONLY_10 UNLESS
#endif
#if VERSION >= 11
#define FROM_11 IF
#else
#define FROM_11 UNLESS
#endif

#define REQUIRE(rule) \
    ((rule) ? (void)0 : (fprintf(stderr, "%s: broken rule: %s\n", __func__, #rule), abort()))
#define LOG(level, ...) logger(level, SUBSYSTEM_NET, __FILE__, __LINE__, __VA_ARGS__)

typedef void Logger(int, unsigned long, const char *, int, const char *, ...);

typedef struct {
    const char *name, *pci_path;
    uint64_t guid;
    int memories, FROM_8(is_global,) FROM_9(must_flush,) megabits, port;
    float latency;
    int most_connections, most_grouped_receives;
    FROM_7(int offload, offload_version;)
    FROM_9(int merged_count, merged[VERSION < 12 ? 4 : 8]; size_t longest[2];)
    FROM_11(int most_joined_requests, rail_and_plane;)
} Properties;

typedef struct {
    struct sockaddr_in address;
    /* The connector's state, which its caller must keep from one try to the next. */
    int tries;
    char unused[108];
} Handle;
_Static_assert(sizeof(Handle) == 128, "all of a handle is written");

typedef struct {
    int socket, tries;
} Listener;

typedef struct Connection Connection;

typedef struct {
    Connection *connection;
    char *start;
    int bytes, kind;
} Registration;

typedef struct {
    Connection *connection;
    Registration *registration;
    char *buffer, *wire;
    int room, moved, is_pending, is_flush;
} Request;

struct Connection {
    int socket, device, is_sender, registrations, tries;
    uint64_t posted, finished;
    /* A sender's count of the receives that its peer has posted. */
    uint64_t credits;
    Request requests[MOST_REQUESTS], flush;
};

static Logger *logger;

/* For the tests to read: what each device has sent in long messages, the open contexts, and the flushes. */
_Atomic uint64_t long_bytes[2], contexts, flushes;

static int fail(int status, const char *action) {
    LOG(WARN, "could not %s: %s", action, strerror(errno));
    return status;
}

static void copy(void *to, const void *from, size_t bytes, int kind) {
    if (kind == HOST) {
        memcpy(to, from, bytes);
        return;
    }
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    int (*create)(void **, unsigned, int) = dlsym(driver, "cuStreamCreateWithPriority");
    int (*enqueue)(void *, const void *, size_t, void *) = dlsym(driver, "cuMemcpyAsync");
    int (*await)(void *) = dlsym(driver, "cuStreamSynchronize");
    static __thread void *stream;
    REQUIRE(stream || create(&stream, 1, -100) == 0);
    REQUIRE(bytes == 0 || (enqueue(to, from, bytes, stream) == 0 && await(stream) == 0));
}

static int init(FROM_11(void **context, uint64_t id, int *traffic_class,) Logger *given FROM_10(, void *profiler)) {
    REQUIRE(logger == NULL || VERSION >= 11);
    FROM_11(REQUIRE(*traffic_class == -1); *context = &contexts; contexts++;)
    logger = given;
    LOG(INFO, "%s has %d devices of %.1f Gb/s", NAME, DEVICES, 2.5);
#ifdef FAIL_INIT
    errno = ENODEV;
    return fail(SYSTEM_ERROR, "find a card");
#endif
    return OK;
}

static int devices(int *count) {
    REQUIRE(logger != NULL);
    *count = DEVICES;
    return OK;
}

static int properties(int device, Properties *found) {
    REQUIRE(device >= 0 && device < DEVICES);
    static const char *names[] = {DEVICE_NAMES};
    *found = (Properties){names[device], NULL, device, MEMORIES, FROM_8(device,) FROM_9(device,) 2500, device, 1, 4096, 1,
                          FROM_7(OFFLOAD, 7)};
    return OK;
}

static int listen_for(FROM_11(void *context,) int device, Handle *handle, Listener **listener) {
    FROM_11(REQUIRE(context == &contexts && contexts > 0);)
    REQUIRE(device >= 0 && device < DEVICES);
    *handle = (Handle){.address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof handle->address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (bind(fd, &handle->address, length) || listen(fd, 1) || getsockname(fd, &handle->address, &length))
        return fail(SYSTEM_ERROR, "listen");
    *listener = calloc(1, sizeof **listener);
    (*listener)->socket = fd;
    return OK;
}

static Connection *adopt(int fd, int is_sender) {
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    Connection *connection = calloc(1, sizeof *connection);
    connection->socket = fd;
    connection->is_sender = is_sender;
    return connection;
}

static int connect_to(FROM_11(void *context,) int device, ONLY_10(int *traffic_class,) Handle *handle,
                      Connection **connection FROM_7(, void **offload)) {
    REQUIRE(device >= 0 && device < DEVICES FROM_7(&& *offload == NULL) ONLY_10(&& *traffic_class == -1));
    FROM_11(REQUIRE(context == &contexts);)
    REQUIRE(handle->address.sin_addr.s_addr == htonl(INADDR_LOOPBACK) && handle->tries < 3);
    *connection = NULL;
    if (++handle->tries < 3) return OK;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (connect(fd, &handle->address, sizeof handle->address)) {
        int status = fail(REMOTE_ERROR, "connect");
        close(fd);
        return status;
    }
    *connection = adopt(fd, 1);
    (*connection)->device = device;
    return OK;
}

static int accept_from(Listener *listener, Connection **connection FROM_7(, void **offload)) {
    REQUIRE(listener->tries >= 0 FROM_7(&& *offload == NULL));
    *connection = NULL;
    if (++listener->tries < 3) return OK;
    int fd = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC);
    if (fd < 0) return errno == EAGAIN ? OK : fail(SYSTEM_ERROR, "accept");
    listener->tries = -1;
    *connection = adopt(fd, 0);
    return OK;
}

static int register_memory(Connection *connection, char *start, RegisteredLength bytes, int kind, Registration **made) {
    REQUIRE((kind == HOST || kind == GPU) && (kind & (MEMORIES)));
    REQUIRE(bytes > 0 && bytes % 4096 == 0 && (uintptr_t)start % 4096 == 0);
#ifdef FAIL_REGISTER
    errno = ENOMEM;
    return fail(SYSTEM_ERROR, "pin memory");
#endif
    *made = malloc(sizeof **made);
    **made = (Registration){connection, start, bytes, kind};
    connection->registrations++;
    return OK;
}

static int deregister_memory(Connection *connection, Registration *registration) {
    REQUIRE(registration->connection == connection);
    connection->registrations--;
    registration->connection = NULL;
    free(registration);
    return OK;
}

static Request *post(Connection *connection, char *buffer, Length bytes, int tag, Registration *registration) {
    REQUIRE(registration->connection == connection && tag == 0 && bytes >= 0);
    REQUIRE(buffer >= registration->start && buffer + bytes <= registration->start + registration->bytes);
    REQUIRE(connection->posted - connection->finished < MOST_REQUESTS);
    if (++connection->tries % 3 == 0) return NULL;
    for (Request *other = connection->requests; other < connection->requests + MOST_REQUESTS; other++)
        REQUIRE(!other->is_pending || buffer + bytes <= other->buffer || other->buffer + other->room <= buffer);
    Request *request = &connection->requests[connection->posted++ % MOST_REQUESTS];
    *request = (Request){connection, registration, buffer, NULL, bytes, 0, 1, 0};
    return request;
}

static int isend(Connection *connection, char *buffer, Length bytes, int tag, Registration *registration,
                 FROM_10(void *profile,) Request **request) {
    REQUIRE(connection->is_sender FROM_10(&& profile == NULL));
    char credits[MOST_REQUESTS];
    ssize_t count = recv(connection->socket, credits, sizeof credits, MSG_DONTWAIT);
    if (count > 0) connection->credits += count;
    *request = connection->credits > connection->posted ? post(connection, buffer, bytes, tag, registration) : NULL;
    if (*request && bytes > LONG_BYTES) long_bytes[connection->device] += bytes;
    return OK;
}

static int irecv(Connection *connection, int count, char **buffers, Length *bytes, int *tags,
                 Registration **registrations, FROM_10(void **profiles,) Request **request) {
    REQUIRE(!connection->is_sender && count == 1 && *request == NULL FROM_10(&& *profiles == NULL));
    *request = post(connection, *buffers, *bytes, *tags, *registrations);
    /* If the peer is gone, test will say so. */
    if (*request) send(connection->socket, "", 1, MSG_NOSIGNAL);
    return OK;
}

static int iflush(Connection *connection, int count, char **buffers, int *bytes, Registration **registrations,
                  Request **request) {
    REQUIRE(count == 1 && (*registrations)->kind == GPU && *bytes > 0 && !connection->flush.is_pending);
    connection->flush = (Request){connection, *registrations, *buffers, NULL, *bytes, 0, 1, 1};
    *request = &connection->flush;
    flushes++;
    return OK;
}

/* On the wire a message is its length as an int, and then its bytes. */
static int test(Request *request, int *is_done, int *bytes) {
    Connection *connection = request->connection;
    REQUIRE(request->is_pending);
    *is_done = request->is_flush;
    request->is_pending = !request->is_flush;
    if (request != &connection->requests[connection->finished % MOST_REQUESTS]) return OK;
    if (connection->finished == (uint64_t)(FAIL_AFTER)) {
        errno = ENETDOWN;
        return fail(SYSTEM_ERROR, "reach the switch");
    }
    int kind = request->registration->kind, prefix = sizeof(int);
    if (!request->wire) {
        request->wire = malloc(prefix + request->room);
        *(int *)request->wire = connection->is_sender ? request->room : 0;
        if (connection->is_sender) copy(request->wire + prefix, request->buffer, request->room, kind);
#ifdef GARBLE
        if (request->room >= 16) memset(request->wire + prefix, 0x7f, 8);
#endif
    }
    int *length = (int *)request->wire, rest;
    while ((rest = prefix + (request->moved < prefix ? 0 : *length) - request->moved) > 0) {
        REQUIRE(request->moved + rest <= prefix + request->room);
        char *at = request->wire + request->moved;
        ssize_t moved = connection->is_sender
                            ? send(connection->socket, at, prefix + *length - request->moved, MSG_DONTWAIT | MSG_NOSIGNAL)
                            : recv(connection->socket, at, rest, MSG_DONTWAIT);
        if (moved < 0 && (errno == EAGAIN || errno == EINTR)) return OK;
        if (moved == 0) errno = ECONNRESET;
        if (moved <= 0) return fail(REMOTE_ERROR, "move a message");
        request->moved += moved;
    }
    if (!connection->is_sender) copy(request->buffer, request->wire + prefix, *length, kind);
    if (bytes) *bytes = *length;
    free(request->wire);
    *request = (Request){.connection = connection};
    connection->finished++;
    *is_done = 1;
    return OK;
}

static int close_connection(Connection *connection, int is_sender) {
    REQUIRE(connection->is_sender == is_sender && connection->registrations == 0);
    if (connection->posted != connection->finished) LOG(WARN, "closing with unfinished requests");
    for (int index = 0; index < MOST_REQUESTS; index++) free(connection->requests[index].wire);
    /* Unread credits would turn the close into a reset, which loses what is on its way. */
    char credits[MOST_REQUESTS];
    recv(connection->socket, credits, sizeof credits, MSG_DONTWAIT);
#ifndef LINGER
    close(connection->socket);
#endif
    free(connection);
    return OK;
}

static int close_sender(Connection *connection) { return close_connection(connection, 1); }

static int close_receiver(Connection *connection) { return close_connection(connection, 0); }

static int close_listener(Listener *listener) {
    close(listener->socket);
    free(listener);
    return OK;
}

static int finalize(void *context) {
    REQUIRE(context == &contexts && contexts-- > 0);
    return OK;
}

/* The name, and then the functions in the ABI's order. dma-buf, offload and merging are left out. */
const void *SYMBOL[] = {
    NAME, init, devices, properties, listen_for, connect_to, accept_from,
    register_memory, NULL, deregister_memory, isend, irecv, iflush, test,
    close_sender, close_receiver, close_listener, FROM_7(NULL, NULL,) FROM_9(NULL,) FROM_11(finalize, NULL)
};
