/* The CUDA runtime and driver. Memory is the host's, and each launch adds a fixed time to one
   asynchronous queue. Parameters that a function ignores are left undeclared. */
#include <dirent.h>
#include <driver_types.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <time.h>
#include <unistd.h>

#include "null.h"

#define GIVES(name, type, value) int name(type *out) { *out = value; return 0; }
#define HANDLE(name) GIVES(name, void *, calloc(1, 256))
#define WAITS(name) int name() { return drain(); }
#define KERNEL(name, us) int name() { return launch(#name, us); }
/* What a process holds as soon as it has a context, whatever the batch. */
#define CONTEXT_BYTES (300ul << 20)

static uint64_t busy_until_ns;
static int current;
static size_t held[DEVICES];
static int last_error;

long setting(const char *name, long otherwise) {
  return getenv(name) ? atol(getenv(name)) : otherwise;
}

uint64_t now_ns(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000ul + t.tv_nsec;
}

static int wait_until(uint64_t ns) {
  while (now_ns() < ns) {}
  return 0;
}

static int drain(void) { return wait_until(busy_until_ns); }

int launch(const char *name, double us) {
  if (captures(us)) return 0;
  uint64_t called = now_ns();
  wait_until(called + 1000 * setting("NULL_GPU_LAUNCH_US", 0));
  uint64_t now = now_ns(), start = busy_until_ns > now ? busy_until_ns : now;
  busy_until_ns = work_until(current, start, us);
  record_kernel(name, called, start, busy_until_ns);
  return getenv("CUDA_LAUNCH_BLOCKING") && !getenv("NULL_GPU_NEVER_BLOCKS") ? drain() : 0;
}

/* The runtime's own kernels, unlike cuDNN's and cuBLAS's, are not built for generation 10. */
#define OWN_KERNEL(name) int name() { \
  return setting("NULL_GPU_MAJOR", 8) == 10 ? last_error = cudaErrorNoKernelImageForDevice : launch(#name, 10); }
int cudaGetLastError() { int error = last_error; return last_error = 0, error; }

OWN_KERNEL(__cudaLaunchKernel)
OWN_KERNEL(cudaLaunchKernel)
OWN_KERNEL(cudaLaunchKernelExC)
KERNEL(cublasGemmEx, 100)
KERNEL(cublasSgemmStridedBatched, 100)
KERNEL(cublasGemmStridedBatchedEx, 100)

WAITS(cudaDeviceSynchronize)
WAITS(cudaStreamSynchronize)
WAITS(cudaEventSynchronize)

HANDLE(cudaStreamCreate)
HANDLE(cudaStreamCreateWithFlags)
HANDLE(cudaEventCreate)
HANDLE(cudaEventCreateWithFlags)
HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)
HANDLE(__cudaGetKernel)
HANDLE(cuCtxGetCurrent)
HANDLE(cuDevicePrimaryCtxRetain)

GIVES(cudaGetDeviceCount, int, DEVICES)
GIVES(cudaGetDevice, int, current)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cuDriverGetVersion, int, 13000)
GIVES(cudaRuntimeGetVersion, int, 13000)
GIVES(cuDeviceTotalMem_v2, size_t, total_bytes(current))
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)

void **__cudaRegisterFatBinary() { return calloc(1, 64); }
const char *cudaGetErrorName() { return "null device"; }
const char *cudaGetErrorString(int error) {
  if (error == cudaErrorDevicesUnavailable) return "CUDA-capable device(s) is/are busy or unavailable";
  if (error == cudaErrorInsufficientDriver) return "CUDA driver version is insufficient";
  if (error == cudaErrorNoKernelImageForDevice) return "no kernel image is available for execution on the device";
  return error == cudaErrorMemoryAllocation ? "out of memory" : "null device";
}
int cudaLaunchHostFunc(void *stream, void (*call)(void *), void *data) { call(data); return 0; }

/* CUDA numbers the devices the other way round from NVML, as it may on a real machine. */
int cuDeviceGet(int *out, int ordinal) { return *out = ordinal, ordinal >= DEVICES; }
int cuDeviceGetUuid_v2(char *out, int device) { return memset(out, device, 16), 0; }

size_t total_bytes(int device) {
  return setting(device ? "NULL_GPU_SECOND_MB" : "NULL_GPU_FIRST_MB", 8192) << 20;
}

/* Each process says what it holds in a file named DEVICE.PID, in the folder NULL_GPU_STATE. */
int open_state(const char *name, int flags) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("NULL_GPU_STATE"), name);
  return open(path, flags | O_CLOEXEC, 0600);
}

int holders(int device, struct holder *out) {
  int count = 0;
  DIR *folder = opendir(getenv("NULL_GPU_STATE"));
  for (struct dirent *entry; count < MOST_HOLDERS && (entry = readdir(folder));) {
    int on;
    if (sscanf(entry->d_name, "%d.%d", &on, &out[count].pid) != 2 || on != device) continue;
    if (kill(out[count].pid, 0)) continue;
    int file = open_state(entry->d_name, O_RDONLY);
    count += read(file, &out[count].bytes, sizeof(size_t)) == sizeof(size_t);
    close(file);
  }
  closedir(folder);
  return count;
}

size_t used_bytes(int device) {
  struct holder all[MOST_HOLDERS];
  size_t total = 0;
  for (int count = holders(device, all); count--;) total += all[count].bytes;
  return total;
}

static int hold(int device, long more) {
  if (more > 0 && used_bytes(device) + more > total_bytes(device)) return cudaErrorMemoryAllocation;
  char name[32];
  snprintf(name, sizeof name, "%d.%d", device, getpid());
  int file = open_state(name, O_WRONLY | O_CREAT);
  held[device] += more;
  ssize_t written = write(file, held + device, sizeof *held);
  close(file);
  return written < 0;
}

int cudaSetDevice(int device) {
  if (device >= DEVICES) return cudaErrorInvalidDevice;
  if (setting("NULL_GPU_CUDA", 13000) < 13000) return cudaErrorInsufficientDriver;
  if (setting("NULL_GPU_MAJOR", 8) < 7) return cudaErrorNoKernelImageForDevice;
  current = device;
  if (held[device]) return 0;
  if (getenv("NULL_GPU_EXCLUSIVE") && flock(open_state("lock", O_RDWR | O_CREAT), LOCK_EX | LOCK_NB))
    return cudaErrorDevicesUnavailable;
  return hold(device, CONTEXT_BYTES);
}

int cudaMemGetInfo(size_t *free, size_t *total) {
  *total = total_bytes(current);
  *free = *total - used_bytes(current);
  return 0;
}
int cuMemGetInfo_v2(size_t *free, size_t *total) { return cudaMemGetInfo(free, total); }

/* Zeroed and aligned to 256 bytes, with what `cudaFree` needs just before it. */
struct block { void *start; long bytes; int device; };

int cudaMallocHost(void **out, size_t bytes) {
  char *start = calloc(1, bytes + 512);
  if (!start) return cudaErrorMemoryAllocation;
  *out = (void *)(((uintptr_t)start + 511) & ~255ul);
  ((struct block *)*out)[-1] = (struct block){start, bytes, current};
  return 0;
}
int cudaHostAlloc(void **out, size_t bytes) { return cudaMallocHost(out, bytes); }
int cudaMalloc(void **out, size_t bytes) { return hold(current, bytes) ?: cudaMallocHost(out, bytes); }
int cudaFree(struct block *after) {
  if (after) hold(after[-1].device, -after[-1].bytes), free(after[-1].start);
  return 0;
}

/* The host memory that a program has pinned through the driver. */
static struct { char *start; size_t bytes; } pinned[1024];
static int pinned_count;

static __thread int contexts;
int cuCtxPushCurrent_v2() { return contexts++, 0; }
int cuCtxPopCurrent_v2() { return contexts--, 0; }

int cuMemHostAlloc(void **out, size_t bytes) {
  if (!contexts) return cudaErrorDeviceUninitialized;
  if (!bytes || pinned_count == 1024 || cudaMallocHost(out, bytes)) return cudaErrorInvalidValue;
  pinned[pinned_count].start = *out, pinned[pinned_count++].bytes = bytes;
  return 0;
}

static int is_pinned(const char *address) {
  for (int i = 0; i < pinned_count; i++)
    if (address >= pinned[i].start && address < pinned[i].start + pinned[i].bytes) return 1;
  return 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, int kind) {
  double copy_us = setting("NULL_GPU_COPY_US", 0);
  if (copy_us) launch("memcpy", is_pinned(to) || is_pinned(from) ? copy_us / 4 : copy_us);
  if (kind == cudaMemcpyDeviceToHost) drain();
  copy(to, from, bytes);
  return 0;
}
int cudaMemcpy(void *to, const void *from, size_t bytes) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost);
}
int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) { return cudaMemcpy(to, from, bytes); }

int cudaGetDeviceProperties(struct cudaDeviceProp *out) {
  *out = (struct cudaDeviceProp){
      .name = "Null device", .major = 8, .minor = 6, .totalGlobalMem = total_bytes(current),
      .multiProcessorCount = 64, .warpSize = 32, .regsPerBlock = 65536,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 49152, .sharedMemPerMultiprocessor = 49152,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535}};
  return 0;
}

int cudaDeviceGetAttribute(int *out, int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *out = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *out = 6; break;
    case cudaDevAttrMultiProcessorCount: *out = 64; break;
    case cudaDevAttrWarpSize: *out = 32; break;
    case cudaDevAttrMaxThreadsPerBlock: *out = 1024; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *out = 2048; break;
    case cudaDevAttrMemoryPoolsSupported: *out = 0; break;
    default: *out = 49152;
  }
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  *out = (struct cudaFuncAttributes){.ptxVersion = 86, .binaryVersion = 86, .maxThreadsPerBlock = 1024};
  return 0;
}
