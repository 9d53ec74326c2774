// Adds up SplitMix64 of each word and its place, as checksums.py defines it. THREADS is defined by kernels.py.

typedef unsigned long long u64;

extern "C" __global__ void mixed_sum(const u64* __restrict__ words, u64 count, u64 first, u64* total) {
  u64 sum = 0;
#pragma unroll 8
  for (u64 at = (u64)blockIdx.x * THREADS + threadIdx.x; at < count; at += (u64)gridDim.x * THREADS) {
    u64 mixed = words[at] + (first + at + 1) * 0x9E3779B97F4A7C15ull;
    mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9ull;
    mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EBull;
    sum += mixed ^ mixed >> 31;
  }
  for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_down_sync(~0u, sum, lanes);
  if (threadIdx.x % 32 == 0) atomicAdd(total, sum);
}
