// From the routing data in global memory to tiles, and to the routes of their tokens.
#pragma once

#include "common/lanes.cuh"
#include "moe/params.h"

namespace humming {

// Routing data may be read before the PDL wait, and so is never taken from L1.
HUMMING_DEVICE int64_t load_integer(Integers from, int64_t index) {
  return from.wide ? __ldcg(static_cast<const int64_t*>(from.data) + index)
                   : __ldcg(static_cast<const int32_t*>(from.data) + index);
}

// The experts of routes first, first + step and so on, with their loads side by side. -1 stands for none here, and for
// routes from `end` on.
template <int kCount>
HUMMING_DEVICE void find_experts(const RouterIds& router, int first, int step, int end, int (&experts)[kCount]) {
  with_index<2>(router.ids.wide, [&](auto wide) {
    int64_t ids[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      ids[i] = load_integer({router.ids.data, bool(wide.value)}, min(first + i * step, end - 1));
#pragma unroll
    for (int i = 0; i < kCount; ++i) experts[i] = first + i * step < end && ids[i] == int(ids[i]) ? ids[i] : -1;
  });
  if (router.expert_map) {
#pragma unroll
    for (int& id : experts) id = uint32_t(id) < uint32_t(router.global_experts) ? __ldcg(router.expert_map + id) : -1;
  }
#pragma unroll
  for (int& expert : experts) expert = uint32_t(expert) < uint32_t(router.experts) ? expert : -1;
}

HUMMING_DEVICE int expert_of(const RouterIds& router, int route) {
  int expert[1];
  find_experts(router, route, 0, route + 1, expert);
  return expert[0];
}

// Its count is 0 for a tile to skip, and negative after the last.
HUMMING_DEVICE TokenTile find_tile(const Routing& routing, int index, int most_tokens) {
  if (routing.kind == Routing::kDirect) {
    const int expert = expert_of(routing.router, index);
    return {expert, index, expert >= 0, true};
  }
  if (routing.kind == Routing::kListed) {
    const uint4 tile = __ldcg(reinterpret_cast<const uint4*>(routing.tiles + index));
    return {int(tile.x), int(tile.y), index < __ldcg(routing.tile_count) ? int(tile.z) : -1, int(tile.w)};
  }
  const int block = index / routing.tiles_per_block, offset = index % routing.tiles_per_block * most_tokens;
  const int expert = routing.block_experts[block], first = block * routing.block_size + offset;
  const int used = min(*routing.used_length, routing.sorted_length), left = first < used ? used - first : -1;
  const auto differs = [&](int other) {
    return uint32_t(other) >= uint32_t(routing.most_tiles) || routing.block_experts[other] != expert;
  };
  const bool alone = routing.tiles_per_block == 1 && differs(block - 1) & differs(block + 1);
  const bool is_local = expert >= 0 && expert < routing.router.experts;
  return {expert, first, min(left, is_local ? min(most_tokens, routing.block_size - offset) : 0), alone};
}

// Any number outside the routes means that there is none.
HUMMING_DEVICE int route_at(const Routing& routing, const TokenTile& tile, int token) {
  if (token >= tile.count) return -1;
  return routing.routes ? __ldcg(routing.routes + tile.first + token) : tile.first + token;
}

// The rows of x and of y that belong to a route, which stands at `position` in the list of routes.
HUMMING_DEVICE int source_row(const ExpertParams& p, int route, int position) {
  return p.reads_positions ? position : p.top_k.divide(route);
}

HUMMING_DEVICE int target_row(const ExpertParams& p, int route, int position) {
  return p.writes_positions ? position : route;
}

}  // namespace humming
