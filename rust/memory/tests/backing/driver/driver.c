// A CUDA driver for tests, with one reservation at a time and no GPU.
//
// It records any call that breaks a rule of the driver's reference, hands out dirty memory, runs
// queued work only when it is waited for, and fails the calls that it is told to. Where a real
// driver may be forgiving (an unmap often waits by itself), this one is not.

#include <cuda.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define GRANULE ((size_t)128 << 10)
#define BASE ((CUdeviceptr)1 << 60)  // No host address, so a touch from the host crashes.
#define DEVICE 1                     // Device 0 has no virtual memory.
#define CONTEXT ((CUcontext)0xC0)
#define STREAM ((CUstream)0x50)
#define LIMIT 1024

typedef struct {
    unsigned char *bytes;  // Null once it is freed.
    size_t size;
    bool is_released;
    int num_mappings;
} Allocation;

typedef struct {
    Allocation *allocation;
    size_t first, count;  // The granules of the mapping that this one is part of.
    bool is_accessible;
} Granule;

typedef struct {
    CUstream stream;  // Null for a kernel of the application's.
    CUdeviceptr start;
    size_t size;
    unsigned char byte;
} Fill;

static Allocation allocations[LIMIT];
static Granule granules[LIMIT];
static Fill queue[LIMIT];
static size_t queue_length, reserved, in_use, capacity = LIMIT * GRANULE;
static size_t num_calls, first_failure, num_failures, num_retained, num_streams;
static CUresult failure;
static bool is_initialized;
static const char *violation;
static _Thread_local size_t context_depth;

#define REQUIRE(condition, rule)                 \
    if (!(condition)) {                          \
        if (!violation) violation = rule;        \
        return CUDA_ERROR_INVALID_VALUE;         \
    }
#define MAY_FAIL() \
    if (num_calls++ >= first_failure && num_calls - first_failure <= num_failures) return failure
#define ENTER() \
    MAY_FAIL(); \
    REQUIRE(is_initialized, "cuInit comes first")
#define ENTER_IN_CONTEXT() \
    ENTER();               \
    REQUIRE(context_depth > 0 && num_retained > 0, "the primary context must be current")
#define FOR_GRANULES(granule, start, size) \
    for (Granule *granule = at(start); granule <= at((start) + (size) - 1); granule++)

static Granule *at(CUdeviceptr address) { return &granules[(address - BASE) / GRANULE]; }

static bool is_reserved(CUdeviceptr start, size_t size) {
    return size > 0 && start >= BASE && start + size <= BASE + reserved;
}

static bool is_accessible(CUdeviceptr start, size_t size) {
    if (!is_reserved(start, size)) return false;
    FOR_GRANULES(granule, start, size) if (!granule->is_accessible) return false;
    return true;
}

static bool is_whole_mappings(CUdeviceptr start, size_t size) {
    if (!is_reserved(start, size) || start % GRANULE || size % GRANULE) return false;
    FOR_GRANULES(granule, start, size) if (!granule->allocation) return false;
    Granule *first = at(start), *last = at(start + size - 1);
    return first == &granules[first->first] && last == &granules[last->first + last->count - 1];
}

static bool is_on_device(CUmemLocation location) {
    return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id == DEVICE;
}

static bool is_plain_memory(const CUmemAllocationProp *properties) {
    return properties->type == CU_MEM_ALLOCATION_TYPE_PINNED && is_on_device(properties->location) &&
           !properties->requestedHandleTypes && !properties->win32HandleMetaData;
}

static Allocation *held(CUmemGenericAllocationHandle handle) {
    bool is_held = handle - 1 < LIMIT && allocations[handle - 1].bytes &&
                   !allocations[handle - 1].is_released;
    return is_held ? &allocations[handle - 1] : NULL;
}

static void free_if_unused(Allocation *allocation) {
    if (!allocation->is_released || allocation->num_mappings > 0) return;
    in_use -= allocation->size;
    free(allocation->bytes);
    *allocation = (Allocation){0};
}

// Copies device memory to `out`, or fills it if there is none.
static void touch(CUdeviceptr start, size_t size, unsigned char byte, unsigned char *out) {
    for (size_t done = 0, step; done < size; done += step) {
        size_t offset = start + done - BASE, left = GRANULE - offset % GRANULE;
        step = left < size - done ? left : size - done;
        Granule *granule = at(start + done);
        unsigned char *bytes = granule->allocation->bytes + offset - granule->first * GRANULE;
        out ? memcpy(out + done, bytes, step) : memset(bytes, byte, step);
    }
}

static CUresult enqueue(Fill fill) {
    REQUIRE(is_accessible(fill.start, fill.size), "work touches only memory whose access is set");
    REQUIRE(queue_length < LIMIT, "the test driver's queue is full");
    queue[queue_length++] = fill;
    return CUDA_SUCCESS;
}

static CUresult run_queue(bool every_stream) {
    size_t num_left = 0;
    for (size_t i = 0; i < queue_length; i++) {
        if (every_stream || queue[i].stream) {
            touch(queue[i].start, queue[i].size, queue[i].byte, NULL);
        } else {
            queue[num_left++] = queue[i];
        }
    }
    queue_length = num_left;
    return CUDA_SUCCESS;
}

// Devices, contexts and streams.

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == CUDA_ERROR_UNKNOWN ? "CUDA_ERROR_UNKNOWN" : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuInit(unsigned flags) {
    MAY_FAIL();
    REQUIRE(flags == 0, "flags must be 0");
    is_initialized = true;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER();
    *device = ordinal;
    return ordinal == 0 || ordinal == DEVICE ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    ENTER();
    *value = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED && device == DEVICE;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER();
    REQUIRE(device == DEVICE, "the context is of another device");
    num_retained++;
    *context = CONTEXT;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    ENTER();
    REQUIRE(device == DEVICE && num_retained > 0, "only a retained context is released");
    num_retained--;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    ENTER();
    REQUIRE(context == CONTEXT && num_retained > 0, "only a retained context is pushed");
    context_depth++;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
    ENTER_IN_CONTEXT();
    context_depth--;
    *context = CONTEXT;
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void) {
    ENTER_IN_CONTEXT();
    return run_queue(true);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    ENTER_IN_CONTEXT();
    REQUIRE(flags == CU_STREAM_NON_BLOCKING, "a blocking stream would wait for the model");
    num_streams++;
    *stream = STREAM;
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
    ENTER_IN_CONTEXT();
    REQUIRE(stream == STREAM && num_streams > 0, "no such stream");
    num_streams--;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    ENTER_IN_CONTEXT();
    REQUIRE(stream == STREAM && num_streams > 0, "no such stream");
    return run_queue(false);
}

CUresult cuMemsetD8Async(CUdeviceptr start, unsigned char byte, size_t size, CUstream stream) {
    ENTER_IN_CONTEXT();
    REQUIRE(stream == STREAM && num_streams > 0, "no such stream");
    return enqueue((Fill){stream, start, size, byte});
}

// Virtual memory.

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags kind) {
    ENTER();
    REQUIRE(is_plain_memory(properties), "memory is pinned, on the device");
    *size = kind == CU_MEM_ALLOC_GRANULARITY_MINIMUM ? GRANULE : 2 * GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
    ENTER_IN_CONTEXT();
    REQUIRE(size > 0 && size % GRANULE == 0 && hint % GRANULE == 0, "reserve whole granules");
    REQUIRE((alignment & (alignment - 1)) == 0, "the alignment is 0 or a power of two");
    REQUIRE(flags == 0, "flags must be 0");
    if (reserved > 0 || size > LIMIT * GRANULE) return CUDA_ERROR_OUT_OF_MEMORY;
    reserved = size;
    *start = BASE;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
    ENTER_IN_CONTEXT();
    REQUIRE(start == BASE && size == reserved, "free exactly what was reserved");
    FOR_GRANULES(granule, start, size) REQUIRE(!granule->allocation, "unmap before freeing");
    reserved = 0;
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
    ENTER_IN_CONTEXT();
    REQUIRE(size > 0 && size % GRANULE == 0, "create whole granules");
    REQUIRE(is_plain_memory(properties), "memory is pinned, on the device");
    REQUIRE(flags == 0, "flags must be 0");
    if (in_use + size > capacity) return CUDA_ERROR_OUT_OF_MEMORY;
    size_t slot = 0;
    while (allocations[slot].bytes) slot++;
    allocations[slot] = (Allocation){.bytes = memset(malloc(size), 0xDB, size), .size = size};
    in_use += size;
    *handle = slot + 1;
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    ENTER_IN_CONTEXT();
    Allocation *allocation = held(handle);
    REQUIRE(allocation, "a handle is released once");
    allocation->is_released = true;
    free_if_unused(allocation);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
    ENTER_IN_CONTEXT();
    Allocation *allocation = held(handle);
    REQUIRE(allocation && size <= allocation->size, "map within a live allocation");
    REQUIRE(offset == 0 && flags == 0, "the offset and flags must be 0");
    REQUIRE(start % GRANULE == 0 && size % GRANULE == 0, "map whole granules");
    REQUIRE(is_reserved(start, size), "map only reserved addresses");
    FOR_GRANULES(granule, start, size) REQUIRE(!granule->allocation, "map only unmapped addresses");
    FOR_GRANULES(granule, start, size)
        *granule = (Granule){allocation, (start - BASE) / GRANULE, size / GRANULE, false};
    allocation->num_mappings++;
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc *access,
                        size_t count) {
    ENTER_IN_CONTEXT();
    REQUIRE(is_whole_mappings(start, size), "set access on whole mappings");
    REQUIRE(count == 1 && is_on_device(access->location), "access is for the device");
    FOR_GRANULES(granule, start, size)
        granule->is_accessible = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
    ENTER_IN_CONTEXT();
    REQUIRE(is_whole_mappings(start, size), "unmap only whole mappings");
    for (Fill *fill = queue; fill < queue + queue_length; fill++)
        REQUIRE(fill->start >= start + size || start >= fill->start + fill->size,
                "a fault: unmapped under queued work");
    for (size_t length; size; start += length, size -= length) {
        Allocation *allocation = at(start)->allocation;
        length = at(start)->count * GRANULE;
        FOR_GRANULES(granule, start, length) *granule = (Granule){0};
        allocation->num_mappings--;
        free_if_unused(allocation);
    }
    return CUDA_SUCCESS;
}

// What tests steer and observe it with.

// Lets `num_spared` calls pass, then fails `count` of them.
void test_fail(size_t num_spared, size_t count, int code) {
    first_failure = num_calls + num_spared;
    num_failures = count;
    failure = (CUresult)code;
}

void test_set_capacity(size_t num_bytes) { capacity = num_bytes; }
void test_queue_kernel(CUdeviceptr start, size_t size) { enqueue((Fill){NULL, start, size, 1}); }
size_t test_num_calls(void) { return num_calls; }
size_t test_bytes_in_use(void) { return in_use; }
size_t test_context_depth(void) { return context_depth; }
size_t test_num_other_resources(void) { return num_retained + num_streams + (reserved > 0); }
const char *test_violation(void) { return violation; }

// A kernel on another stream, which overtakes whatever is queued. False is a fault.
bool test_touch(CUdeviceptr start, size_t size, unsigned char byte, unsigned char *out) {
    if (!is_accessible(start, size)) return false;
    touch(start, size, byte, out);
    return true;
}
