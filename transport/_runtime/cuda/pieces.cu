// Copies many strided pieces in one launch. A block moves one tile of one piece at a time.
// THREADS is defined by kernels.py. TILE and RANK are defined by pieces.py, which also fills the table.

typedef long long i64;

struct alignas(16) Wide {
  i64 low, high;
};

struct Piece {
  i64 first_tile;
  i64 destination, source;  // addresses
  i64 width;                // of a unit, in bytes: the most that every address in the piece is aligned to
  i64 units;
  i64 rank;
  struct {
    i64 size, destination, source;  // strides are in bytes
  } dims[RANK];                     // innermost first
};

template <typename Unit>
__device__ void copy_tile(const Piece& piece, i64 start) {
  const int DEPTH = 4;  // loads in flight for each thread
  for (i64 first = start + threadIdx.x; first < start + TILE && first < piece.units; first += DEPTH * THREADS) {
    Unit values[DEPTH];
    i64 places[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      i64 rest = first + k * THREADS, from = piece.source;
      if (rest >= piece.units) break;
      places[k] = piece.destination;
#pragma unroll
      for (int d = 0; d < RANK; ++d) {
        if (d >= piece.rank) break;
        i64 outer = d + 1 < piece.rank ? rest / piece.dims[d].size : 0;
        i64 index = rest - outer * piece.dims[d].size;
        places[k] += index * piece.dims[d].destination;
        from += index * piece.dims[d].source;
        rest = outer;
      }
      values[k] = *reinterpret_cast<const Unit*>(from);
    }
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      if (first + k * THREADS < piece.units) *reinterpret_cast<Unit*>(places[k]) = values[k];
    }
  }
}

__device__ void find_and_copy(const Piece* __restrict__ table, i64 count, i64 tile) {
  i64 low = 0, high = count;
  while (high - low > 1) {
    i64 middle = (low + high) / 2;
    if (table[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const Piece piece = table[low];
  const i64 start = (tile - piece.first_tile) * TILE;
  switch (piece.width) {
    case 16: copy_tile<Wide>(piece, start); break;
    case 8: copy_tile<i64>(piece, start); break;
    case 4: copy_tile<int>(piece, start); break;
    case 2: copy_tile<short>(piece, start); break;
    default: copy_tile<char>(piece, start);
  }
}

extern "C" __global__ void copy_pieces(const Piece* __restrict__ table, i64 count, i64 tiles) {
  for (i64 tile = blockIdx.x; tile < tiles; tile += gridDim.x) find_and_copy(table, count, tile);
}
