/* An NCCL tuner plugin for the tests, with ABI VERSION from 2 to 6.
 *
 * For all-reduce it wants a tree on 3 channels below LIMIT bytes, and from there a ring on 2. For
 * all-gather it wants an algorithm that oxccl lacks. With FAIL it fails at long calls.
 */
#include <assert.h>
#include <stddef.h>
#include <stdint.h>

enum { ALL_GATHER = 2, ALL_REDUCE = 4 };
enum { TREE = 0, RING = 1, NVLS = 4, SIMPLE = 2 };

typedef void Logger(int, unsigned long, const char *, int, const char *, ...);

static Logger *logger;
static _Atomic int contexts;

#if VERSION < 5
static int init(size_t ranks, size_t nodes, Logger *given, void **context) {
#else
static int init(void **context, uint64_t id, size_t ranks, size_t nodes, Logger *given, int *domains, double *constants) {
    assert(domains[0] == nodes && domains[1] * nodes == ranks && domains[2] == domains[1]);
    for (int index = 0; index < 144; index++) constants[index] = 1;
#endif
    assert(ranks == 2 && nodes <= ranks);
    logger = given;
    *context = &contexts;
    contexts++;
    return 0;
}

static int choose(void *context, int collective, size_t bytes, int *algorithm, int *channels) {
    assert(context == &contexts && *channels == 0);
#ifdef FAIL
    if (bytes > LIMIT) {
        logger(2, 0, __FILE__, __LINE__, "no rule for %zu bytes", bytes);
        return 3;
    }
#endif
    if (collective == ALL_GATHER) *algorithm = NVLS;
    if (collective == ALL_REDUCE) *algorithm = bytes < LIMIT ? TREE : RING, *channels = bytes < LIMIT ? 3 : 2;
    return 0;
}

#if VERSION == 2
static int advise(void *context, int collective, size_t bytes, int collnet, int nvls, int calls, int *algorithm,
                  int *protocol, int *channels) {
    assert(!collnet && !nvls && calls == 1);
    *protocol = SIMPLE;
    return choose(context, collective, bytes, algorithm, channels);
}
#else
static int advise(void *context, int collective, size_t bytes, int calls, float (*costs)[3], int rows, int columns,
#if VERSION > 3
                  int is_registered,
#endif
                  int *channels) {
    assert(calls == 1 && rows == 7 && columns == 3 && costs[NVLS][SIMPLE] == -1);
    int algorithm = -1, status = choose(context, collective, bytes, &algorithm, channels);
    if (algorithm >= 0) costs[algorithm][SIMPLE] = 0;
    return status;
}
#endif

static int finalize(void *context) {
    assert(context == &contexts && contexts-- > 0);
    return 0;
}

#define PASTE(prefix, version) prefix##version
#define VERSIONED(prefix, version) PASTE(prefix, version)
const void *VERSIONED(ncclTunerPlugin_v, VERSION)[] = {"Test", init, advise, finalize, NULL};
