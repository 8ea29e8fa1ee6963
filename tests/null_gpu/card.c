/* What all processes on a card share: its clock and its energy counter.
   With NULL_GPU_RAMP_MS the clock drops after a pause, and takes that long under load to recover. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "null.h"

#define IDLE_MHZ 500
#define HOT_MHZ 1000
#define PAUSE_NS 60000000ul
#define IDLE_WATTS 50
#define BUSY_WATTS 200
/* Like a real card's, the energy counter only moves this often. */
#define COUNTER_NS 100000000ul

struct card { uint64_t woken_ns, busy_until_ns, busy_ns, counted_ns, counter_mj; };

static struct card *card(int device) {
  static struct card *cards;
  if (!cards) {
    int file = open_state("cards", O_RDWR | O_CREAT);
    if (ftruncate(file, DEVICES * sizeof *cards)) _exit(1);
    cards = mmap(0, DEVICES * sizeof *cards, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
  }
  return cards + device;
}

static int is_asleep(struct card *it, uint64_t ns) { return ns > it->busy_until_ns + PAUSE_NS; }

double clock_mhz(int device, uint64_t ns) {
  struct card *it = card(device);
  double top = setting("NULL_GPU_HOT", 0) ? HOT_MHZ : FULL_MHZ;
  double ramp_ns = 1e6 * setting("NULL_GPU_RAMP_MS", 0), awake_ns = ns - (double)it->woken_ns;
  if (!ramp_ns) return top;
  if (is_asleep(it, ns) || awake_ns < 0) return IDLE_MHZ;
  return awake_ns < ramp_ns ? IDLE_MHZ + (top - IDLE_MHZ) * awake_ns / ramp_ns : top;
}

uint64_t work_until(int device, uint64_t start_ns, double us) {
  struct card *it = card(device);
  if (is_asleep(it, start_ns)) it->woken_ns = start_ns;
  it->busy_until_ns = start_ns;
  double own_share = 1 - setting("NULL_GPU_OTHER_JOB", 0) / 100.0;
  uint64_t ns = us * 1000 * FULL_MHZ / clock_mhz(device, start_ns) / own_share;
  it->busy_ns += ns;
  return it->busy_until_ns += ns;
}

uint64_t energy_mj(int device) {
  struct card *it = card(device);
  uint64_t now = now_ns();
  if (now >= it->counted_ns + COUNTER_NS) {
    it->counted_ns = now;
    it->counter_mj = (IDLE_WATTS * now + (BUSY_WATTS - IDLE_WATTS) * it->busy_ns) / 1000000;
  }
  return it->counter_mj;
}
