/* What the parts of the null device share. See README.md. */
#include <stddef.h>
#include <stdint.h>

#define DEVICES 2

/* A whole number from the environment, or `otherwise`. */
long setting(const char *name, long otherwise);
size_t total_bytes(int device);
/* What all living processes hold on the device. */
size_t used_bytes(int device);
/* Nanoseconds on the clock that the device's queue runs by. */
uint64_t now_ns(void);
/* Queue a kernel that takes this long. */
int launch(const char *name, double us);
/* Tell CUPTI of a kernel: when it was launched, and when it runs. */
void record_kernel(const char *name, uint64_t called_ns, uint64_t start_ns, uint64_t end_ns);
