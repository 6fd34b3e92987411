// Writes a repeated table into a buffer, or compares the buffer with it.

typedef unsigned long long u64;

struct Region {
    void* buffer;
    u64 len;
    u64 width;  // bytes in an element
    const u64* table;
    u64 period;
    u64 phase;
    u64 flip;
    u64 tolerance;
    // Null to fill. To compare, two words: the count of wrong elements, and the complement of the first's index.
    u64* tally;
};

template <typename Element>
__device__ void visit(const Region& region) {
    Element* buffer = static_cast<Element*>(region.buffer);
    const u64 stride = u64(gridDim.x) * blockDim.x;
    const u64 step = stride % region.period;
    u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    u64 phase = (region.phase + index) % region.period;
    u64 wrong = 0, first = 0;
    for (; index < region.len; index += stride) {
        const u64 expected = region.table[phase] ^ region.flip;
        if (region.tally) {
            const u64 actual = buffer[index];
            const u64 distance = actual > expected ? actual - expected : expected - actual;
            if (distance > region.tolerance && wrong++ == 0) first = index;
        } else {
            buffer[index] = Element(expected);
        }
        phase += step;
        if (phase >= region.period) phase -= region.period;
    }
    if (wrong) {
        atomicAdd(region.tally, wrong);
        atomicMax(region.tally + 1, ~first);
    }
}

extern "C" __global__ void tile(const Region region) {
    switch (region.width) {
        case 1: return visit<unsigned char>(region);
        case 2: return visit<unsigned short>(region);
        case 4: return visit<unsigned int>(region);
        default: return visit<u64>(region);
    }
}
