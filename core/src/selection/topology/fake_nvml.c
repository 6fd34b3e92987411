// Stands in for NVML. The file LINKS/<address of a GPU> has a line for each of its NVLinks: the
// type of the device at the other end, and that device's address. LINKS/fabric has a line for each
// GPU: the state and the status of its registration.
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };

typedef struct {
    char short_name[16];
    unsigned domain, bus, slot, model, submodel;
    char name[32];
} PciInfo;

typedef struct {
    char cluster[16];
    int status;
    unsigned clique;
    unsigned char state;
} FabricInfo;

static int read_link(const char *gpu, unsigned link, unsigned *type, PciInfo *info) {
    FILE *file = fopen(gpu, "r");
    int found = 1;
    memset(info, 0, sizeof *info);
    for (unsigned line = 0; found && line <= link; line++)
        found = fscanf(file, "%u %x:%x:%x.0", type, &info->domain, &info->bus, &info->slot) == 4;
    fclose(file);
    return found ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *gpu) {
    *gpu = index;
    return index < 8 ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetGpuFabricInfo(size_t gpu, FabricInfo *info) {
    FILE *file = fopen(LINKS "/fabric", "r");
    if (!file) return NOT_SUPPORTED;
    int found = 1;
    for (size_t line = 0; found && line <= gpu; line++)
        found = fscanf(file, "%hhu %d", &info->state, &info->status) == 2;
    fclose(file);
    return found ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, char **gpu) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", LINKS, address);
    *gpu = strdup(path);
    return access(path, R_OK) ? NOT_FOUND : SUCCESS;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(const char *gpu, unsigned link, unsigned *type) {
    PciInfo info;
    return read_link(gpu, link, type, &info);
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(const char *gpu, unsigned link, PciInfo *info) {
    unsigned type;
    return read_link(gpu, link, &type, info);
}

int nvmlDeviceGetNvLinkState(const char *gpu, unsigned link, unsigned *is_enabled) {
    unsigned type;
    *is_enabled = 1;
    return nvmlDeviceGetNvLinkRemoteDeviceType(gpu, link, &type);
}
