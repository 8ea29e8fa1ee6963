/* NVML. A device's handle is its CUDA number plus one. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "null.h"

enum { NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, EXCLUSIVE_PROCESS = 3 };
enum { MEMORY_CLOCK = 2, MEMORY_MHZ = 7000, THERMAL_SLOWDOWN = 32 };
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

int nvmlDeviceGetClockInfo(long gpu, int kind, unsigned *out) {
  return *out = kind == MEMORY_CLOCK ? MEMORY_MHZ : clock_mhz(gpu - 1, now_ns()), 0;
}
int nvmlDeviceGetMaxClockInfo(long gpu, int kind, unsigned *out) {
  return *out = kind == MEMORY_CLOCK ? MEMORY_MHZ : FULL_MHZ, 0;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(long gpu, unsigned long long *out) {
  return *out = setting("NULL_GPU_HOT", 0) ? THERMAL_SLOWDOWN : 0, 0;
}
int nvmlDeviceGetTemperature(long gpu, int sensor, unsigned *out) { return *out = setting("NULL_GPU_HOT", 0) ? 91 : 45, 0; }
int nvmlDeviceGetPowerUsage(long gpu, unsigned *milliwatts) { return *milliwatts = 125000, 0; }
int nvmlDeviceGetTotalEnergyConsumption(long gpu, unsigned long long *out) { return *out = energy_mj(gpu - 1), 0; }
int nvmlDeviceGetUtilizationRates(long gpu, unsigned *out) { return out[0] = out[1] = setting("NULL_GPU_OTHER_JOB", 0), 0; }

/* The processes on the card. The first is another job, which may be idle. NULL_GPU_PIDS says how
   the driver lists them: 1 by their ids, 2 by other ids as in a container, and 0 not at all. */
enum { OTHER_JOB = 4200000, HOST_IDS = 5000000 };
struct process { unsigned pid; unsigned long long bytes; unsigned instances[2]; };
struct sample { unsigned pid; unsigned long long time_us; unsigned percent, others[3]; };

static int listed(long gpu, struct holder *all, unsigned *room) {
  if (!setting("NULL_GPU_PIDS", 0)) return NOT_SUPPORTED;
  all[0] = (struct holder){OTHER_JOB, 1 << 20};
  unsigned count = 1 + holders(gpu - 1, all + 1), fits = count <= *room;
  for (unsigned i = 1; i < count; i++) all[i].pid += setting("NULL_GPU_PIDS", 0) == 2 ? HOST_IDS : 0;
  *room = count;
  return fits ? 0 : INSUFFICIENT_SIZE;
}

int nvmlDeviceGetComputeRunningProcesses_v3(long gpu, unsigned *count, struct process *out) {
  struct holder all[MOST_HOLDERS + 1];
  int error = listed(gpu, all, count);
  for (unsigned i = 0; !error && i < *count; i++) out[i] = (struct process){all[i].pid, all[i].bytes};
  return error;
}

int nvmlDeviceGetProcessUtilization(long gpu, struct sample *out, unsigned *count) {
  struct holder all[MOST_HOLDERS + 1];
  int error = listed(gpu, all, count);
  for (unsigned i = 0; !error && i < *count; i++)
    out[i] = (struct sample){all[i].pid, 0, i ? 30 : setting("NULL_GPU_OTHER_JOB", 0)};
  return error;
}
