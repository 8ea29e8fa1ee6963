/* NVML. A device's handle is its CUDA number plus one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "null.h"

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, EXCLUSIVE_PROCESS = 3 };
struct memory { unsigned long long total, free, used; };

int nvmlInitWithFlags() { return 0; }
int nvmlDeviceGetCount_v2(unsigned *out) { return *out = DEVICES, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *out) { return *out = DEVICES - index, 0; }

int nvmlDeviceGetHandleByUUID(const char *uuid, long *out) {
  unsigned device;
  if (sscanf(uuid, "GPU-%2x", &device) != 1) return NOT_FOUND;
  return *out = device + 1, 0;
}

int nvmlDeviceGetName(long gpu, char *out) { return sprintf(out, "Null device %ld", gpu - 1), 0; }
int nvmlSystemGetDriverVersion(char *out) { return strcpy(out, "0.0"), 0; }
int nvmlSystemGetCudaDriverVersion(int *out) { return *out = setting("NULL_GPU_CUDA", 13000), 0; }
int nvmlDeviceGetComputeMode(long gpu, int *out) {
  return *out = getenv("NULL_GPU_EXCLUSIVE") ? EXCLUSIVE_PROCESS : 0, 0;
}

int nvmlDeviceGetCudaComputeCapability(long gpu, int *major, int *minor) {
  return *major = setting("NULL_GPU_MAJOR", 8), *minor = 6, 0;
}

int nvmlDeviceGetMemoryInfo(long gpu, struct memory *out) {
  size_t total = total_bytes(gpu - 1), used = used_bytes(gpu - 1);
  return *out = (struct memory){total, total - used, used}, 0;
}

/* As in a container, where the driver does not know processes by their own ids. */
int nvmlDeviceGetComputeRunningProcesses_v3() { return NOT_SUPPORTED; }
