// The small kernels around the expert GEMMs: routing before them, and the sum of each token's slots after.
#pragma once

#include "moe/routing.cuh"
#include "quant/vector.cuh"

namespace humming {

constexpr int kRoutingThreads = 1024, kRoutingTables = 3, kSumThreads = 128;

struct TileList {
  TokenTile* tiles;
  int32_t* count;
  int most_tokens;  // of a tile
  int room;         // for tiles
};

// A table of one word for each expert, in shared memory.
struct ExpertTable {
  int index, experts;

  HUMMING_DEVICE uint32_t at(int expert) const { return ptx::shared_base() + 4 * (index * experts + expert); }
  HUMMING_DEVICE int operator[](int expert) const { return shared_word(at(expert)); }
};

// Called by a whole warp. Writes the sum of value(e) over all earlier experts e, and returns the total.
template <class Value>
HUMMING_DEVICE uint32_t write_running_sums(ExpertTable sums, Value value) {
  uint32_t total = 0;
  for (int first = 0; first < sums.experts; first += 32) {
    const int expert = first + ptx::lane_index(), own = expert < sums.experts ? value(expert) : 0;
    uint32_t sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t earlier = __shfl_sync(~0u, sum, ptx::lane_index() - distance);
      if (ptx::lane_index() >= distance) sum += earlier;
    }
    if (expert < sums.experts) ptx::store_shared(sums.at(expert), total + sum - own);
    total += __shfl_sync(~0u, sum, 31);
  }
  return total;
}

// Cuts an expert's tokens into equal tiles, as far as that keeps them multiples of 16.
HUMMING_DEVICE void list_tiles(const TileList& list, uint32_t at, int expert, int first, int count) {
  const int tiles = ceil_div(count, list.most_tokens);
  for (int left = tiles; left > 0 && at < uint32_t(list.room); --left) {
    const int size = min(count, min(round_up(ceil_div(count, left), 16), list.most_tokens));
    list.tiles[at++] = {expert, first, size, tiles == 1};
    first += size;
    count -= size;
  }
}

struct SortParams {
  RouterIds router;
  int route_count;
  int32_t* sorted_routes;
  int32_t *route_experts, *route_positions;  // -1 for a route without an expert
  TileList lists[2];                         // for the two products. They are one list if their tiles are alike.
};

// Sorts the routes by expert. Every CTA counts all of them, which spares a second launch, and places its own share.
// The order within an expert varies from run to run, but no token's result depends on its place.
__global__ void __launch_bounds__(kRoutingThreads) sort_routes(const __grid_constant__ SortParams p) {
  const int experts = p.router.experts, share = ceil_div(p.route_count, gridDim.x);
  const int begin = blockIdx.x * share, end = min(begin + share, p.route_count);
  const ExpertTable before{0, experts}, others{1, experts}, starts{2, experts};
  const ExpertTable first_tiles = before;  // in CTA 0, which has no routes before it
  for (int i = threadIdx.x; i < 2 * experts; i += blockDim.x) ptx::store_shared(before.at(i), 0u);
  __syncthreads();
  ptx::pdl_trigger();
  ptx::pdl_wait();

  constexpr int kTogether = 8;
  for (int first = threadIdx.x; first < p.route_count; first += kTogether * blockDim.x) {
    int found[kTogether];
    find_experts(p.router, first, blockDim.x, p.route_count, found);
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      if (found[i] >= 0) ptx::increment_shared((first + i * int(blockDim.x) < begin ? before : others).at(found[i]));
    }
  }
  __syncthreads();

  const bool lists = blockIdx.x == 0;
  const auto count_tiles = [&](const TileList& list) {
    if (threadIdx.x / 32 != 1) return;
    const int tiles = write_running_sums(first_tiles, [&](int e) { return ceil_div(others[e], list.most_tokens); });
    if (ptx::lane_index() == 0) *list.count = tiles;
  };
  if (threadIdx.x < 32) write_running_sums(starts, [&](int e) { return (lists ? 0 : before[e]) + others[e]; });
  const int rounds = lists && p.lists[1].tiles != p.lists[0].tiles ? 2 : 1;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    if (lists) count_tiles(p.lists[round]);
    __syncthreads();
    for (int e = threadIdx.x; e < experts; e += blockDim.x) {
      if (lists)
        list_tiles(p.lists[round], first_tiles[e], e, starts[e], others[e]);
      else
        ptx::store_shared(starts.at(e), uint32_t(starts[e] + before[e]));
    }
    __syncthreads();
  }
  for (int route = begin + threadIdx.x; route < end; route += blockDim.x) {
    const int expert = p.route_experts[route] = expert_of(p.router, route);
    const int position = p.route_positions[route] = expert < 0 ? -1 : int(ptx::increment_shared(starts.at(expert)));
    if (position >= 0) p.sorted_routes[position] = route;
  }
}

struct GroupParams {
  Integers layout;
  bool masked;
  int experts, rows;
  TileList list;
};

// Lists the tiles of the grouped forms, in one CTA.
__global__ void __launch_bounds__(kRoutingThreads) list_groups(const GroupParams p) {
  const ExpertTable starts{0, p.experts}, counts{1, p.experts}, first_tiles{2, p.experts};
  ptx::pdl_trigger();
  ptx::pdl_wait();
  const auto clamped = [&](int index, int64_t most) {
    return int(min(max(load_integer(p.layout, index), int64_t{0}), most));
  };
  for (int e = threadIdx.x; e < p.experts; e += blockDim.x) {
    const int first = p.masked ? e * (p.rows / p.experts) : clamped(e, p.rows);
    const int count = p.masked ? clamped(e, p.rows / p.experts) : max(clamped(e + 1, p.rows) - first, 0);
    ptx::store_shared(starts.at(e), uint32_t(first));
    ptx::store_shared(counts.at(e), uint32_t(count));
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    // Offsets that run backwards make groups overlap, and could ask for more tiles than there is room for.
    const uint32_t tiles =
        write_running_sums(first_tiles, [&](int e) { return ceil_div(counts[e], p.list.most_tokens); });
    if (ptx::lane_index() == 0) *p.list.count = min(tiles, uint32_t(p.list.room));
  }
  __syncthreads();
  for (int e = threadIdx.x; e < p.experts; e += blockDim.x) list_tiles(p.list, first_tiles[e], e, starts[e], counts[e]);
}

struct MarkParams {
  Routing routing;
  int most_tokens;
  int32_t* route_experts;
  bool clears;
};

// Writes the expert of each route that is in a tile. An earlier launch clears the table.
__global__ void __launch_bounds__(kSumThreads) mark_routes(const MarkParams p) {
  ptx::pdl_wait();
  if (p.clears) {
    for (int route = blockIdx.x * kSumThreads + threadIdx.x; route < p.routing.route_count;
         route += gridDim.x * kSumThreads) {
      p.route_experts[route] = -1;
    }
    return;
  }
  for (int index = blockIdx.x; index < p.routing.most_tiles; index += gridDim.x) {
    const TokenTile tile = find_tile(p.routing, index, p.most_tokens);
    for (int token = threadIdx.x; token < tile.count; token += kSumThreads) {
      const uint32_t route = route_at(p.routing, tile, token);
      if (route < uint32_t(p.routing.route_count)) p.route_experts[route] = tile.expert;
    }
  }
}

struct SumParams {
  const uint4* terms;  // [row][vectors]
  RouterIds router;
  const int32_t* route_positions;  // If it is set, a route's row is its position. Otherwise it is the route.
  int top_k, n, vectors;
  FloatType dtype;
  uint16_t* y;
  int64_t y_stride;
  const uint16_t* residual;  // or null
  int64_t residual_stride;
  bool aligned;  // The rows of both are whole vectors, which begin at multiples of 16 bytes.
};

// Adds each token's slots in order, and then its residual. A thread takes one vector of one token.
__global__ void __launch_bounds__(kSumThreads) add_slots(const SumParams p) {
  constexpr int kTogether = 8;
  const int vector = blockIdx.y * kSumThreads + threadIdx.x;
  const int64_t token = blockIdx.x;
  uint4 residual{};
  float acc[kVectorValues] = {};
  const auto add = [&](FloatType dtype, uint4 term) {
    float values[kVectorValues];
    widen_vector(dtype, term, values);
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) acc[i] += values[i];
  };
  ptx::pdl_trigger();
  for (int first = 0; first < p.top_k; first += kTogether) {
    // The routing is settled, so it is read before the wait.
    const int route = token * p.top_k + first;
    int rows[kTogether];
    if (p.route_positions) {
#pragma unroll
      for (int i = 0; i < kTogether; ++i) rows[i] = first + i < p.top_k ? __ldcg(p.route_positions + route + i) : -1;
    } else {
      find_experts(p.router, route, 1, (token + 1) * p.top_k, rows);
#pragma unroll
      for (int i = 0; i < kTogether; ++i) rows[i] = rows[i] < 0 ? -1 : route + i;
    }
    ptx::pdl_wait();
    uint4 terms[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      terms[i] = rows[i] >= 0 && vector < p.vectors ? __ldcg(p.terms + int64_t{rows[i]} * p.vectors + vector) : uint4{};
    }
    if (p.residual && first == 0) {
      const uint16_t* residual_row = p.residual + token * p.residual_stride;
      residual = p.aligned ? load_vector<true>(residual_row, vector * kVectorValues, p.n)
                           : load_vector<false>(residual_row, vector * kVectorValues, p.n);
    }
    with_index<2>(int(p.dtype), [&](auto type) {
#pragma unroll
      for (const uint4& term : terms) add(FloatType(type.value), term);
    });
  }
  add(p.dtype, residual);

  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = round_pair(p.dtype, acc[2 * i], acc[2 * i + 1]);
  uint16_t* to = p.y + token * p.y_stride + vector * kVectorValues;
  const int count = p.n - vector * kVectorValues;
  if (p.aligned && count > 0) {
    *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
  } else {
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) {
      if (i < count) to[i] = words[i / 2] >> i % 2 * 16;
    }
  }
}

}  // namespace humming
