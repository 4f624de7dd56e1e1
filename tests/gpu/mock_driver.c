/* Just enough of a CUDA driver for numba-cuda's own host code: one sm_90 card whose memory is the host's.
 * Calls that are not defined here succeed and do nothing. interpreter.py runs the kernels. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, INVALID_HANDLE = 400 };
enum { MAX_THREADS = 1, WARP_SIZE = 10, MAJOR = 75, MINOR = 76, MEMORY_POOLS = 115 };
enum { POINTER_CONTEXT = 1, DEVICE_POINTER = 3 };
static char context;
static __thread void *current;
static __thread int depth;

static int succeed(void) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device) { *device = 0; return 0; }
int cuDeviceGetName(char *name) { strcpy(name, "mock"); return 0; }
int cuDeviceGetUuid(char *uuid) { memset(uuid, 1, 16); return 0; }
int cuDeviceGetAttribute(int *value, int what) {
    *value = what == MAX_THREADS ? 1024 : what == WARP_SIZE ? 32 : what == MAJOR ? 9 : what != MINOR && what != MEMORY_POOLS;
    return 0;
}

int cuDevicePrimaryCtxRetain(void **out) { *out = &context; return 0; }
int cuStreamGetCtx(void *stream, void **out) { *out = &context; return 0; }
int cuCtxGetCurrent(void **out) { *out = current; return 0; }
int cuCtxSetCurrent(void *given) { current = given; return 0; }
int cuCtxPushCurrent(void *given) { current = given; depth++; return 0; }
int cuCtxPopCurrent(void **out) { if (out) *out = current; if (--depth <= 0) { current = 0; depth = 0; } return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return current ? 0 : INVALID_CONTEXT; }

int cuMemGetInfo(size_t *left, size_t *total) { *left = *total = 1 << 30; return 0; }
int cuMemAlloc(void **out, size_t size) { /* fresh memory holds anything */
    if (!size) return INVALID_VALUE;
    *out = memset(malloc(size), 77, size);
    return 0;
}
int cuMemHostAlloc(void **out, size_t size) { return cuMemAlloc(out, size); }
int cuMemFree(void *memory) { free(memory); return 0; }
int cuMemFreeHost(void *memory) { free(memory); return 0; }
int cuPointerGetAttribute(void **out, int what, void *memory) {
    if (what == POINTER_CONTEXT || what == DEVICE_POINTER) *out = what == POINTER_CONTEXT ? &context : memory;
    else *(int *)out = 0;
    return 0;
}
#define COPY(name) int name(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }
COPY(cuMemcpyHtoD) COPY(cuMemcpyDtoH) COPY(cuMemcpyDtoD)
COPY(cuMemcpyHtoDAsync) COPY(cuMemcpyDtoHAsync) COPY(cuMemcpyDtoDAsync)

#define HANDLE(name) int name(void **out) { *out = calloc(1, 8); return 0; }
HANDLE(cuStreamCreate) HANDLE(cuStreamCreateWithPriority) HANDLE(cuEventCreate)
HANDLE(cuLibraryLoadData) HANDLE(cuLibraryGetKernel) HANDLE(cuLibraryGetModule) HANDLE(cuKernelGetFunction)
int cuEventRecord(char *recorded) { *recorded = 1; return 0; }
int cuEventElapsedTime(float *ms, char *start, char *stop) { *ms = 1; return *start && *stop ? 0 : INVALID_HANDLE; }
int cuKernelGetAttribute(int *value) { *value = 32; return 0; }

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags, int *status) {
    void *own = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
    *function = own ? own : strcmp(name, "cuGetProcAddress") ? (void *)succeed : (void *)cuGetProcAddress_v2;
    if (status) *status = 0;
    return 0;
}
