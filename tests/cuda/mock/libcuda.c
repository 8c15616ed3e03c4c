/* Stands in for NVIDIA's driver, as far as plait uses it, and runs simulated kernels in place of PTX.
 *
 * It is as strict as the documentation allows. The host cannot touch the device's memory, and kernels and copies
 * within the device run as late as they may. What a real driver would answer with an error gets that error; what it
 * would leave undefined ends the process. With NVIDIA's cuda.h included first, the compiler checks each signature.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef CUDA_VERSION
typedef int CUresult, CUdevice, CUdevice_attribute, CUdriverProcAddressQueryResult;
typedef unsigned long long CUdeviceptr;
typedef uint64_t cuuint64_t;
typedef struct CUctx_st *CUcontext;
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUstream_st *CUstream;
enum {
    CUDA_SUCCESS, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_NOT_INITIALIZED,
    CUDA_ERROR_NO_DEVICE = 100, CUDA_ERROR_INVALID_DEVICE, CUDA_ERROR_INVALID_CONTEXT = 201,
    CUDA_ERROR_INVALID_PTX = 218, CUDA_ERROR_NOT_FOUND = 500,
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
#endif

/* The tests set and read these. A status that is not 0 is what that kind of call fails with. */
long devices = 2, capability = 86, capacity = 1 << 28, init_status, load_status, launch_status, kernel_status;
long bytes_in_use, modules_in_use, architecture_loaded;
void *(*simulated_kernel)(const char *name);

enum { MOST = 1 << 16, ALIGNMENT = 256, MOST_ARGUMENTS = 4096 / 8 };
static const size_t SPACE = (size_t)1 << 33;

struct CUctx_st { int is_retained; };
struct CUmod_st { CUcontext context; char *text; };
struct CUfunc_st { CUmodule module; int arguments; void (*run)(int64_t *words, int64_t blocks, int64_t backwards); };
struct work { CUfunction kernel; int64_t blocks, *words; };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[2];
static _Thread_local CUcontext stack[16];
static _Thread_local int depth;
static char *space;
static size_t used;
static struct { CUdeviceptr start; size_t size; CUcontext context; } blocks[MOST];
static struct work queue[MOST];
static int block_count, waiting;

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define REQUIRE(condition, status) if (!(condition)) return status
#define DEFINED_ONLY_IF(condition) if (!(condition)) fprintf(stderr, "%s needs %s\n", __func__, #condition), abort()
#define INITIALIZED \
    __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock); \
    REQUIRE(space, CUDA_ERROR_NOT_INITIALIZED)
#define IN_CONTEXT INITIALIZED; REQUIRE(depth, CUDA_ERROR_INVALID_CONTEXT)
#define CURRENT stack[depth - 1]

static int is_allocated(CUdeviceptr start, size_t size) {
    for (int i = block_count; i--;)
        if (blocks[i].start <= start && start + size <= blocks[i].start + blocks[i].size)
            return blocks[i].context == CURRENT;
    return 0;
}

/* Does the work that waits, and then a copy. */
static CUresult finish(void *to, const void *from, size_t size) {
    mprotect(space, used, PROT_READ | PROT_WRITE);
    for (struct work *work = queue; work < queue + waiting; free(work++->words))
        if (work->kernel) work->kernel->run(work->words, work->blocks, 0);
        else memcpy((void *)work->words[0], (void *)work->words[1], work->words[2]);
    if (size) memcpy(to, from, size);
    mprotect(space, used, PROT_NONE);
    waiting = 0;
    return kernel_status;
}

static int64_t *enqueue(CUfunction kernel, int64_t grid) {
    DEFINED_ONLY_IF(waiting < MOST);
    queue[waiting] = (struct work){kernel, grid, calloc(MOST_ARGUMENTS, 8)};
    return queue[waiting++].words;
}

CUresult cuInit(unsigned flags) {
    REQUIRE(!flags, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(devices, CUDA_ERROR_NO_DEVICE);
    if (!space) space = mmap(NULL, SPACE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return init_status;
}

CUresult cuDriverGetVersion(int *version) { return *version = 13000, CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) {
    INITIALIZED;
    return *count = devices, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int number) {
    INITIALIZED;
    REQUIRE(0 <= number && number < devices, CUDA_ERROR_INVALID_DEVICE);
    return *device = number, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute name, CUdevice device) {
    INITIALIZED;
    int is_major = name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    REQUIRE(0 <= device && device < devices, CUDA_ERROR_INVALID_DEVICE);
    REQUIRE(is_major || name == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, CUDA_ERROR_INVALID_VALUE);
    return *value = is_major ? capability / 10 : capability % 10, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    INITIALIZED;
    REQUIRE(0 <= device && device < devices, CUDA_ERROR_INVALID_DEVICE);
    (*context = &contexts[device])->is_retained = 1;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    INITIALIZED;
    REQUIRE(context && context->is_retained, CUDA_ERROR_INVALID_CONTEXT);
    DEFINED_ONLY_IF(depth < 16);
    return stack[depth++] = context, CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    IN_CONTEXT;
    return *context = stack[--depth], CUDA_SUCCESS;
}

int contexts_on_this_thread(void) { return depth; }

CUresult cuCtxSynchronize(void) {
    IN_CONTEXT;
    return finish(NULL, NULL, 0);
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    IN_CONTEXT;
    REQUIRE(!load_status, load_status);
    const char *target = strstr(image, ".target sm_");
    REQUIRE(target && (architecture_loaded = atoi(target + strlen(".target sm_"))) <= capability, CUDA_ERROR_INVALID_PTX);
    *(*module = malloc(sizeof **module)) = (struct CUmod_st){CURRENT, strdup(image)};
    return modules_in_use++, CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    REQUIRE(module->context == CURRENT, CUDA_ERROR_INVALID_VALUE);
    for (int i = 0; i < waiting; i++) DEFINED_ONLY_IF(!queue[i].kernel || queue[i].kernel->module != module);
    module->context = NULL;
    return modules_in_use--, CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    void *code = simulated_kernel(name);
    IN_CONTEXT;
    char head[256];
    snprintf(head, sizeof head, ".visible .entry %s(", name);
    const char *place = strstr(module->text, head);
    REQUIRE(place, CUDA_ERROR_NOT_FOUND);
    *(*function = malloc(sizeof **function)) = (struct CUfunc_st){module, 0, code};
    for (const char *end = strchr(place, ')'); (place = strstr(place + 1, ".param ")) && place < end;) {
        DEFINED_ONLY_IF(!strncmp(place + strlen(".param .u"), "64", 2) && (*function)->arguments < MOST_ARGUMENTS);
        (*function)->arguments++;
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **arguments,
                        void **extra) {
    IN_CONTEXT;
    REQUIRE(!launch_status, launch_status);
    REQUIRE(kernel->module->context == CURRENT, CUDA_ERROR_INVALID_CONTEXT);
    REQUIRE(0 < grid_x && grid_x <= INT32_MAX && grid_y == 1 && grid_z == 1, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(block_x == 256 && block_y == 1 && block_z == 1 && !shared && !stream && !extra, CUDA_ERROR_INVALID_VALUE);
    int64_t *words = enqueue(kernel, grid_x);
    for (int i = 0; i < kernel->arguments; i++) memcpy(words + i, arguments[i], 8);
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    IN_CONTEXT;
    REQUIRE(size, CUDA_ERROR_INVALID_VALUE);
    REQUIRE(size <= (size_t)capacity && bytes_in_use + (long)size <= capacity, CUDA_ERROR_OUT_OF_MEMORY);
    DEFINED_ONLY_IF(block_count < MOST && used + size < SPACE);
    blocks[block_count].start = *address = (CUdeviceptr)(space + used);
    blocks[block_count].size = size, blocks[block_count++].context = CURRENT;
    used += (size / ALIGNMENT + 1) * ALIGNMENT, bytes_in_use += size;
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    IN_CONTEXT;
    int i = block_count;
    while (i-- && blocks[i].start != address) {}
    REQUIRE(i >= 0 && blocks[i].context == CURRENT, CUDA_ERROR_INVALID_VALUE);
    for (struct work *work = queue; work < queue + waiting; work++)
        for (int n = 0; n < (work->kernel ? work->kernel->arguments : 2); n++)
            DEFINED_ONLY_IF(work->words[n] - address >= blocks[i].size);
    blocks[i].context = NULL, bytes_in_use -= blocks[i].size;
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t size) {
    IN_CONTEXT;
    REQUIRE(is_allocated(to, size), CUDA_ERROR_INVALID_VALUE);
    return finish((void *)to, from, size);
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t size) {
    IN_CONTEXT;
    REQUIRE(is_allocated(from, size), CUDA_ERROR_INVALID_VALUE);
    return finish(to, (void *)from, size);
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
    IN_CONTEXT;
    REQUIRE(is_allocated(to, size) && is_allocated(from, size), CUDA_ERROR_INVALID_VALUE);
    DEFINED_ONLY_IF(to + size <= from || from + size <= to);
    memcpy(enqueue(NULL, 0), (int64_t[]){to, from, size}, 24);
    return CUDA_SUCCESS;
}

/* The bindings find every other function through this one. */
CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *status) {
#define OFFER(known) if (!strcmp(name, #known)) *function = known
    (void)flags, (void)status, *function = NULL;
    OFFER(cuInit); OFFER(cuDriverGetVersion); OFFER(cuDeviceGetCount); OFFER(cuDeviceGet); OFFER(cuDeviceGetAttribute);
    OFFER(cuDevicePrimaryCtxRetain); OFFER(cuModuleLoadData); OFFER(cuModuleUnload); OFFER(cuModuleGetFunction);
    /* These had other signatures before CUDA 3.2, or have from 13 on. */
    if (version < 13000) OFFER(cuCtxSynchronize);
    if (version < 3020) return CUDA_SUCCESS;
    OFFER(cuCtxPushCurrent); OFFER(cuCtxPopCurrent); OFFER(cuLaunchKernel); OFFER(cuMemAlloc); OFFER(cuMemFree);
    OFFER(cuMemcpyHtoD); OFFER(cuMemcpyDtoH); OFFER(cuMemcpyDtoD);
    return CUDA_SUCCESS;
}
