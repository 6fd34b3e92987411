/* Registered memory. The CUDA driver copies that of a GPU. */
#include "wire.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_REGIONS = 1 << 16 };
enum { ATTRIBUTE_CONTEXT = 1, ATTRIBUTE_MEMORY_TYPE = 2, DEVICE_MEMORY = 2, NON_BLOCKING = 1, FIRST_PRIORITY = -100 };

static Region regions[MAX_REGIONS];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static uint32_t keys;
/* All GPU memory is of one context. */
static void *stream;
static _Atomic uint64_t gpu_bytes;

/* A function of the driver, if the process has loaded that. */
static void *driver(const char *name) {
    void *library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    return library ? dlsym(library, name) : NULL;
}

static void check(int result) {
    if (result == 0) return;
    fprintf(stderr, "wire: CUDA error %d\n", result);
    abort();
}

static bool read_attribute(void *value, int attribute, uint64_t address) {
    int (*get)(void *, int, uint64_t) = driver("cuPointerGetAttribute");
    return get && get(value, attribute, address) == 0;
}

bool is_gpu_memory(uint64_t address) {
    unsigned type;
    return read_attribute(&type, ATTRIBUTE_MEMORY_TYPE, address) && type == DEVICE_MEMORY;
}

static int (*push)(void *), (*pop)(void **), (*await)(void *), (*copy)(void *, const void *, size_t, void *);

/* A stream of the highest priority does not queue behind the kernels that wait for its copies. */
static void create_stream(void *context) {
    int (*create)(void **, unsigned, int) = driver("cuStreamCreateWithPriority");
    push = driver("cuCtxPushCurrent_v2");
    pop = driver("cuCtxPopCurrent_v2");
    await = driver("cuStreamSynchronize");
    copy = driver("cuMemcpyAsync");
    check(push(context));
    check(create(&stream, NON_BLOCKING, FIRST_PRIORITY));
    check(pop(&context));
}

Region *region_open(const void *domain, uint64_t start, uint64_t bytes, unsigned access) {
    void *context = NULL;
    errno = EFAULT;
    if (is_gpu_memory(start) && !(read_attribute(&context, ATTRIBUTE_CONTEXT, start) && context)) return NULL;
    Region *region = NULL;
    pthread_mutex_lock(&mutex);
    if (context && !stream) create_stream(context);
    for (int tries = 0; !region && tries < MAX_REGIONS; tries++)
        if (!regions[++keys % MAX_REGIONS].domain) region = &regions[keys % MAX_REGIONS];
    if (region) *region = (Region){domain, start, bytes, access, keys, context};
    pthread_mutex_unlock(&mutex);
    errno = ENOMEM;
    return region;
}

void region_close(Region *region) {
    pthread_mutex_lock(&mutex);
    region->domain = NULL;
    pthread_mutex_unlock(&mutex);
}

const Region *region_find(uint32_t key, const void *domain, uint64_t start, uint64_t bytes, unsigned access) {
    const Region *it = &regions[key % MAX_REGIONS];
    bool holds = start >= it->start && bytes <= it->bytes && start - it->start <= it->bytes - bytes;
    return it->key == key && it->domain == domain && holds && (it->access & access) == access ? it : NULL;
}

void region_copy(const Region *region, void *to, const void *from, uint64_t bytes) {
    void *context = region->context;
    if (!context) {
        memcpy(to, from, bytes);
        return;
    }
    check(push(context));
    check(copy(to, from, bytes, stream));
    check(await(stream));
    check(pop(&context));
    gpu_bytes += bytes;
}

EXPORT uint64_t wire_gpu_bytes(void) { return gpu_bytes; }
