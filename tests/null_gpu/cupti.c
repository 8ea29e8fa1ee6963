/* CUPTI's activity API, with NVIDIA's own record types. Its clock is far from every other one.
   NULL_GPU_CUPTI plants a fault: 1 refuses to start, 2 loses the launch calls, and 3 crashes. */
#include <cupti_activity.h>
#include <stdlib.h>
#include <string.h>

#include "null.h"

#define CLOCK_OFFSET_NS 123456789000000ul

union record { CUpti_ActivityAPI call; CUpti_ActivityKernel10 kernel; };

static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static uint8_t *buffer;
static size_t size, filled;
static uint32_t correlation;
static int enabled;

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc requested,
                                           CUpti_BuffersCallbackCompleteFunc completed) {
  request = requested, complete = completed;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  if (setting("NULL_GPU_CUPTI", 0) == 1) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
  enabled |= kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetTimestamp(uint64_t *out) { return *out = now_ns() + CLOCK_OFFSET_NS, CUPTI_SUCCESS; }

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
  if (setting("NULL_GPU_CUPTI", 0) == 3) abort();
  if (buffer) complete(0, 0, buffer, size, filled);
  buffer = 0, filled = 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *out) {
  return *out = 0, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *records, size_t valid, CUpti_Activity **record) {
  uint8_t *next = *record ? (uint8_t *)*record + sizeof(union record) : records;
  if (next >= records + valid) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  return *record = (CUpti_Activity *)next, CUPTI_SUCCESS;
}

static void add(union record record) {
  size_t most;
  if (filled + sizeof record > size) cuptiActivityFlushAll(0);
  if (!buffer) request(&buffer, &size, &most);
  memcpy(buffer + filled, &record, sizeof record);
  filled += sizeof record;
}

void record_kernel(const char *name, uint64_t called_ns, uint64_t start_ns, uint64_t end_ns) {
  if (!enabled || !request) return;
  correlation++;
  if (setting("NULL_GPU_CUPTI", 0) != 2)
    add((union record){.call = {.kind = CUPTI_ACTIVITY_KIND_RUNTIME, .correlationId = correlation,
                                .start = called_ns + CLOCK_OFFSET_NS, .end = now_ns() + CLOCK_OFFSET_NS}});
  add((union record){.kernel = {.kind = CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, .name = name,
                                .correlationId = correlation, .streamId = 7,
                                .start = start_ns + CLOCK_OFFSET_NS, .end = end_ns + CLOCK_OFFSET_NS}});
}
