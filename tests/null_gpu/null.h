/* What the parts of the null device share. See README.md. */
#include <stddef.h>
#include <stdint.h>

#define DEVICES 2
#define FULL_MHZ 2000

/* A whole number from the environment, or `otherwise`. */
long setting(const char *name, long otherwise);
size_t total_bytes(int device);
/* Open a file in the folder NULL_GPU_STATE. */
int open_state(const char *name, int flags);
/* List the living processes on the device, and return how many there are. */
struct holder { int pid; size_t bytes; };
#define MOST_HOLDERS 256
int holders(int device, struct holder *out);
/* What they hold together. */
size_t used_bytes(int device);
/* Nanoseconds on the clock that the device's queue runs by. */
uint64_t now_ns(void);
/* Queue a kernel that takes this long. */
int launch(const char *name, double us);
/* Add that time to the graph that is being captured. Return 0 if there is none. */
int captures(double us);
void copy(void *to, const void *from, size_t bytes);
/* Work for what takes `us` at the full clock, and return when that ends. */
uint64_t work_until(int device, uint64_t start_ns, double us);
double clock_mhz(int device, uint64_t ns);
uint64_t energy_mj(int device);
/* Tell CUPTI of a kernel: when it was launched, and when it runs. */
void record_kernel(const char *name, uint64_t called_ns, uint64_t start_ns, uint64_t end_ns);
