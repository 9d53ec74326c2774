// Lists the elements whose bits differ, in no order. Each thread takes SPAN bytes, which hold whole elements.
// THREADS and SPAN are defined by kernels.py and changes.py.

typedef unsigned long long u64;

struct alignas(SPAN) Span {
  u64 low, high;
};

// found[0] counts, and the first `limit` positions follow it. A count over the limit is not exact.
extern "C" __global__ void find_changes(const unsigned char* __restrict__ before,
                                        const unsigned char* __restrict__ after, u64 nbytes, u64 itemsize,
                                        u64* found, u64 limit) {
  const u64 start = ((u64)blockIdx.x * THREADS + threadIdx.x) * SPAN;
  if (start >= nbytes) return;
  const u64 length = nbytes - start < SPAN ? nbytes - start : SPAN;
  u64 low = 0, high = 0;
  if (length == SPAN && ((u64)before | (u64)after) % SPAN == 0) {
    const Span a = *reinterpret_cast<const Span*>(before + start);
    const Span b = *reinterpret_cast<const Span*>(after + start);
    low = a.low ^ b.low, high = a.high ^ b.high;
  } else {
    for (u64 k = 0; k < length; ++k) {
      const u64 flipped = (u64)(before[start + k] ^ after[start + k]) << 8 * (k % 8);
      if (k < 8) low |= flipped; else high |= flipped;
    }
  }
  // Once the list is full, the other threads keep off the counter.
  if (!(low | high) || *(volatile u64*)found > limit) return;

  unsigned lanes = 0;
  for (unsigned k = 0; k < SPAN; ++k) {
    if (((k < 8 ? low : high) >> 8 * (k % 8)) & 255) lanes |= 1u << k / (unsigned)itemsize;
  }
  u64 slot = atomicAdd(found, (u64)__popc(lanes));
  for (u64 position = start / itemsize; lanes && slot < limit; lanes >>= 1, ++position) {
    if (lanes & 1) found[++slot] = position;
  }
}
